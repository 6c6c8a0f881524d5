"""Gemma 4's arguments: JSON with bare keys, no spaces, and strings between <|"|> marks, unescaped."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.chat.formats.markup import KEY, as_lark
from localspec.chat.formats.notations.json_object import JsonObject
from localspec.chat.formats.notations.literals import GEMMA_QUOTE
from localspec.chat.grammars.json_schema import Json
from localspec.chat.grammars.rules import SCALARS, Rules, quoted
from localspec.chat.grammars.tool_schema import ToolSchema

_ANY_KEY = as_lark(f"{KEY}:")


class GemmaObject(JsonObject):
    name = "Gemma's"
    markup: Sequence[str] = (GEMMA_QUOTE,)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _written(arguments)

    def rule(self, rules: Rules, schema: ToolSchema) -> str:
        closed: Json = {} if schema.takes_any_key else {"properties": {}, "required": []}
        return _rule(rules, closed | schema.outline())


def _written(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_written(value[key])}' for key in sorted(value))}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)


def _rule(rules: Rules, outline: Json) -> str:
    if "enum" in outline:
        return rules.any_of(quoted(GEMMA_QUOTE + choice + GEMMA_QUOTE) for choice in outline["enum"])
    types = outline.get("type")
    if not types:
        return _anything(rules)
    return rules.any_of(_typed(rules, kind, outline) for kind in ([types] if isinstance(types, str) else types))


def _typed(rules: Rules, kind: str, outline: Json) -> str:
    if kind == "string":
        return f"{quoted(GEMMA_QUOTE)} {rules.text_through(GEMMA_QUOTE)}"
    if kind == "array":
        return _listed(rules, "[", _rule(rules, outline["items"]), "]")
    if kind != "object":
        return SCALARS[kind]
    if "properties" not in outline:
        return _listed(rules, "{", f"{_ANY_KEY} {_anything(rules)}", "}")
    # In the order of their names, as the template writes them.
    members = [
        (f"{quoted(f'{key}:')} {_rule(rules, outline['properties'][key])}", key in outline["required"])
        for key in sorted(outline["properties"], key=str.lower)
    ]
    return f'"{{" {rules.members(members, quoted(","))} "}}"'


def _listed(rules: Rules, opening: str, item: str, closing: str) -> str:
    return f'"{opening}" {rules.repeated(item, quoted(","))} "{closing}"'


def _anything(rules: Rules) -> str:
    options = [_typed(rules, kind, {}) for kind in ("string", "number", "boolean", "null")]
    options += [_listed(rules, "[", "any_value", "]"), _listed(rules, "{", f"{_ANY_KEY} any_value", "}")]
    return rules.define("any_value", " | ".join(options))


GEMMA = GemmaObject()
