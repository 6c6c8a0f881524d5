"""The prompts that measurements run: our own, or a file of the user's."""

import io
import itertools
import json
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from localspec.data.checks import check_json_size
from localspec.data.messages import Message, as_messages
from localspec.errors import InvalidInputError
from localspec.system import files

MAX_PROMPTS = 100_000
_OWN_KIND = "your prompts"
_TEXT_KEYS = ("messages", "prompt", "text", "question", "content", "turns")


class Prompt(NamedTuple):
    kind: str
    messages: list[Message]


def built_in(each_kind: int | None = None) -> list[Prompt]:
    table = files.parse_toml(resources.files("localspec.measure").joinpath("prompts.toml").read_text(encoding="utf-8"))
    return _by_turns([Prompt(kind, as_messages(text)) for kind, texts in table.items() for text in texts[:each_kind]])


def read_prompts(path: Path) -> list[Prompt]:
    text = files.read_text(path)
    prompts = []
    for place, value in itertools.islice(_values(path, text), MAX_PROMPTS + 1):
        try:
            prompts.append(_prompt(value))
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}, {place}: {error}") from error
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise InvalidInputError(f"{path} must hold 1 to {MAX_PROMPTS:,} prompts: lines of text, JSON or JSON Lines.")
    return _by_turns(prompts)


def _values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """A file is JSON or JSON Lines if its name says so, or if it reads as such. Otherwise each line is a prompt."""
    if text.lstrip().startswith(("[", "{")):
        check_json_size(str(path), text)
    numbered = enumerate(io.StringIO(text), 1)
    lines = list(
        itertools.islice(((f"line {n}", line.strip()) for n, line in numbered if line.strip()), MAX_PROMPTS + 1)
    )
    whole = _parsed(text)
    if isinstance(whole, dict) and isinstance(listed := _lowered(whole).get("prompts"), list):
        whole = listed
    if isinstance(whole, list):
        yield from ((f"entry {number}", value) for number, value in enumerate(whole, 1))
    elif isinstance(whole, dict):
        yield "its object", whole
    else:
        is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(
            lines and isinstance(_parsed(lines[0][1]), dict)
        )
        for place, line in lines:
            value = _parsed(line) if is_json or line.startswith('"') else None
            if is_json and value is None:
                raise InvalidInputError(f"{path} is neither JSON nor JSON Lines: {place} does not read. Mend it.")
            yield place, line if value is None else value


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _lowered(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in fields.items()}


def _prompt(value: Any) -> Prompt:
    fields = _lowered(value) if isinstance(value, dict) else {"text": value}
    key = next((key for key in _TEXT_KEYS if key in fields), None)
    content = fields.get(key or "")
    if key == "turns" and isinstance(content, list) and content:
        content = content[0]
    if not (isinstance(content, str) and content.strip()) and not (key == "messages" and isinstance(content, list)):
        raise InvalidInputError(f"a prompt must be text, or an object with one of: {', '.join(_TEXT_KEYS)}.")
    return Prompt(str(fields.get("kind") or fields.get("category") or _OWN_KIND)[:40].lower(), as_messages(content))


def _by_turns(prompts: Sequence[Prompt]) -> list[Prompt]:
    """One of each kind, then the next of each, so that a short run covers them all."""
    kinds: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        kinds.setdefault(prompt.kind, []).append(prompt)
    numbered = [(at, order, prompt) for order, own in enumerate(kinds.values()) for at, prompt in enumerate(own)]
    return [prompt for *_, prompt in sorted(numbered, key=lambda entry: entry[:2])]
