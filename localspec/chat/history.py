"""Rewrites a conversation into the forms that chat templates take."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Turn = dict[str, Any]

_TOOLS_PROMPT = """\
You can call these tools:
{tools}

When one would help, call it by replying in this form, and you will be given its result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def with_tools_as_text(turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]]) -> list[Turn]:
    """For a template that knows nothing of tools."""
    rewritten = [_as_text(turn) for turn in turns]
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        at = int(rewritten[0]["role"] == "system")
        rewritten.insert(at, {"role": "system", "content": _TOOLS_PROMPT.format(tools=listed)})
    return _joined(rewritten) if rewritten != list(turns) else rewritten


def with_short_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(identifier: str) -> str:
        return hashlib.sha256(identifier.encode(errors="replace")).hexdigest()[:9]

    shortened = [dict(turn) for turn in turns]
    for turn in shortened:
        if "tool_calls" in turn:
            turn["tool_calls"] = [{**call, "id": short(call["id"])} for call in turn["tool_calls"]]
        if turn["role"] == "tool":
            turn["tool_call_id"] = short(turn.get("tool_call_id", ""))
    return shortened


def plainer_forms(turns: list[Turn]) -> Iterator[list[Turn]]:
    """The conversation, and then what to try if a template refuses it."""
    yield turns
    leading = len(list(itertools.takewhile(lambda turn: turn["role"] == "system", turns)))
    rest = [{**turn, "role": "user"} if turn["role"] == "system" else turn for turn in turns[leading:]]
    alternating = _joined([*turns[:leading], *_one_call_at_a_time(rest)])
    yield alternating
    if leading:  # some models have no system role, and expect such text at the top of the first user turn
        yield _joined([{**alternating[0], "role": "user"}, *alternating[1:]])


def _as_text(turn: Turn) -> Turn:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
    if "tool_calls" not in turn:
        return turn
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"])
    parts = [turn["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": turn["role"], "content": "\n".join(filter(None, parts))}


def _joined(turns: Sequence[Turn]) -> list[Turn]:
    """Makes one turn of plain neighbours with the same role."""
    joined = []
    for role, group in itertools.groupby(
        turns, lambda t: None if "tool_calls" in t or t["role"] == "tool" else t["role"]
    ):
        run = list(group)
        joined += [{**run[0], "content": "\n\n".join(turn["content"] for turn in run)}] if role else run
    return joined


def _one_call_at_a_time(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Each call in a turn of its own, before the result that stood in its place."""
    waiting: list[Turn] = []
    for turn in turns:
        calls = turn.get("tool_calls", ())
        if turn["role"] == "tool":
            yield from (*waiting[:1], turn)
            del waiting[:1]
            continue
        yield from waiting
        waiting = [{**turn, "content": "" if at else turn["content"], "tool_calls": [c]} for at, c in enumerate(calls)]
        if not calls:
            yield turn
    yield from waiting
