"""Learns how a template writes calls: around one, between two, and in their arguments."""

import re
from collections.abc import Callable
from typing import Any

from localspec.chat.formats.alignment import common_end, common_start
from localspec.chat.formats.description import Calls, Notation
from localspec.chat.formats.markup import ARGUMENTS, ID, INDEX, KEY, NAME, VALUE, atoms, tags
from localspec.chat.formats.notations.gemma import GEMMA
from localspec.chat.formats.notations.json_object import COMPACT_JSON, JSON
from localspec.chat.formats.notations.nested import Nested
from localspec.chat.formats.notations.python_keywords import PYTHON
from localspec.chat.formats.notations.tagged import Tagged
from localspec.chat.habits import IDS, KEYS, NAMES, STRING, Speaker

# How each notation that needs no learning writes one string argument.
_KNOWN_NOTATIONS: dict[str, Notation] = {
    re.escape(COMPACT_JSON.write({KEY: VALUE})): COMPACT_JSON,
    rf'\{{\s*"{KEY}":\s*"{VALUE}"\s*\}}': JSON,
    re.escape(GEMMA.write({KEY: VALUE})): GEMMA,
    rf"\({KEY}=['\"]{VALUE}['\"]\)": PYTHON,
}
_SLOTS = {**dict.fromkeys(NAMES, NAME), **dict.fromkeys(IDS, ID), **dict.fromkeys(KEYS, KEY), STRING: VALUE}
_SAMPLES: dict[str, tuple[Any, str]] = {  # a value of each type, and how it may be written
    "integer": (7351, "7351"),
    "number": (73.51, r"73\.51"),
    "boolean": (True, "[Tt]rue"),
    "array": ([7351], r"\[\s*7351\s*\]"),
    "object": ({"a": 7351}, r"\{\s*.a.:\s*7351\s*\}"),
    "null": (None, "null|None"),
}
_AWKWARD_STRING = "<\n&"
_JSON_CALL = re.compile(rf"\{{[^{{}}]*{ARGUMENTS}[^{{}}]*\}}")


def learn_calls(speaker: Speaker, bare: Callable[[str], str], ending: str) -> Calls | None:
    """`bare` takes off what precedes any reply, and `ending` is what follows a plain answer."""

    def written(*arguments: dict[str, Any]) -> str:
        text = bare(speaker.reply(arguments=arguments))
        text = text.removesuffix(common_end(text, ending))
        return re.sub("|".join(_SLOTS), lambda word: _SLOTS[word[0]], text)

    one_argument = {KEYS[0]: STRING}
    text = written(*[one_argument] * (2 if speaker.habits.writes_several_calls else 1))
    known = ((pattern, notation) for pattern, notation in _KNOWN_NOTATIONS.items() if re.search(pattern, text))
    found = next(known, None) or _tagged(written)
    if not found or NAME not in text:
        return None
    pattern, notation = found
    # A number outside the arguments counts the calls.
    text = "".join(INDEX if atom in ("0", "1") else atom for atom in atoms(re.sub(pattern, ARGUMENTS, text)))
    if ARGUMENTS not in text or KEY in text:
        return None
    return _json_calls(text, notation) if _holds_the_name(text) else _calls(text, notation)


def _holds_the_name(text: str) -> bool:
    return any(NAME in call for call in _JSON_CALL.findall(text))


def _json_calls(text: str, notation: Notation) -> Calls:
    opener, *between, closer = _JSON_CALL.split(text)
    call = _JSON_CALL.findall(text)[0]
    separator = between[0] if between else None
    return Calls(opener=opener, call=call, separator=separator, closer=closer.rstrip(), notation=notation)


def _calls(text: str, notation: Notation) -> Calls | None:
    first, *between, last = text.split(ARGUMENTS)
    if not between:
        return Calls(call=first + ARGUMENTS, closer=last.rstrip(), notation=notation) if NAME in first else None
    head = common_end(first, between[0])
    tail = common_start(between[0].removesuffix(head), last)
    if NAME not in head:
        return None
    opener = first.removesuffix(head)
    separator = between[0].removesuffix(head).removeprefix(tail)
    return Calls(
        opener=opener,
        call=head + ARGUMENTS + tail,
        separator=separator,
        closer=last.removeprefix(tail).rstrip(),
        notation=notation,
    )


def _tagged(written: Callable[..., str]) -> tuple[str, Notation] | None:
    """The notation, and a pattern for one string argument in it."""
    parts = written(dict.fromkeys(KEYS, STRING)).split(VALUE)
    if len(parts) != 3:
        return None
    before, middle, after = parts
    # The end of the tag with the tool's name can look like the end of an argument's.
    opening = common_end(before, middle).lstrip('">')
    closing = common_start(middle.removesuffix(opening), after)
    if KEY not in opening or not tags(closing.replace(KEY, "key")):
        return None
    member = opening + VALUE + closing
    if KEY in closing:
        return re.escape(member), Nested(opening, closing)
    start, _, rest = written({KEYS[0]: STRING}).partition(member)

    def member_for(value: Any, spelling: str) -> str:
        text = written({KEYS[0]: value}).removeprefix(start).removesuffix(rest)
        found = re.fullmatch(rf"(?s)(.*{KEY}.*)(?:{spelling})(.*)", text)
        return found[1] + VALUE + found[2] if found else member

    members = {"string": member, **{kind: member_for(*sample) for kind, sample in _SAMPLES.items()}}
    wrapped = member_for(_AWKWARD_STRING, _AWKWARD_STRING)
    separator = middle.removesuffix(opening).removeprefix(closing)
    return re.escape(member), Tagged(members, separator, "" if wrapped == member else wrapped)
