"""A model with a KV cache, as the engine and the drafters see it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.contracts.images import ImageBlock

Logits = NDArray[np.float32]
HiddenStates = NDArray[np.float32]
ROOT = -1  # the parent of the draft tokens that follow the committed ones
FINAL_STATE = -1  # as a layer to tap: the state that an MTP head takes, which is mostly the output matrix's input


class Chunk(NamedTuple):
    """One sequence's part of a batch: tokens for its cache, then a tree of draft tokens that awaits `commit`."""

    sequence: int
    tokens: Sequence[int]
    rows: int  # logits are wanted for this many of the last `tokens`, and for every draft token
    draft: Sequence[int] = ()
    parents: Sequence[int] = ()  # of each draft token: an earlier one's index, or ROOT
    # A draft model's own tokens at the sequence's end, these included. A recurrent state is saved before the first.
    speculative: int = 0
    image: ImageBlock | None = None  # `tokens` is then some of its cells, and the chunk has the batch to itself

    @property
    def width(self) -> int:
        return len(self.tokens) + len(self.draft)


class ChunkResult(NamedTuple):
    """Valid until the model's next pass."""

    logits: Logits
    hidden: HiddenStates | None = None  # a row for every token of the chunk, with the taps side by side


class KvCache(Protocol):
    """Numbered sequences that share `context_size` cells. A copy shares its source's cells."""

    context_size: int

    def cached(self, sequence: int) -> Sequence[int]:
        """The sequence's cached tokens."""

    def used_cells(self, sequences: Collection[int] | None = None) -> int:
        """By those sequences, or by all. A shared cell counts once."""

    def rewind(self, sequence: int, tokens: Sequence[int]) -> int:
        """Drops what is not a strict prefix of `tokens`, or more, and returns how many of them stay cached."""

    def copy(self, source: int, destination: int) -> bool:
        """Makes one sequence hold what another does, if this kind of cache can."""


class Backend(KvCache, Protocol):
    batch_size: int
    vocabulary_size: int
    max_branches: int  # a draft tree's leaves after the first, in a chunk that has the batch to itself
    # A recurrent model's. It rolls back drafts of up to this length with no second pass, unless beside a prefill.
    snapshots: int

    def tap(self, layers: Sequence[int]) -> None:
        """From now on, `forward` also gives the inputs of these layers."""

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        """One pass over the weights."""

    def commit(self, sequence: int, path: Sequence[int]) -> None:
        """Keeps these draft tokens of the last pass, by index from the root down, and drops the others.

        A recurrent model may have to drop more, which `cached` then shows.
        """


def shared_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens the two have in common. It compares slices, which is quick near the end."""
    length = min(len(first), len(second))
    step = 8
    while first[:length] != second[:length] and length:
        length = max(length - step, 0)
        step *= 4
    while length < len(first) and length < len(second) and first[length] == second[length]:
        length += 1
    return length
