"""How an option is declared: as a dataclass field that also holds its check, its help and where it is offered.

The command line, `load`, the routes, the typed keywords and the manual are all derived from these declarations.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from localspec.data import checks


@dataclass(frozen=True)
class Kind:
    """`check` takes a name and a value, and returns the value to keep. `parse` reads a flag's text."""

    check: Callable[[str, Any], Any]
    parse: Callable[[Any], Any] = str
    choices: Sequence[str] = ()
    repeats: bool = False  # the flag may be given several times, and `parse` gets them all


def _checked_by(check: Callable[..., None], *limits: Any) -> Callable[[str, Any], Any]:
    def checked(name: str, value: Any) -> Any:
        check(name, value, *limits)
        return value

    return checked


def number(lowest: float, highest: float) -> Kind:
    return Kind(_checked_by(checks.check_number, lowest, highest), float)


def integer(lowest: int, highest: int = 2**31 - 1) -> Kind:
    return Kind(_checked_by(checks.check_integer, lowest, highest), int)


def one_of(choices: Sequence[str]) -> Kind:
    return Kind(_checked_by(checks.check_choice, choices), choices=choices)


SWITCH = Kind(_checked_by(checks.check_choice, (True, False)), bool)
TEXT = Kind(_checked_by(checks.check_text))
UNCHECKED = Kind(lambda _name, value: value)


@dataclass(frozen=True)
class Option:
    name: str
    default: Any
    kind: Kind
    help: str
    metavar: str | None = None
    has_flag: bool = True  # on every command that loads a model
    has_variable: bool = False  # LOCALSPEC_ and its name
    on_routes: bool = False  # as a field of that name in every protocol
    hint: str | None = None  # the keyword's type, where callers may give more than the field holds


def option(default: Any, kind: Kind, help: str, metavar: str | None = None, **where: Any) -> Any:
    """A field. If its default is None, so may its value be."""
    metadata = {"option": functools.partial(Option, default=default, kind=kind, help=help, metavar=metavar, **where)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@functools.cache
def options_of(holder: type[Any]) -> Mapping[str, Option]:
    return {each.name: each.metadata["option"](each.name) for each in fields(holder) if each.metadata}


class Declared:
    """The base of a frozen dataclass of options, which checks each as it is made."""

    def __post_init__(self) -> None:
        holder: type = type(self)
        for name, declared in options_of(holder).items():
            value = getattr(self, name)
            if value is not None or declared.default is not None:
                object.__setattr__(self, name, declared.kind.check(name, value))
