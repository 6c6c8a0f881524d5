"""What a schema or a grammar may expand to. llguidance bounds each step of a reply, but not its own compilation."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from localspec.errors import InvalidInputError

MAX_SIZE = 60_000  # llguidance numbers its symbols in 16 bits
MAX_DEPTH = 5_000
# A step's time grows with the square of the ways in which the text could go on.
MAX_CHOICES = 5_000
MAX_PROPERTIES = 2_000
CHARACTERS_PER_PART = 16
# Up to this size no grammar takes long to compile. A larger one is first compiled in a process of its own.
MAX_UNTRIED_SIZE = 1_000

_Node = TypeVar("_Node", bound=Hashable)


class Source(NamedTuple):
    """Lark, and the number of parts that it expands to."""

    text: str
    size: int


def check_expansion(name: str, size: int, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise InvalidInputError(
            f"The {name} is nested over the limit of {MAX_DEPTH:,} levels, counting references. Make it flatter."
        )
    if size > MAX_SIZE:
        raise InvalidInputError(
            f"The {name} expands to over the limit of {MAX_SIZE:,} parts, counting references, repetitions and "
            "choices. Make it smaller."
        )


def check_choices(name: str, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InvalidInputError(f"The {name} has over the limit of {limit:,} {what}. Make it smaller.")


def post_order(root: _Node, children_of: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """Each node that can be reached, after its children. Only a child that closes a cycle comes later."""
    ordered = []
    seen = {root}
    path = [(root, iter(children_of(root)))]
    while path:
        node, children = path[-1]
        for child in children:
            if child not in seen:
                seen.add(child)
                path.append((child, iter(children_of(child))))
                break
        else:
            ordered.append(node)
            path.pop()
    return ordered
