"""Arguments in tags, such as `<parameter=city>Paris</parameter>`. Strings have no quotes."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from localspec.chat.formats.markup import AHEAD, END, KEY, VALUE, as_lark, filled, markers
from localspec.chat.formats.notations.literals import LiteralReader, as_json, escaped, member_start
from localspec.chat.formats.stream import MalformedError, Reading, Send, Stream
from localspec.chat.grammars.rules import Rules, quoted
from localspec.chat.grammars.tool_schema import TYPES, ToolSchema

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@dataclass(frozen=True, eq=False)
class Tagged:
    """`members` has the markup of one argument for each of JSON's types. A string may also be `wrapped`."""

    members: Mapping[str, str]
    separator: str = ""
    wrapped: str = ""
    name = "tagged"

    @classmethod
    def untyped(cls, member: str) -> "Tagged":
        return cls(dict.fromkeys(TYPES, member))

    @property
    def markup(self) -> Sequence[str]:
        return [*self.members.values(), self.separator]

    def starts(self, tail: str) -> Sequence[str]:
        return [self._start, tail]

    @property
    def _start(self) -> str:
        return self.members["string"].partition(KEY)[0].strip()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(
            filled(self.members[_TYPE_NAMES.get(type(value), "null")], {KEY: key, VALUE: unquoted(value)})
            for key, value in arguments.items()
        )

    def read(self, stream: Stream, schema: ToolSchema, ends: Sequence[str], send: Send) -> Reading[None]:
        layouts = {member.partition(VALUE)[0].strip(): member for member in (*self.members.values(), self.wrapped)}
        openings = markers([*layouts, self.separator.strip()])
        following = [self.separator + self._start, *ends, END]
        send("{")
        comma = ""
        while True:
            yield from stream.spaces()
            if not (found := (yield from stream.match(openings))):
                break
            if member := layouts.get(found.markup):
                opening, _, closing = member.partition(VALUE)
                yield from stream.accept(opening[len(opening.rstrip()) :])
                send(member_start(found.name, comma))
                types = self._types(member, schema.member(found.name))
                yield from read_unquoted(stream, types, [closing + AHEAD + each for each in following], send)
                comma = ", "
        yield from expect_an_end(stream, ends)
        send("}")

    def _types(self, member: str, schema: ToolSchema) -> Collection[str]:
        """Some templates say which values are strings. Otherwise only the schema tells "1" from 1."""
        stated = [kind for kind, markup in self.members.items() if markup == member] or ["string"]
        return schema.types if len(stated) == len(self.members) else stated

    def rule(self, rules: Rules, schema: ToolSchema) -> str:
        if schema.takes_any_key:
            opening, _, closing = self.members["string"].partition(VALUE)
            return rules.repeated(f"{as_lark(opening)} {rules.text_through(closing)}", as_lark(self.separator))
        members = [
            (self._member_rule(rules, key, each.schema), each.is_required) for key, each in schema.properties.items()
        ]
        return rules.members(members, as_lark(self.separator))

    def _member_rule(self, rules: Rules, key: str, schema: ToolSchema) -> str:
        kind = next(iter(schema.types), "object")
        opening, _, closing = self.members[kind].partition(VALUE)
        if kind == "string":
            value = string_rule(rules, schema.choices, closing)
        else:
            value = f"{rules.json(schema.standalone())} {as_lark(closing)}"
        return rules.add(f"{as_lark(opening, {KEY: key})} {value}")


def unquoted(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def string_rule(rules: Rules, choices: Sequence[str], closing: str) -> str:
    return rules.any_of(quoted(choice + closing) for choice in choices) if choices else rules.text_through(closing)


def expect_an_end(stream: Stream, ends: Sequence[str]) -> Reading[None]:
    if not (yield from stream.match(markers(AHEAD + end for end in ends))) and (
        stream.is_cut or (yield from stream.peek())
    ):
        raise MalformedError


def read_unquoted(stream: Stream, types: Collection[str], closings: Sequence[str], send: Send) -> Reading[None]:
    """A value and its closing. What does not read as its type is passed on as a string."""
    if "string" in types:
        nulls = [f"{word}{closing}" for word in ("null", "None") for closing in closings] if "null" in types else []
        if (yield from stream.match(markers(nulls))):
            send("null")
            return
        send('"')
        if not (yield from stream.until(markers(closings), lambda text: send(escaped(text)))):
            raise MalformedError
        send('"')
        return
    pieces = [(yield from stream.spaces())]
    if {"array", "object"} & set(types) and (yield from stream.peek()) in ("[", "{"):
        yield from LiteralReader(stream, send).value(1)
        yield from stream.spaces()
        if not (yield from stream.match(markers(closings))):
            raise MalformedError
        return
    if not (yield from stream.until(markers(closings), pieces.append)):
        raise MalformedError
    text = "".join(pieces)
    send(as_json(text) or f'"{escaped(text)}"')
