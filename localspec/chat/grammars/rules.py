"""A Lark grammar that is being written."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from localspec.chat.grammars import json_schema
from localspec.chat.grammars.limits import CHARACTERS_PER_PART, Source, check_expansion

ANY_TEXT = "ANY_TEXT"
SCALARS = {
    "integer": r"/-?(0|[1-9][0-9]{0,18})/",
    "number": r"/-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?/",
    "boolean": '("true" | "false")',
    "null": '("null" | "None")',
}
_SCHEMA_CHARACTERS_PER_PART = 256  # most of them are descriptions, which are only read past


class Rules:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._definitions = {ANY_TEXT: "/(?s:.*)/"}
        self._size = 0

    def define(self, name: str, expression: str) -> str:
        """For a rule that refers to itself."""
        self._definitions[name] = expression
        return name

    def add(self, expression: str, attribute: str = "", size: int = 0) -> str:
        """Returns the rule's name."""
        if (expression, attribute) in self._names:
            return self._names[expression, attribute]
        self._size += size or 1 + len(expression) // CHARACTERS_PER_PART
        check_expansion("schema", self._size)
        name = f"rule_{len(self._names)}"
        self._names[expression, attribute] = name
        self._definitions[name + attribute] = expression
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        # A model that may add keys of its own to a call tends to go on adding them.
        closed = {"additionalProperties": False} if "properties" in schema else {}
        source = json_schema.to_lark({**closed, **schema}, lenient=True)
        return self.add(source.text, size=source.size + len(source.text) // _SCHEMA_CHARACTERS_PER_PART)

    def text_through(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        return self.add(f"{ANY_TEXT} {quoted(end)}", "[lazy]")

    def any_of(self, expressions: Iterable[str]) -> str:
        return self.add(" | ".join(dict.fromkeys(expressions)))

    def repeated(self, member: str, separator: str) -> str:
        name = self.add(member)
        return f"({name} ({separator} {name})*)?"

    def members(self, members: Iterable[tuple[str, bool]], separator: str) -> str:
        """Expressions in order, each with whether it is required, and separators only between those present."""
        first = '""'  # the rest, if none has been written
        later = '""'  # the rest, after one
        for member, is_required in reversed(list(members)):
            first = self.add(f"{member} {later}" if is_required else f"{member} {later} | {first}")
            later = self.add(f"({separator} {member}){'' if is_required else '?'} {later}")
        return first

    def source(self, start: str) -> Source:
        lines = [f"{name}: {expression}" for name, expression in self._definitions.items()]
        return Source("\n".join([f"start: {start}", *lines]), self._size)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
