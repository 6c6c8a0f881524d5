"""Reads llama.cpp's GBNF into a graph, in one pass and without recursion."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from localspec.chat.grammars.limits import check_expansion
from localspec.errors import InvalidInputError

_TOKEN = re.compile(
    r"""(?P<skipped>\s+|\#[^\r\n]*)
    | (?P<rule>[\w-]+)[ \t]*::=
    | (?P<reference>[\w-]+)
    | "(?P<text>[^"\\]*(?:\\.[^"\\]*)*)"
    | \[(?P<set>[^\]\\]*(?:\\.[^\]\\]*)*)\]
    | \{\s*(?P<count>[0-9]{1,9}\s*(?:,\s*(?:[0-9]{1,9}\s*)?)?)\}
    | (?P<sign>.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_RANGE = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", **{sign: sign for sign in '\\"[]-'}}
_COUNTS = {"*": "0,", "+": "1,", "?": "0,1"}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(eq=False)
class Node:
    """`value` is a text's characters, a set as a regular expression, or a reference's name."""

    kind: Literal["text", "set", "reference", "sequence", "choice", "repetition"]
    value: str = ""
    children: list["Node"] = field(default_factory=list)
    min_count: int = 1
    max_count: int | None = 1


def parse(text: str) -> Node:
    """The root rule. Each reference has the rule that it names as its child."""
    rules: dict[str, Node] = {}
    references: list[Node] = []
    groups: list[Node] = []  # the rule being read, and its open brackets
    for count, token in enumerate(_tokens(text)):
        check_expansion("grammar", count)
        try:
            if token["rule"] and len(groups) <= 1:
                groups = [_new_group()]
                rules[token["rule"]] = groups[0]
            elif not groups:
                raise ValueError("a rule must start with its name and ::=")
            else:
                _read(token, groups, references)
        except ValueError as error:
            line = text.count("\n", 0, token.start()) + 1
            raise _invalid(f"{error}, at {token[0][:40]!r} on line {line}") from None
    if len(groups) > 1:
        raise _invalid("its last ( is not closed")
    for name in "root", *(reference.value for reference in references):
        if name not in rules:
            raise _invalid(f"it has no rule named {name[:60]!r}")
    for reference in references:
        reference.children = [rules[reference.value]]
    return rules["root"]


def _tokens(text: str) -> Iterator[re.Match[str]]:
    return (token for token in _TOKEN.finditer(text) if not token["skipped"])


def _new_group() -> Node:
    return Node("choice", children=[Node("sequence")])


def _read(token: re.Match[str], groups: list[Node], references: list[Node]) -> None:
    sequence = groups[-1].children[-1].children
    sign = token["sign"]
    count = token["count"] or _COUNTS.get(sign)
    if token["reference"]:
        references.append(Node("reference", token["reference"]))
        sequence.append(references[-1])
    elif token["text"] is not None:
        sequence.append(Node("text", _unescaped(token["text"])))
    elif token["set"] is not None:
        sequence.append(Node("set", _set(token["set"])))
    elif sign == ".":
        sequence.append(Node("set", "(?s:.)"))
    elif count and sequence:
        sequence[-1] = _repetition(sequence[-1], count)
    elif sign == "|":
        groups[-1].children.append(Node("sequence"))
    elif sign == "(":
        groups.append(_new_group())
        sequence.append(groups[-1])
    elif sign == ")" and len(groups) > 1:
        groups.pop()
    elif token["rule"]:
        raise ValueError("a ( is not closed before the next rule")
    elif sign in ("<", "!"):
        raise ValueError("tokens cannot be named; write their text in quotes")
    else:
        raise ValueError("this is out of place, or not closed")


def _repetition(node: Node, count: str) -> Node:
    lowest, comma, highest = count.partition(",")
    min_count = int(lowest)
    max_count = int(highest) if highest.strip() else None if comma else min_count
    if max_count is not None and max_count < min_count:
        raise ValueError("the larger count must come last")
    return Node("repetition", children=[node], min_count=min_count, max_count=max_count)


def _set(inside: str) -> str:
    ranges = []
    for found in _RANGE.finditer(inside.removeprefix("^")):
        first = ord(_unescaped(found[1]))
        last = ord(_unescaped(found[2] or found[1]))
        if last < first:
            raise ValueError("a range runs backwards")
        ranges.append(f"\\x{{{first:x}}}-\\x{{{last:x}}}")
    if not ranges:
        raise ValueError("a set is empty")
    return f"[{'^' if inside.startswith('^') else ''}{''.join(ranges)}]"


def _unescaped(text: str) -> str:
    plain = re.sub(_ESCAPE, _character, text, flags=re.DOTALL)
    if _SURROGATE.search(plain):
        raise ValueError("a surrogate is not a character")
    return plain


def _character(escape: re.Match[str]) -> str:
    code = escape[0][2:]
    if code and int(code, 16) <= 0x10FFFF:
        return chr(int(code, 16))
    if escape[0][1] not in _ESCAPED:
        raise ValueError(f"{escape[0]} is not an escape")
    return _ESCAPED[escape[0][1]]


def _invalid(cause: str) -> InvalidInputError:
    return InvalidInputError(f"The grammar is not valid GBNF: {cause}.")
