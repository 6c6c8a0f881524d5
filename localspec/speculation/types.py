"""The data that a round passes around, and the backend that it runs on."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.data.events import Source

Logits = NDArray[np.float32]
_CERTAINTY = np.ones(1)


class Distribution(NamedTuple):
    """The tokens that can be sampled, and their probabilities."""

    tokens: NDArray[np.intp]
    probabilities: NDArray[np.float64]

    @classmethod
    def certain(cls, token: int) -> "Distribution":
        return cls(np.array([token]), _CERTAINTY)

    def probability_of(self, token: int) -> float:
        return float(self.probabilities[self.tokens == token].sum())


class Guess(NamedTuple):
    """A drafter's guess at one token."""

    token: int
    source: Source
    kind: Hashable  # guesses of one kind are right about equally often, and the planner learns how often
    prior: float  # that chance, until it has
    drawn_from: Distribution | None = None  # None for a token that was not sampled
    logits: Logits | None = None  # a draft model's, if the rule needs them
    runners_up: tuple["Guess", ...] = ()  # the drafter's next best, for the same place

    @property
    def proposal(self) -> Distribution:
        return self.drawn_from or Distribution.certain(self.token)


@dataclass
class Draft:
    guesses: list[Guess] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    # Tried in the place of the guess at an offset, or after the last one. No guess follows them.
    alternatives: list[tuple[int, Guess]] = field(default_factory=list)
    # Every guess made, sent or not, by its offset in the draft. The planner scores them all.
    considered: list[tuple[int, Guess]] = field(default_factory=list)

    def append(self, guess: Guess) -> None:
        self.guesses.append(guess)
        self.tokens.append(guess.token)

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.alternatives)


class Feed(NamedTuple):
    """Tokens to add to a sequence, and for how many of the last ones logits are wanted."""

    sequence: int
    tokens: Sequence[int]
    rows: int
    guessed: int = 0  # how many of the sequence's last tokens, once these are added, may be taken back
    # Tokens that each follow only the first so many of `tokens`. Each adds a row, and none stays in the cache.
    alternatives: Sequence[tuple[int, int]] = ()

    @property
    def width(self) -> int:
        return len(self.tokens) + len(self.alternatives)


class Backend(Protocol):
    """A model with a cache. Each sequence's cache holds a strict prefix of the tokens last given to `rewind`."""

    context_size: int
    batch_size: int
    vocabulary_size: int
    most_alternatives: int  # in a feed that has a batch to itself

    def held(self, sequence: int) -> Sequence[int]:
        """The tokens in that sequence's cache."""

    def room(self, sequence: int) -> int:
        """How long that sequence can grow, beside the others."""

    def rewind(self, sequence: int, tokens: Sequence[int]) -> int:
        """Drops what is not a strict prefix of `tokens`, or more, and returns how many of them stay cached."""

    def copy(self, source: int, destination: int) -> bool:
        """Makes one sequence hold what another does, if this kind of cache can."""

    def evaluate(self, feeds: Sequence[Feed]) -> list[Logits]:
        """One pass over the weights. The logits are valid until the next call."""


def shared_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens the two have in common. It compares slices, which is quick near the end."""
    length = min(len(first), len(second))
    step = 8
    while first[:length] != second[:length] and length:
        length = max(length - step, 0)
        step = step * 4
    while length < len(first) and length < len(second) and first[length] == second[length]:
        length += 1
    return length
