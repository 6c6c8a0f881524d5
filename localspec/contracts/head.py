"""A draft head: a few layers that predict from the target's hidden states."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.contracts.backend import ChunkResult, HiddenStates, Logits

SHORTLIST_GROUP = 16  # a shortlist names groups of this many consecutive token ids
# A head that has fallen further behind the target starts again from half as many. It drafts mostly from the latest.
MAX_WAITING_STATES = 4096

Groups = NDArray[np.int32]


class HeadChunk(NamedTuple):
    """Entries for one sequence of the head's KV cache. Entry p pairs token p with the state of position p - 1."""

    sequence: int
    position: int  # of the first
    tokens: Sequence[int]
    states: HiddenStates
    wants_logits: bool  # for the token after the last

    @property
    def last_entry(self) -> "HeadChunk":
        position = self.position + len(self.tokens) - 1
        return HeadChunk(self.sequence, position, self.tokens[-1:], self.states[-1:], self.wants_logits)


class Head(Protocol):
    taps: Sequence[int]
    context_size: int  # for the entries of all sequences. Their drafts have room besides
    batch_size: int
    vocabulary_size: int
    takes_a_shortlist: bool  # with which other tokens' logits are -inf
    has_a_cache: bool  # without one, only the latest entry matters
    first_entry: int  # 0 if the first token has an entry, whose state is zeros, and otherwise 1

    def states_from(self, hidden: HiddenStates) -> HiddenStates:
        """What it takes as a position's state, given the target's taps. The result is the caller's to keep."""

    def truncate(self, sequence: int, position: int) -> None:
        """Drops the entries from that position on. An emptied sequence may start again anywhere."""

    def forget(self, sequence: int, position: int) -> None:
        """Drops the entries before that position."""

    def copy(self, source: int, destination: int) -> None:
        """Into an empty sequence. The two then share their cells."""


class ChainHead(Head, Protocol):
    """It drafts a token in each pass, from the target's state and then from its own."""

    max_tokens: int  # in a draft

    def forward(self, chunks: Sequence[HeadChunk], depth: int, shortlist: Groups | None = None) -> list[ChunkResult]:
        """For each chunk that wants them, a row of logits and a row of state, which the next entry takes.

        At depth 0 the entries are the text's. Deeper, a chunk is the one entry of its draft's latest token.
        """


class Anchor(NamedTuple):
    """A text's last token, after which a block is drafted. The head must have taken in its entry."""

    sequence: int
    position: int
    token: int


class Block(Protocol):
    """Valid until the head's next pass."""

    def logits(self, path: Sequence[int]) -> Logits | None:
        """For the token after these draft tokens, if it can tell. They last until the next call on any block."""


class BlockHead(Head, Protocol):
    """It drafts several tokens in one pass."""

    max_tokens: int

    def take_in(self, chunks: Sequence[HeadChunk]) -> None: ...

    def draft(self, anchors: Sequence[Anchor], tokens: int, shortlist: Groups | None = None) -> Sequence[Block]:
        """Blocks of that many tokens, or as near as it can. They leave nothing in the KV cache."""
