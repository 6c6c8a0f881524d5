"""Guesses that the text goes on as it did the last time it ended this way."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from localspec.core.types import Guess
from localspec.events import Source

_KEY_LENGTHS = (4, 2, 1)
_PLACES_PER_KEY = 8
_LONGEST_MATCH = 48
# Match lengths are told apart at these steps, and each step starts from a chance of being right.
_LENGTH_STEPS = (1, 2, 3, 4, 6, 10, 20, 48)
_PRIORS = (0.1, 0.15, 0.3, 0.45, 0.55, 0.7, 0.8, 0.92, 0.98)
# A match this long is a copy. After an edit, the copy is likely to resume near where it left off.
_COPY_LENGTH, _NEAR, _NEAR_BONUS, _COPY_MEMORY = 6, 8, 3, 12
_SURE_LENGTH = 20
_HISTORY_TOKENS = 1 << 15
_END_OF_TEXT = -1


class SuffixIndex:
    """The latest places where each short run of tokens ends. The cost of a token does not grow with the text."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._places: dict[tuple[int, ...], list[int]] = {}

    def extend(self, tokens: Iterable[int], is_searched: bool = True) -> None:
        text = self.tokens
        for token in tokens:
            for length in _KEY_LENGTHS if is_searched else ():
                if length <= len(text) and token != _END_OF_TEXT:
                    places = self._places.setdefault(tuple(text[-length:]), [])
                    places.append(len(text))
                    del places[:-_PLACES_PER_KEY]
            text.append(token)

    def places(self, tail: Sequence[int]) -> list[int]:
        """Places, latest last, that follow as much of the end of `tail` as any key holds."""
        for length in _KEY_LENGTHS:
            if places := self._places.get(tuple(tail[-length:])):
                return places
        return []

    def match_length(self, place: int, tail: Sequence[int]) -> int:
        length, most, text = 0, min(place, len(tail)), self.tokens
        while length < most and text[place - 1 - length] == tail[-1 - length]:
            length += 1
        return length


class History:
    """Earlier replies, in memory only. When the newer half is full, the older half is forgotten."""

    def __init__(self) -> None:
        self.indexes = [SuffixIndex()]

    def add(self, reply: Sequence[int]) -> None:
        if len(self.indexes[-1].tokens) > _HISTORY_TOKENS:
            self.indexes = [self.indexes[-1], SuffixIndex()]
        self.indexes[-1].extend([*reply[-_HISTORY_TOKENS:], _END_OF_TEXT])


class _Match(NamedTuple):
    score: int
    rank: int  # among equal scores: the request's own text first, then the place nearest to a copy, or the latest
    length: int
    token: int
    distance: int | None  # back from the end, in the request's own text
    resumes_copy: bool


class Lookup:
    """One request's lookup. With `uses_text` off it searches the prediction alone.

    A prediction is indexed as if it came before the prompt, and the reply starts out as a copy of it. So it is
    found again after a difference just as any copied text is.
    """

    def __init__(self, history: History | None = None, prediction: Sequence[int] = (), uses_text: bool = True) -> None:
        self._own, self._history, self._uses_text = SuffixIndex(), history if uses_text else None, uses_text
        self._own.extend([*prediction, _END_OF_TEXT] if prediction else [])
        self._prompt_at = len(self._own.tokens)
        self._copy_distance, self._copy_seen_at = 0, -_COPY_MEMORY

    def guess(self, tokens: Sequence[int], ahead: Sequence[int]) -> Guess | None:
        """`tokens` only ever grows; `ahead` is the draft so far."""
        indexed, end = len(self._own.tokens) - self._prompt_at, self._prompt_at + len(tokens) + len(ahead)
        if self._prompt_at and not indexed:
            # The first guess is at the reply's second token, since reading the prompt gives the first.
            self._copy_distance, self._copy_seen_at = end - 1, end
        self._own.extend(tokens[indexed:], is_searched=self._uses_text)
        matches = self._matches([*tokens[-_LONGEST_MATCH:], *ahead][-_LONGEST_MATCH:], end)
        if not matches:
            return None
        best = max(matches)
        if best.length >= _COPY_LENGTH and best.distance:
            self._copy_distance, self._copy_seen_at = best.distance, end
        rivals = [match.token for match in matches if match.score >= best.score - 1]
        support = min(len(rivals), 2) if len(set(rivals)) == 1 else 0
        step = bisect_right(_LENGTH_STEPS, best.length)
        resumes = best.resumes_copy and best.length < _COPY_LENGTH
        prior = _PRIORS[step] ** (1.6, 1, 0.7)[support]
        source: Source = "prediction" if best.distance and end - best.distance < self._prompt_at else "lookup"
        kind = (source, step, support, resumes, best.distance is None)
        return Guess(best.token, source, kind, max(prior, 0.5) if resumes and step else prior)

    def _matches(self, tail: list[int], end: int) -> list[_Match]:
        matches: list[_Match] = []
        for index in self._history.indexes if self._history else ():
            for place in index.places(tail):
                length = index.match_length(place, tail)
                if length >= 2:
                    matches.append(
                        _Match(length - 1, len(matches) - 2 * _PLACES_PER_KEY, length, index.tokens[place], None, False)
                    )
        own = self._own
        places = own.places(tail)
        copying = end - self._copy_seen_at < _COPY_MEMORY
        in_step = end - self._copy_distance
        if copying and 0 < in_step < len(own.tokens) and in_step not in places:
            places = [in_step, *places]
        for place in places:
            is_predicted = place < self._prompt_at
            if own.tokens[place] == _END_OF_TEXT or not (is_predicted or self._uses_text):
                continue
            length, near = own.match_length(place, tail), copying and abs(place - in_step) <= _NEAR
            if is_predicted and length == place:  # right from its very start
                length = max(length, _SURE_LENGTH)
            score = length + _NEAR_BONUS * near * (length > 0)
            rank = 2 * end - abs(place - in_step) if near else place
            matches.append(_Match(score, rank, length, own.tokens[place], end - place, near))
        return matches
