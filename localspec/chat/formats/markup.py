"""Markup is text with slots, such as `<function=«name»>`. It is written exactly, and read with any white space."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from localspec.chat.grammars.rules import quoted

NAME = "«name»"
KEY = "«key»"
ID = "«id»"
INDEX = "«index»"
ARGUMENTS = "«arguments»"
VALUE = "«value»"
# These are only for reading.
WORD = "«word»"  # a word or none
AHEAD = "«ahead»"  # what follows must be there, and is left unread
END = "«end»"  # the reply's end

_SLOT = re.compile("«(?:name|key|id|index|arguments|value|word|ahead|end)»")
_TAG = re.compile(r"<[^<>\s«]+>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{_SLOT.pattern}|{_TAG.pattern}|<[^<>\s«]*|\w+|.", re.DOTALL)
# Every part is bounded, and so is the text that is held back while it might be markup.
_SPACE = r"\s{0,32}"
_BARE = r"([\w.:/-]{1,128})"
_ENCLOSED = r'([^\s<>"][^\n<>"]{0,127})'
_PATTERNS = {ID: r"[\w.:-]{1,64}", INDEX: "[0-9]{1,6}", WORD: r"\w{0,32}", END: r"\Z"}
_LARK = {KEY: "/[A-Za-z_][A-Za-z0-9_-]*/", ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}


def atoms(markup: str) -> list[str]:
    """Slots, tags, words and single signs."""
    return _ATOM.findall(markup)


def tags(markup: str) -> list[str]:
    return _TAG.findall(markup)


def filled(markup: str, values: Mapping[str, str]) -> str:
    return _SLOT.sub(lambda slot: values.get(slot[0], slot[0]), markup)


def as_lark(markup: str, values: Mapping[str, str] | None = None) -> str:
    """Each atom is a lexeme. A longer one could take the start of the markup that follows it."""
    values = values or {}
    expressions = [
        quoted(values[atom]) if atom in values else _LARK.get(atom) or quoted(atom) for atom in atoms(markup)
    ]
    return " ".join(expressions) or '""'


class Found(NamedTuple):
    markup: str
    text: str  # without what was only looked ahead at
    name: str  # what stood in the last slot for a name or a key


class _Marker:
    def __init__(self, markup: str) -> None:
        self.markup = markup
        steps = _steps(markup)
        self.whole = re.compile("".join(steps))
        # Each step may give way to the text's end. A last character cannot: with it the markup is whole.
        open_steps = steps if atoms(markup.rstrip())[-1] in (NAME, KEY, *_PATTERNS) else steps[:-1]
        self.begun = "".join(rf"(?:{step}|\Z)" for step in open_steps) + r"\Z"

    def found(self, match: re.Match[str]) -> Found:
        """The group that marks the look-ahead is the only empty one."""
        groups = match.groups()
        read = groups.index("") if "" in groups else len(groups)
        end = match.start(read + 1) if "" in groups else match.end()
        return Found(self.markup, match.string[match.start() : end], groups[read - 1].strip() if read else "")


def _steps(markup: str) -> list[str]:
    """Regular expressions: one for each character, slot, and place where white space may be."""
    leading = markup[: len(markup) - len(markup.lstrip())]
    steps = [f"{re.escape(space)}?" for space in leading]
    parts = [atom for atom in atoms(markup.strip()) if not atom.isspace()]
    for at, atom in enumerate(parts):
        if at and atom != AHEAD:
            steps.append(_SPACE)
        if atom in (NAME, KEY):
            following = next((part for part in parts[at + 1 :] if part != AHEAD), "")
            steps.append(_ENCLOSED if at and following.startswith(("<", ">", '"')) else _BARE)
        elif atom == AHEAD:
            steps.append("()")
        else:
            steps += [_PATTERNS[atom]] if atom in _PATTERNS else map(re.escape, atom)
    return steps


class Markers:
    """Several pieces of markup to look for. The longest wins, and then the first."""

    def __init__(self, markups: tuple[str, ...]) -> None:
        self._markers = [_Marker(markup) for markup in markups]
        begun = "|".join(marker.begun for marker in self._markers) or r"\Z"
        self._begun = re.compile(begun)
        self._any = re.compile("|".join([begun, *(marker.whole.pattern for marker in self._markers)]))

    def __bool__(self) -> bool:
        return bool(self._markers)

    def first_place(self, text: str, start: int) -> int:
        """Where one stands or has begun, or else the text's end."""
        found = self._any.search(text, start)
        return found.start() if found else len(text)

    def have_begun(self, text: str, at: int) -> bool:
        """Whether more text could change what stands here."""
        return self._begun.match(text, at) is not None

    def match(self, text: str, at: int) -> Found | None:
        matches = [(marker, match) for marker in self._markers if (match := marker.whole.match(text, at))]
        if not matches:
            return None
        marker, match = max(matches, key=lambda pair: pair[1].end())
        return marker.found(match)


def markers(markups: Iterable[str]) -> Markers:
    return _compiled(tuple(dict.fromkeys(markup for markup in markups if markup.strip())))


_compiled = functools.lru_cache(maxsize=1024)(Markers)
