"""Checks of single values, each with a message that names the value."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from localspec.errors import InvalidInputError, InvalidOptionError

MAX_SCHEMA_LENGTH = 1 << 20  # in characters, as JSON; also for a grammar, and for all tools together
MAX_NESTING = 64
MAX_JSON_OBJECTS = 500_000
MAX_JSON_VALUES = 2_000_000
_HIGH_SURROGATE = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW_SURROGATE = r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(f"{_HIGH_SURROGATE}(?!{_LOW_SURROGATE})|(?<!{_HIGH_SURROGATE}){_LOW_SURROGATE}")


def check_number(name: str, value: object, lowest: float, highest: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest:
        raise invalid(name, f"a number from {lowest} to {highest}", value)


def check_integer(name: str, value: object, lowest: int, highest: int = 2**31 - 1, alternative: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise invalid(name, f"{alternative}a whole number from {lowest} to {highest}", value)


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise invalid(name, "a string", value)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise invalid(name, f"one of {', '.join(map(str, choices))}", value)


def checked_object(name: str, value: object, largest: float = MAX_SCHEMA_LENGTH) -> dict[str, Any]:
    """A copy made of JSON's own types."""
    try:
        text = json.dumps(dict(value), allow_nan=False) if isinstance(value, Mapping) else ""
    except (TypeError, ValueError, RecursionError):
        text = ""
    if not text:
        raise invalid(name, "a JSON object", value)
    if len(text) > largest:
        raise InvalidInputError(f"{name} is over the limit of {largest:,} characters. Make it smaller.")
    copy: dict[str, Any] = json.loads(without_lone_surrogates(text))
    level: list[Any] = [copy]
    for _ in range(MAX_NESTING):
        level = [v for at in level for v in (at.values() if isinstance(at, dict) else at) if isinstance(v, dict | list)]
    if level:
        raise InvalidInputError(f"{name} is nested over the limit of {MAX_NESTING} levels. Make it flatter.")
    return copy


def without_lone_surrogates(json_text: str) -> str:
    """JavaScript clients cut strings in the middle of an emoji, and JSON can spell the half that is left."""
    if "\\ud" not in json_text and "\\uD" not in json_text:
        return json_text
    return _LONE_SURROGATE.sub(r"\\ufffd", json_text.replace("\\\\", "\\u005c"))


def check_json_size(name: str, text: str) -> None:
    """Before it is parsed, which can take a hundred times the text's own memory."""

    def is_over(syntax: str) -> bool:
        return syntax.count("{") + syntax.count("[") > MAX_JSON_OBJECTS or syntax.count(",") > MAX_JSON_VALUES

    if not is_over(text):
        return
    # What stands inside strings does not count.
    between_quotes = text.replace("\\\\", "").replace('\\"', "").split('"', 4 * MAX_JSON_VALUES)
    if is_over("".join(between_quotes[::2])):
        limit = f"{MAX_JSON_OBJECTS:,} objects and lists, or {MAX_JSON_VALUES:,} values"
        raise InvalidInputError(f"{name} is over the limit of {limit}. Make it smaller.")


def invalid(name: str, wanted: str, value: object) -> InvalidInputError:
    return InvalidOptionError(f"{name} must be {wanted}, not {reprlib.repr(value)}.", name)
