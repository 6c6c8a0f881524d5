"""Moves a draft model's logits by how they differed from the target's one token earlier.

The target's last logits show what it has in mind that the draft lacks. That fades within a token, so only a round's
first guess is corrected.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.speculation.types import Logits

_WEIGHT = 0.35


class Correction:
    """One request's."""

    def __init__(self) -> None:
        self._target: Logits | None = None
        self._start = 0  # the length of the text that `_own` follows
        self._own: dict[tuple[int, ...], Logits] = {}  # the draft model's logits, by the guesses before them

    def learn(self, logits: Logits) -> None:
        """The target's, for the last committed token."""
        self._target = logits

    def note(self, tokens: Sequence[int], ahead: Sequence[int], logits: Logits) -> None:
        """The draft model's, for what follows `ahead`."""
        if len(tokens) != self._start:
            self._start = len(tokens)
            self._own = {}
        self._own[tuple(ahead)] = logits.copy()

    def own_for_last(self, tokens: Sequence[int]) -> Logits | None:
        """The draft model's logits for the last of `tokens`, if it guessed at that one."""
        return self._own.get(tuple(tokens[self._start : -1])) if self._own and len(tokens) > self._start else None

    def applied(self, logits: Logits, candidates: NDArray[np.intp], own_for_last: Logits) -> Logits:
        """The corrected logits of the candidates."""
        chosen: Logits = logits[candidates]
        if self._target is None:
            return chosen
        shift = self._target[candidates] - own_for_last[candidates]
        return chosen + _WEIGHT * shift if math.isfinite(shift.sum()) else chosen
