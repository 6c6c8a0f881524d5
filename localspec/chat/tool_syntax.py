"""The ways that models write tool calls: how to read each, and the grammar that holds a model to it."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from localspec.chat import gemma_values
from localspec.chat.tool_rules import Rules, Schema, properties_of, quoted, types_of

Call = tuple[str, dict[str, Any]]
Tools = Mapping[str, Schema]  # the parameters of each, by name

_JSON = json.JSONDecoder(strict=False, parse_constant=str)
_START_OF_A_VALUE = re.compile(r"[^; \n\t]")
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_NAMED = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class ToolSyntax:
    """Calls stand between `opener` and `closer`. With no closer they run to the reply's end.

    `read` takes that text, and raises ValueError if it is not calls. `rule` gives the Lark expression for one call.
    """

    opener: str
    closer: str = ""
    read: Callable[[str, Tools], list[Call]]
    rule: Callable[[Rules, str, Schema], str]
    # For a grammar: what stands between two calls, if there may be two, and what stands around them all.
    separator: str | None = None
    brackets: tuple[str, str] = ("", "")
    markers: tuple[str, ...] = ()  # texts that may be control tokens
    stop: str | None = None
    is_bare: bool = False  # a call may also start the reply with no opener
    short_ids: bool = False


def _read_json(text: str, _: Tools) -> list[Call]:
    """Objects with a name and arguments: one, several in a row, or a list."""
    calls = []
    at = 0
    while start := _START_OF_A_VALUE.search(text, at):
        value, at = _JSON.raw_decode(text, start.start())
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict):
                raise ValueError("not an object")
            calls.append(_checked(call.get("name"), call.get("arguments", call.get("parameters", {}))))
    return calls


def _read_bare_json(text: str, tools: Tools) -> list[Call]:
    calls = _read_json(text, tools)
    if not all(name in tools for name, _ in calls):
        raise ValueError("an answer in JSON, not a call")
    return calls


def _read_mistral(text: str, tools: Tools) -> list[Call]:
    named = [_NAMED.fullmatch(part) for part in text.split("[TOOL_CALLS]")]
    return [_checked(call[1], call[2]) for call in named if call] if all(named) else _read_json(text, tools)


def _read_xml(text: str, tools: Tools) -> list[Call]:
    if not (function := _FUNCTION.fullmatch(text)):
        raise ValueError("no function")
    name = function[1].strip()
    body = function[2].rstrip()
    at = 0
    arguments = {}
    schemas = {key: schema for key, schema, _ in properties_of(tools.get(name, {}))}
    while at < len(body):
        if not (parameter := _PARAMETER.match(body, at)):
            raise ValueError("no parameter")
        key = parameter[1].strip()
        at = parameter.end()
        arguments[key] = _typed(parameter[2], types_of(schemas.get(key, {})))
    return [(name, arguments)]


def _typed(text: str, types: set[str]) -> Any:
    """Values are not quoted, so only the schema tells "1" from 1. Templates write Python's True and None."""
    if "string" in types and not ("null" in types and text in ("null", "None")):
        return text
    with suppress(ValueError):
        return _JSON.decode(text)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))
    return text


def _read_gemma(text: str, _: Tools) -> list[Call]:
    name, brace, rest = text.strip().removeprefix("call:").partition("{")
    return [_checked(name.strip(), gemma_values.read(brace + rest))]


def _checked(name: object, arguments: object) -> Call:
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return name, arguments


def _json_rule(key: str, around: str = "") -> Callable[[Rules, str, Schema], str]:
    def rule(rules: Rules, name: str, schema: Schema) -> str:
        start = f'{around}{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
        return f"{quoted(start)} {rules.json({'type': 'object', **schema}, schema)} {quoted('}' + around)}"

    return rule


def _xml_rule(rules: Rules, name: str, schema: Schema) -> str:
    parts = [quoted(f"\n<function={name}>\n")]
    end = quoted("\n</parameter>\n")
    for key, value, is_required in properties_of(schema):
        if "string" not in types_of(value):
            rest = f"{rules.json(value, schema)} {end}"
        elif isinstance(value.get("enum"), list) and value["enum"]:
            rest = f"({' | '.join(quoted(str(choice)) for choice in value['enum'])}) {end}"
        else:
            rest = rules.text_through("\n</parameter>\n")
        parts.append(f"({quoted(f'<parameter={key}>' + chr(10))} {rest}){'' if is_required else '?'}")
    return " ".join([*parts, quoted("</function>\n")])


def _gemma_rule(rules: Rules, name: str, schema: Schema) -> str:
    return f"{quoted(f'call:{name}')} {gemma_values.rule(rules, {'type': 'object', 'properties': {}, **schema})}"


def _mistral_named_rule(rules: Rules, name: str, schema: Schema) -> str:
    return f"{quoted(f'{name}[ARGS]')} {rules.json({'type': 'object', **schema}, schema)}"


_TAGS: dict[str, Any] = {"opener": "<tool_call>", "closer": "</tool_call>", "separator": "</tool_call>\n<tool_call>"}
_MISTRAL: dict[str, Any] = {"opener": "[TOOL_CALLS]", "read": _read_mistral, "short_ids": True}
QWEN = ToolSyntax(**_TAGS, read=_read_json, rule=_json_rule("arguments", "\n"))
QWEN_XML = ToolSyntax(**_TAGS, read=_read_xml, rule=_xml_rule)
LLAMA_3 = ToolSyntax(opener="<|python_tag|>", read=_read_bare_json, rule=_json_rule("parameters"), is_bare=True)
MISTRAL = ToolSyntax(**_MISTRAL, rule=_json_rule("arguments"), separator=", ", brackets=("[", "]"))
MISTRAL_NAMED = ToolSyntax(
    **_MISTRAL, rule=_mistral_named_rule, separator="[TOOL_CALLS]", markers=("[ARGS]", "[CALL_ID]")
)
GEMMA_4 = ToolSyntax(
    opener="<|tool_call>",
    closer="<tool_call|>",
    read=_read_gemma,
    rule=_gemma_rule,
    separator="<tool_call|><|tool_call>",
    markers=(gemma_values.QUOTE, "<|tool_response>"),
    stop="<|tool_response>",
)
# By what the template must contain. The first that fits is taken.
_SIGNS = (
    (("<|tool_call>",), GEMMA_4),
    (("<tool_call>", "<function=", "<parameter="), QWEN_XML),
    (("<tool_call>", '"arguments'), QWEN),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL_NAMED),
    (("[TOOL_CALLS]",), MISTRAL),
    (("<|start_header_id|>", "ipython", '"parameters"'), LLAMA_3),
)


def syntax_of(template: str) -> ToolSyntax | None:
    if "tools" not in template:
        return None
    return next((syntax for signs, syntax in _SIGNS if all(sign in template for sign in signs)), None)
