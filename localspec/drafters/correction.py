"""Moves a draft model's logits by how they differed from the target's one token earlier.

The target's last logits show what it has in mind that the draft model lacks. That fades within a token, so only a
draft's first token is corrected.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.contracts.backend import Logits

WEIGHT = 0.35


class OwnLogits:
    """The draft model's logits along one request's latest draft."""

    def __init__(self) -> None:
        self._start = 0  # the length of the text that the draft followed
        self._by_path: dict[tuple[int, ...], Logits] = {}
        self._buffers: list[Logits] = []  # by depth, since a new array of this size costs more than the copy

    def note(self, tokens: Sequence[int], path: Sequence[int], logits: Logits) -> None:
        if len(tokens) != self._start:
            self._start = len(tokens)
            self._by_path = {}
        while len(self._buffers) <= len(path):
            self._buffers.append(np.empty_like(logits))
        buffer = self._by_path[tuple(path)] = self._buffers[len(path)]
        buffer[:] = logits

    def for_last(self, tokens: Sequence[int]) -> Logits | None:
        """Those for the last of `tokens`, if the draft reached that place."""
        if not self._by_path or len(tokens) <= self._start:
            return None
        return self._by_path.get(tuple(tokens[self._start : -1]))


def shift(
    weight: float, target: Logits, own: Logits, tokens: NDArray[np.intp], target_ids: NDArray[np.intp] | None = None
) -> Logits | None:
    """What to add to the logits of `tokens`, given both models' logits for the last committed token.

    `target_ids` has the target's token for each of the draft model's, where they differ.
    """
    difference: Logits = target.take(tokens if target_ids is None else target_ids.take(tokens)) - own.take(tokens)
    return weight * difference if math.isfinite(difference.sum()) else None
