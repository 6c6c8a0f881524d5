"""Arguments as nested elements, such as `<days><item>1</item></days>`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from localspec.chat.formats.markup import AHEAD, KEY, Found, as_lark, filled, markers
from localspec.chat.formats.notations.literals import MAX_DEPTH, member_start
from localspec.chat.formats.notations.tagged import expect_an_end, read_unquoted, string_rule, unquoted
from localspec.chat.formats.stream import MalformedError, Reading, Send, Stream
from localspec.chat.grammars.json_schema import Json
from localspec.chat.grammars.rules import SCALARS, Rules
from localspec.chat.grammars.tool_schema import ToolSchema

_ITEM = "item"
_EMPTY: dict[str, Any] = {"string": "", "array": [], "object": {}}


@dataclass(frozen=True)
class Nested:
    opening: str
    closing: str
    name = "nested"

    @property
    def markup(self) -> Sequence[str]:
        return [self.opening, self.closing]

    def starts(self, tail: str) -> Sequence[str]:
        return [self.opening, tail]

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self._written(arguments)

    def _written(self, value: Any) -> str:
        if not isinstance(value, Mapping | list):
            return "" if value is None else unquoted(value)
        members = value.items() if isinstance(value, Mapping) else [(_ITEM, item) for item in value]
        return "".join(
            filled(self.opening, {KEY: key}) + self._written(member) + filled(self.closing, {KEY: key})
            for key, member in members
        )

    def read(self, stream: Stream, schema: ToolSchema, ends: Sequence[str], send: Send) -> Reading[None]:
        send("{")
        yield from self._elements(stream, schema, send, (yield from self._next_opening(stream)), 0)
        yield from expect_an_end(stream, ends)
        send("}")

    def _next_opening(self, stream: Stream) -> Reading[Found | None]:
        yield from stream.spaces()
        found = yield from stream.match(markers([AHEAD + self.closing, self.opening]))
        return found if found and found.markup == self.opening else None

    def _elements(
        self, stream: Stream, schema: ToolSchema, send: Send, found: Found | None, depth: int, is_list: bool = False
    ) -> Reading[None]:
        comma = ""
        while found:
            send(comma if is_list else member_start(found.name, comma))
            yield from self._value(stream, schema.items if is_list else schema.member(found.name), send, depth + 1)
            found = yield from self._next_opening(stream)
            comma = ", "

    def _value(self, stream: Stream, schema: ToolSchema, send: Send, depth: int) -> Reading[None]:
        """With its closing."""
        if depth > MAX_DEPTH:
            raise MalformedError
        found = yield from stream.match(markers([self.closing, self.opening]))
        if not found:
            yield from read_unquoted(stream, schema.types, [self.closing], send)
        elif found.markup == self.closing:
            send(json.dumps(_EMPTY.get(next(iter(schema.types), "null"))))
        else:
            is_list = found.name == _ITEM and _ITEM not in schema.properties
            send("[" if is_list else "{")
            yield from self._elements(stream, schema, send, found, depth, is_list)
            if not (yield from stream.match(markers([self.closing]))):
                raise MalformedError
            send("]" if is_list else "}")

    def rule(self, rules: Rules, schema: ToolSchema) -> str:
        if schema.takes_any_key:
            before_key, _, after_key = self.closing.partition(KEY)
            return f"({as_lark(self.opening)} {rules.text_through(before_key)} {as_lark(KEY + after_key)})*"
        return self._members_rule(rules, schema.outline())

    def _members_rule(self, rules: Rules, outline: Json) -> str:
        properties = outline.get("properties", {})
        members = [
            (self._element_rule(rules, key, each), key in outline["required"]) for key, each in properties.items()
        ]
        return rules.members(members, '""')

    def _element_rule(self, rules: Rules, key: str, outline: Json) -> str:
        """An object whose keys are not known is left free, as a string is."""
        kind = next(iter(outline.get("type", ())), "string")
        closing = as_lark(self.closing, {KEY: key})
        if kind == "array":
            rest = f"{self._element_rule(rules, _ITEM, outline['items'])}* {closing}"
        elif "properties" in outline:
            rest = f"{self._members_rule(rules, outline)} {closing}"
        elif kind in SCALARS:
            rest = f"{SCALARS[kind]} {closing}"
        else:
            rest = string_rule(rules, outline.get("enum", ()), filled(self.closing, {KEY: key}))
        return rules.add(f"{as_lark(self.opening, {KEY: key})} {rest}")
