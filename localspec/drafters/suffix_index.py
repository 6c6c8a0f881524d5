"""Finds where a text's last tokens occurred before."""

from collections.abc import Iterable, Sequence

_KEY_LENGTHS = (4, 2, 1)
_PLACES_PER_KEY = 8
_HISTORY_TOKENS = 1 << 15
END_OF_TEXT = -1


class SuffixIndex:
    """The latest places where each short run of tokens ends. The cost of a token does not grow with the text."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._places: dict[tuple[int, ...], list[int]] = {}

    def extend(self, tokens: Iterable[int], is_searched: bool = True) -> None:
        text = self.tokens
        for token in tokens:
            for length in _KEY_LENGTHS if is_searched else ():
                if length <= len(text) and token != END_OF_TEXT:
                    places = self._places.setdefault(tuple(text[-length:]), [])
                    places.append(len(text))
                    del places[:-_PLACES_PER_KEY]
            text.append(token)

    def places(self, tail: Sequence[int]) -> list[int]:
        """Places that follow the end of `tail`, latest last. Unless the longest key is found, one can come twice."""
        longest, *shorter = _KEY_LENGTHS
        if places := self._places.get(tuple(tail[-longest:])):
            return places
        return [place for length in shorter for place in self._places.get(tuple(tail[-length:]), ())]

    def match_length(self, place: int, tail: Sequence[int]) -> int:
        length = 0
        max_length = min(place, len(tail))
        text = self.tokens
        while length < max_length and text[place - 1 - length] == tail[-1 - length]:
            length += 1
        return length


class History:
    """Earlier replies, in memory only. When the newer half is full, the older half is forgotten."""

    def __init__(self) -> None:
        self.indexes = [SuffixIndex()]

    def add(self, reply: Sequence[int]) -> None:
        if len(self.indexes[-1].tokens) > _HISTORY_TOKENS:
            self.indexes = [self.indexes[-1], SuffixIndex()]
        self.indexes[-1].extend([*reply[-_HISTORY_TOKENS:], END_OF_TEXT])
