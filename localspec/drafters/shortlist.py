"""The tokens that a head scores. Its output matrix can be several times the rest of it, so most rows are left unread.

A vocabulary's early ids are its common tokens. To those come the tokens of the request's own text, and those that
the target nearly chose, which is what serves another language or a field's own words.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence

import numpy as np

from localspec.contracts.backend import Logits
from localspec.contracts.head import SHORTLIST_GROUP, Groups

_COMMON_IDS = 32768
# With fewer ids than this, a shortlist would save too little.
MIN_VOCABULARY = 3 * _COMMON_IDS // 2
_NEAR_GAP = 4
_MAX_NEAR_TOKENS = 64
_CONFIDENCE_STEPS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.7)
_MEMORY = 0.98
_RECENT = 0.95
# Until there are outcomes, a head that is unsure among the shortlist is taken to want another token.
_PRIOR_WEIGHT = 2
_PRIOR_MISS_RATES = (0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0)


class Shortlist:
    """One request's."""

    def __init__(self, vocabulary_size: int, tokens: Iterable[int]) -> None:
        self._vocabulary_size = vocabulary_size
        self._listed = set(range(_COMMON_IDS // SHORTLIST_GROUP))
        self._groups: Groups | None = None
        self.miss_rate = 0.0  # of the latest tokens, as they came
        self.add(tokens)

    def __contains__(self, token: int) -> bool:
        return token // SHORTLIST_GROUP in self._listed

    def add(self, tokens: Iterable[int]) -> None:
        if new := {token // SHORTLIST_GROUP for token in tokens if token < self._vocabulary_size} - self._listed:
            self._listed |= new
            self._groups = None

    def learn(self, tokens: Sequence[int], logits: Logits) -> None:
        """From a step's tokens, and the target's logits for the last of them."""
        for token in tokens:
            self.miss_rate = self.miss_rate * _RECENT + (token not in self) * (1 - _RECENT)
        self.add(tokens)
        (near,) = (logits[_COMMON_IDS:] >= logits.item(tokens[-1]) - _NEAR_GAP).nonzero()
        if 0 < len(near) <= _MAX_NEAR_TOKENS:
            self.add((near + _COMMON_IDS).tolist())

    @property
    def groups(self) -> Groups:
        if self._groups is None:
            self._groups = np.sort(np.fromiter(self._listed, np.int32))
        return self._groups


def union(shortlists: Sequence[Shortlist | None]) -> Groups | None:
    """For a pass that several requests share. One without a shortlist needs every token."""
    groups = [each.groups for each in shortlists if each]
    if len(groups) < len(shortlists):
        return None
    return groups[0] if len(groups) == 1 else np.unique(np.concatenate(groups))


class MissRates:
    """How often the target's token was not on the shortlist, by the head's confidence in its best token that was."""

    def __init__(self) -> None:
        self._counts = [(0.0, 0.0)] * len(_PRIOR_MISS_RATES)  # decaying: of misses, and of all

    def at(self, confidence: float) -> float:
        step = bisect_right(_CONFIDENCE_STEPS, confidence)
        misses, total = self._counts[step]
        return (misses + _PRIOR_WEIGHT * _PRIOR_MISS_RATES[step]) / (total + _PRIOR_WEIGHT)

    def note(self, confidence: float, is_a_miss: bool) -> None:
        step = bisect_right(_CONFIDENCE_STEPS, confidence)
        misses, total = self._counts[step]
        self._counts[step] = misses * _MEMORY + is_a_miss, total * _MEMORY + 1
