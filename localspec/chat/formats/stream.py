"""A reply's text as it arrives. Its readers are generators, which yield whenever they need more of it.

No reader decides anything that more text could change, so no result depends on how the text is cut into pieces.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from localspec.chat.formats.markup import Found, Markers

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Send = Callable[[str], object]

_SPACES = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what its start promised, or it ends too soon."""


class Stream:
    def __init__(self) -> None:
        self.is_over = False
        self.is_cut = False  # it was ended by a limit or a stop, and not by the model
        self._text = ""
        self._at = 0
        self._taken: list[str] = []

    def extend(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def take(self, length: int) -> str:
        piece = self._text[self._at : self._at + length]
        self._at += len(piece)
        self._taken.append(piece)
        return piece

    def peek(self, length: int = 1) -> Reading[str]:
        """Shorter only at the reply's end."""
        while len(self._text) - self._at < length and not self.is_over:
            yield
        return self._text[self._at : self._at + length]

    def accept(self, text: str) -> Reading[bool]:
        """Takes exactly this text, if it comes next."""
        for length in range(1, len(text) + 1):
            if (yield from self.peek(length)) != text[:length]:
                return False
        self.take(len(text))
        return True

    def run(self, characters: re.Pattern[str], send: Send) -> Reading[None]:
        """Passes on as much as fits the pattern, which is a set of characters and a star."""
        while True:
            found = characters.match(self._text, self._at)
            if found and found[0]:
                send(self.take(len(found[0])))
            if self._at < len(self._text) or self.is_over:
                return
            yield

    def gather(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def spaces(self) -> Reading[str]:
        return self.gather(_SPACES)

    def match(self, markers: Markers, *, in_markup: bool = False) -> Reading[Found | None]:
        """Takes the marker that stands here. Half a marker at the end of a cut reply is dropped, and `in_markup` at the
        end of any."""
        while not self.is_over and markers.have_begun(self._text, self._at):
            yield
        rest = len(self._text) - self._at
        if self.is_cut and rest > 1 and markers.have_begun(self._text, self._at):
            self.take(rest)
            return None
        found = markers.match(self._text, self._at)
        if found:
            self.take(len(found.text))
        elif in_markup and markers.have_begun(self._text, self._at):
            self.take(rest)
        return found

    def until(self, markers: Markers, send: Send) -> Reading[Found | None]:
        """Passes on the text before the next marker, and takes that. None at the reply's end."""
        while (yield from self.peek()):
            length = markers.first_place(self._text, self._at) - self._at
            if length:
                send(self.take(length))
            elif found := (yield from self.match(markers)):
                return found
            else:
                send(self.take(1))
        return None
