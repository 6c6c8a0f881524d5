"""A draft head: a few layers that predict from the target's hidden states."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.contracts.backend import ChunkResult, HiddenStates

SHORTLIST_GROUP = 16  # a shortlist names groups of this many consecutive token ids


class HeadChunk(NamedTuple):
    """Entries for one sequence of the head's KV cache. Entry p pairs token p with the state of position p - 1."""

    sequence: int
    position: int  # of the first
    tokens: Sequence[int]
    states: HiddenStates
    wants_logits: bool  # for the token after the last


class Head(Protocol):
    taps: Sequence[int]
    context_size: int
    batch_size: int
    vocabulary_size: int
    takes_a_shortlist: bool

    def states_from(self, hidden: HiddenStates) -> HiddenStates:
        """What it takes as a position's state, given the target's taps. The result is the caller's to keep."""

    def forward(self, chunks: Sequence[HeadChunk], shortlist: NDArray[np.int32] | None = None) -> list[ChunkResult]:
        """For each chunk that wants them, a row of logits and a row of state, which the next entry takes.

        With a shortlist, other tokens' logits are -inf.
        """

    def truncate(self, sequence: int, position: int) -> None:
        """Drops the entries from that position on. An emptied sequence may start again anywhere."""

    def copy(self, source: int, destination: int) -> None:
        """Into an empty sequence. The two then share their cells."""
