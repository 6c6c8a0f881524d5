"""Helpers for writing Lark grammars from tools' schemas."""

import json
from collections.abc import Mapping
from typing import Any

from localspec.chat.grammar import json_rule

Schema = Mapping[str, Any]
ANY_TEXT = "ANY_TEXT"


class Rules:
    """The named rules of a grammar that is being written."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._lines = [f"{ANY_TEXT}: /(?s:.*)/"]

    def define(self, name: str, expression: str) -> None:
        if (line := f"{name}: {expression}") not in self._lines:
            self._lines.append(line)

    def add(self, expression: str, attribute: str = "") -> str:
        if (expression, attribute) not in self._names:
            name = self._names[expression, attribute] = f"rule_{len(self._names)}"
            self._lines.append(f"{name}{attribute}: {expression}")
        return self._names[expression, attribute]

    def json(self, schema: Schema, root: Schema) -> str:
        """`root` holds the definitions that the schema may refer to."""
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        # A model that may add keys of its own to a call tends to go on adding them.
        closed = {"additionalProperties": False} if "properties" in schema else {}
        return self.add(json_rule({**definitions, **closed, **schema}, lenient=True))

    def text_through(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        return self.add(f"{ANY_TEXT} {quoted(end)}", "[lazy]")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def properties_of(schema: Schema) -> list[tuple[str, Schema, bool]]:
    """Each property's name, its schema, and whether it is required."""
    properties = schema.get("properties")
    required = schema.get("required")
    return [
        (key, value if isinstance(value, dict) else {}, isinstance(required, list) and key in required)
        for key, value in (properties.items() if isinstance(properties, dict) else ())
    ]


def types_of(schema: Schema) -> set[str]:
    stated = schema.get("type")
    choices = schema.get("enum")
    types = {kind for kind in (stated if isinstance(stated, list) else [stated]) if isinstance(kind, str)}
    if isinstance(choices, list) and any(isinstance(choice, str) for choice in choices):
        types.add("string")
    for options in schema.get("anyOf"), schema.get("oneOf"):
        for option in options if isinstance(options, list) else ():
            types |= types_of(option) if isinstance(option, dict) else set()
    return types
