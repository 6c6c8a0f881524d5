"""Converts GBNF to Lark, in linear time.

llguidance reads a reply as lexemes, which are regular expressions, and parses those by rules. Lexemes are much the
quicker, but each takes all the text that it can. So a grammar without recursion becomes one lexeme, which is exact. In
any other, a lexeme is a named rule without recursion, a text, a set, or a choice among these.
"""

import re
from typing import NamedTuple

from localspec.chat.grammars.gbnf_syntax import Node, parse
from localspec.chat.grammars.limits import (
    CHARACTERS_PER_PART,
    MAX_CHOICES,
    MAX_SIZE,
    MAX_UNTRIED_SIZE,
    Source,
    check_choices,
    check_expansion,
    post_order,
)
from localspec.chat.grammars.rules import quoted

_LARK = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:(?!:=))", re.MULTILINE)
# The lexer makes a state for each place in a lexeme, so in a longer one a long reply could use up its states.
_MAX_SINGLE_LEXEME = 20_000


class _Facts(NamedTuple):
    is_regular: bool
    depth: int
    shortest: int  # the characters of the shortest text
    places: int  # the characters and sets, with references and counts written out


_IN_A_CYCLE = _Facts(is_regular=False, depth=0, shortest=0, places=0)


def to_lark(grammar: str) -> Source:
    """A grammar that is already Lark is passed on."""
    text = grammar.removeprefix("\ufeff").replace("\r\n", "\n")
    if _LARK.search(text):
        return Source(text, MAX_UNTRIED_SIZE + len(text) // 8)
    root = parse(text)
    nodes = post_order(root, lambda node: node.children)
    facts: dict[Node, _Facts] = {}
    for node in nodes:
        facts[node] = _facts(node, [facts.get(child, _IN_A_CYCLE) for child in node.children])
        check_expansion("grammar", facts[node].shortest, facts[node].depth)
    lexemes = _lexemes(nodes, facts)
    choices = (len(node.children) for node in nodes if node.kind == "choice" and node not in lexemes)
    check_choices("grammar", max(choices, default=0), MAX_CHOICES, "alternatives in one place, other than plain texts")
    names = {node: f"{'T' if node in lexemes else 'r'}{number}" for number, node in enumerate(nodes)}
    lines = [f"{names[node]}: {_expression(node, names)}" for node in nodes if not _is_inlined(node)]
    size = sum(1 + len(node.value) // CHARACTERS_PER_PART for node in nodes)
    check_expansion("grammar", size // 2)  # most parts stand in a sequence of their own
    return Source("\n".join([f"start: {_symbol(root, names)}", *lines]), size)


def _facts(node: Node, children: list[_Facts]) -> _Facts:
    if node.kind in ("text", "set"):
        length = len(node.value) if node.kind == "text" else 1
        return _Facts(is_regular=True, depth=0, shortest=length, places=length)
    lengths = [child.shortest for child in children]
    places = sum(child.places for child in children) * max(node.min_count, node.max_count or 1)
    return _Facts(
        is_regular=all(child.is_regular for child in children),
        depth=max((child.depth for child in children), default=0) + (not _is_inlined(node)),
        shortest=min(lengths) if node.kind == "choice" else sum(lengths) * node.min_count,
        places=min(places, MAX_SIZE),
    )


def _lexemes(nodes: list[Node], facts: dict[Node, _Facts]) -> set[Node]:
    """With their parts. `nodes` has the root last."""
    whole = facts[nodes[-1]]
    if whole.is_regular and whole.places <= _MAX_SINGLE_LEXEME:
        return set(nodes)
    lexemes = {node.children[0] for node in nodes if node.kind == "reference" and facts[node].is_regular}
    for node in reversed(nodes):
        if node in lexemes:
            lexemes.update(node.children)
    for node in nodes:
        is_one_of_them = node.kind in ("choice", "reference") or (node.kind == "sequence" and len(node.children) == 1)
        if not node.children or (is_one_of_them and lexemes.issuperset(node.children)):
            lexemes.add(node)
    return lexemes


def _is_inlined(node: Node) -> bool:
    """Each choice and repetition is a rule of its own, so no brackets are needed, whose nesting Lark limits."""
    return node.kind not in ("choice", "repetition")


def _symbol(node: Node, names: dict[Node, str]) -> str:
    return _expression(node, names) if _is_inlined(node) else names[node]


def _expression(node: Node, names: dict[Node, str]) -> str:
    if node.kind == "text":
        return quoted(node.value)
    if node.kind == "set":
        return f"/{node.value}/"
    symbols = [_symbol(child, names) for child in node.children]
    if node.max_count == 0 or not symbols:
        return '""'
    if node.kind == "repetition":
        return f"{symbols[0]}{{{node.min_count},{node.max_count or ''}}}"
    return (" | " if node.kind == "choice" else " ").join(symbols)
