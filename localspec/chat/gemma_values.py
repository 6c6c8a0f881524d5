"""Gemma 4's notation for arguments: JSON with bare keys, no spaces, and strings between <|"|> marks, unescaped."""

import json
import re
from typing import Any

from localspec.chat.tool_rules import Rules, Schema, properties_of, quoted, types_of

QUOTE = '<|"|>'
_KEY = re.compile(r"([{,]\s*)([^\s{}\[\],:\"][^{}\[\],:\"]*?)\s*:")
_SCALARS = {
    "integer": r"/-?(0|[1-9][0-9]{0,18})/",
    "number": r"/-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?/",
    "boolean": '("true" | "false")',
    "null": '"null"',
}


def read(text: str) -> Any:
    """Raises ValueError if the text is not one value."""
    parts = text.split(QUOTE)
    if len(parts) % 2 == 0:
        raise ValueError("a string is not closed")
    parts[1::2] = map(json.dumps, parts[1::2])
    parts[::2] = (_KEY.sub(lambda key: f"{key[1]}{json.dumps(key[2])}:", part) for part in parts[::2])
    return json.loads("".join(parts), parse_constant=str)


def rule(rules: Rules, schema: Schema) -> str:
    """Holds types, choices of strings, and properties. Other keywords are not enforced."""
    choices = schema.get("enum")
    if isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices):
        return f"({' | '.join(quoted(QUOTE + choice + QUOTE) for choice in choices)})"
    options = [_typed(rules, kind, schema) for kind in sorted(types_of(schema))]
    return f"({' | '.join(options)})" if options else _anything(rules)


def _typed(rules: Rules, kind: str, schema: Schema) -> str:
    if kind == "string":
        return f"{quoted(QUOTE)} {rules.text_through(QUOTE)}"
    if kind == "array":
        items = schema.get("items")
        return _listed("[", rules.add(rule(rules, items if isinstance(items, dict) else {})), "]")
    if kind == "object" and "properties" in schema:
        return f'"{{" {_members(rules, schema)} "}}"'
    if kind == "object":
        return _listed("{", f'/[A-Za-z_][A-Za-z0-9_]*/ ":" {_anything(rules)}', "}")
    return _SCALARS.get(kind) or _anything(rules)


def _members(rules: Rules, schema: Schema) -> str:
    """In the order of their names, as the template writes them, with commas only between those that are present."""
    first = later = ""
    for key, value, is_required in sorted(properties_of(schema), key=lambda entry: entry[0], reverse=True):
        member = rules.add(f"{quoted(f'{key}:')} {rule(rules, value)}")
        without = f" | {first}" if first else ' | ""'
        first = rules.add(f"{member} {later}{'' if is_required else without}")
        later = rules.add(f'("," {member}){"" if is_required else "?"} {later}')
    return first


def _listed(opening: str, item: str, closing: str) -> str:
    return f'"{opening}" ({item} ("," {item})*)? "{closing}"'


def _anything(rules: Rules) -> str:
    member = '/[A-Za-z_][A-Za-z0-9_]*/ ":" any_value'
    scalars = (_typed(rules, kind, {}) for kind in ("string", "number", "boolean", "null"))
    rules.define("any_value", " | ".join([*scalars, _listed("[", "any_value", "]"), _listed("{", member, "}")]))
    return "any_value"
