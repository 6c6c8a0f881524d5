"""Arguments as Python's keywords: `(city="Paris", days=2)`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.chat.formats.markup import KEY, as_lark
from localspec.chat.formats.notations.literals import LiteralReader
from localspec.chat.formats.stream import Reading, Send, Stream
from localspec.chat.grammars.rules import Rules, quoted
from localspec.chat.grammars.tool_schema import ToolSchema

_PYTHONS_OWN = {"boolean": '"True" | "False"', "null": '"None"', "string": r"/'([^'\\]|\\.)*'/"}


class PythonKeywords:
    name = "Python"
    markup: Sequence[str] = ()

    def starts(self, tail: str) -> Sequence[str]:
        return [f"({KEY}=", "()"]

    def write(self, arguments: Mapping[str, Any]) -> str:
        def literal(value: Any) -> str:
            return repr(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)

        return f"({', '.join(f'{key}={literal(value)}' for key, value in arguments.items())})"

    def read(self, stream: Stream, schema: ToolSchema, ends: Sequence[str], send: Send) -> Reading[None]:
        return LiteralReader(stream, send).keywords()

    def rule(self, rules: Rules, schema: ToolSchema) -> str:
        if schema.takes_any_key:
            member = f"{as_lark(f'{KEY}=')} {rules.json({})}"
            return f'"(" {rules.repeated(member, as_lark(", "))} ")"'
        members = [
            (f"{quoted(f'{key}=')} {_value(rules, each.schema)}", each.is_required)
            for key, each in schema.properties.items()
        ]
        return f'"(" {rules.members(members, as_lark(", "))} ")"'


def _value(rules: Rules, schema: ToolSchema) -> str:
    """JSON, or Python's spelling of a constant or a string."""
    own = [
        _PYTHONS_OWN[kind]
        for kind in schema.types
        if kind in _PYTHONS_OWN and not (kind == "string" and schema.choices)
    ]
    return rules.any_of([rules.json(schema.standalone()), *own, *(quoted(repr(each)) for each in schema.choices)])


PYTHON = PythonKeywords()
