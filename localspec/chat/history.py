"""Rewrites of a conversation, for templates that would refuse it or lose a part of it."""

import hashlib
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from localspec.chat.formats.description import Calls
from localspec.chat.formats.markup import INDEX, NAME, filled
from localspec.chat.template import Turn

_TOOLS_PROMPT = """\
You can call these tools:
{tools}

When one would help, call it by replying in this form, and you will be given its result:
{example}"""


def with_results_linked(turns: Sequence[Turn], id_markup: str, wants_short_ids: bool) -> list[Turn]:
    """Each call gets an id that the template takes, and each result its call's id and name. Ollama's clients send no
    ids, and OpenAI's no names."""
    numbers = itertools.count()

    def renamed(call: Turn) -> Turn:
        number = str(next(numbers))
        identifier = (
            filled(id_markup, {NAME: call["function"]["name"], INDEX: number}) or call["id"] or f"call_{number}"
        )
        return {**call, "id": _short(identifier) if wants_short_ids else identifier}

    linked = []
    unanswered: dict[str, deque[Turn]] = {}  # by the id that the client gave
    for turn in turns:
        if "tool_calls" in turn:
            calls = list(map(renamed, turn["tool_calls"]))
            unanswered = defaultdict(deque)
            for given, call in zip(turn["tool_calls"], calls, strict=True):
                unanswered[given["id"]].append(call)
            turn = {**turn, "tool_calls": calls}
        elif turn["role"] == "tool" and unanswered:
            key = turn["tool_call_id"] if turn.get("tool_call_id") in unanswered else next(iter(unanswered))
            call = unanswered[key].popleft()
            if not unanswered[key]:
                del unanswered[key]
            turn = {"name": call["function"]["name"], **turn, "tool_call_id": call["id"]}
        elif turn["role"] == "tool" and wants_short_ids:
            turn = {**turn, "tool_call_id": _short(turn.get("tool_call_id", ""))}
        linked.append(turn)
    return linked


def _short(identifier: str) -> str:
    """Mistral's templates take only nine letters and digits."""
    return hashlib.sha256(identifier.encode(errors="replace")).hexdigest()[:9]


def with_tools_described(turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]], calls: Calls) -> list[Turn]:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = calls.write([("the tool's name", {"a parameter": "its value"})]).strip()
    description = {"role": "system", "content": _TOOLS_PROMPT.format(tools=listed, example=example)}
    count = _leading_system_count(turns)
    return [*joined([*turns[:count], description]), *turns[count:]]


def with_calls_as_text(turns: Sequence[Turn], calls: Calls) -> list[Turn]:
    def as_text(turn: Turn) -> Turn:
        written = calls.write(
            [(call["function"]["name"], call["function"]["arguments"]) for call in turn["tool_calls"]]
        )
        rest = {key: value for key, value in turn.items() if key != "tool_calls"}
        return {**rest, "content": "\n".join(filter(None, [turn["content"], written.strip()]))}

    return [as_text(turn) if "tool_calls" in turn else turn for turn in turns]


def with_results_as_text(turns: Sequence[Turn], *, only_lone_ones: bool = False) -> list[Turn]:
    """A lone result is one that follows no call."""
    rewritten: list[Turn] = []
    for turn in turns:
        follows_a_call = bool(rewritten) and not _is_plain(rewritten[-1])
        if turn["role"] == "tool" and not (only_lone_ones and follows_a_call):
            turn = {"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"}
        rewritten.append(turn)
    return _joined_if_changed(rewritten, turns)


def with_one_call_at_a_time(turns: Sequence[Turn]) -> list[Turn]:
    """Each call in a turn of its own, before its result."""

    def split(turn: Turn, results: list[Turn]) -> Iterator[Turn]:
        by_id: dict[str | None, deque[Turn]] = defaultdict(deque)
        for result in results:
            by_id[result.get("tool_call_id")].append(result)
        for at, call in enumerate(turn["tool_calls"]):
            yield {**({"role": turn["role"], "content": ""} if at else turn), "tool_calls": [call]}
            if by_id[call["id"]]:
                yield by_id[call["id"]].popleft()
        yield from itertools.chain(*by_id.values())

    groups: list[tuple[Turn, list[Turn]]] = []
    for turn in turns:
        if turn["role"] == "tool" and groups and "tool_calls" in groups[-1][0]:
            groups[-1][1].append(turn)
        else:
            groups.append((turn, []))
    return [each for turn, results in groups for each in (split(turn, results) if "tool_calls" in turn else [turn])]


def with_leading_systems_joined(turns: Sequence[Turn]) -> list[Turn]:
    count = _leading_system_count(turns)
    return [*joined(turns[:count]), *turns[count:]]


def with_later_systems_as_user(turns: Sequence[Turn]) -> list[Turn]:
    """In their place, so that what is cached before them stays valid."""
    count = _leading_system_count(turns)
    rest = [{**turn, "role": "user"} if turn["role"] == "system" else turn for turn in turns[count:]]
    return _joined_if_changed([*turns[:count], *rest], turns)


def with_system_in_a_user_turn(turns: Sequence[Turn], pick: Callable[[list[int]], int] = min) -> list[Turn]:
    """At the top of the first, or of the one that is picked."""
    count = _leading_system_count(turns)
    rest = list(turns[count:])
    at = pick([at for at, turn in enumerate(rest) if turn["role"] == "user"] or [0])
    system = [{**turn, "role": "user"} for turn in turns[:count]]
    return [*rest[:at], *joined([*system, *rest[at : at + 1]]), *rest[at + 1 :]]


def alternating(turns: Sequence[Turn], filler: str) -> list[Turn]:
    """User and assistant in turn, where calls and results do not count. `filler` is the text of any missing answer."""
    rewritten: list[Turn] = []
    expected = "user"
    for turn in joined(turns):
        if turn["role"] in ("user", "assistant") and _is_plain(turn):
            if turn["role"] != expected:
                rewritten.append({"role": expected, "content": filler if expected == "assistant" else ""})
            expected = "assistant" if turn["role"] == "user" else "user"
            turn = turn if turn["content"] or turn["role"] == "user" else {**turn, "content": filler}
        rewritten.append(turn)
    return rewritten


def joined(turns: Sequence[Turn]) -> list[Turn]:
    """Makes one turn of plain neighbours with the same role."""
    rewritten = []
    for role, group in itertools.groupby(turns, lambda turn: _is_plain(turn) and turn["role"]):
        run = list(group)
        rewritten += [{**run[0], "content": "\n\n".join(turn["content"] for turn in run)}] if role else run
    return rewritten


def _joined_if_changed(rewritten: list[Turn], turns: Sequence[Turn]) -> list[Turn]:
    return rewritten if rewritten == list(turns) else joined(rewritten)


def _is_plain(turn: Turn) -> bool:
    return "tool_calls" not in turn and turn["role"] != "tool"


def _leading_system_count(turns: Sequence[Turn]) -> int:
    return len(list(itertools.takewhile(lambda turn: turn["role"] == "system", turns)))
