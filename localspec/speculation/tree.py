"""Draft tokens, and the tree that holds a request's draft."""

from collections.abc import Hashable
from dataclasses import dataclass

from localspec.contracts.backend import Logits
from localspec.data.events import Source
from localspec.speculation.sampling import Distribution


@dataclass(slots=True)
class Candidate:
    """A token that a drafter proposes for one position."""

    token: int
    source: Source
    kind: Hashable  # candidates of one kind are accepted about equally often, and the planner learns how often
    prior: float  # the acceptance probability, until it has
    drawn_from: Distribution | None = None  # None for a token that was not sampled
    logits: Logits | None = None  # a draft model's, if the acceptance rule needs them

    @property
    def proposal(self) -> Distribution:
        return self.drawn_from or Distribution.certain(self.token)


class DraftTree:
    """A node is an index into `tokens` and `parents`. A parent comes before its children, the likeliest child first."""

    __slots__ = ("candidates", "parents", "proposed", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.candidates: list[Candidate] = []
        # Every candidate with its parent, whether or not it became a node. The planner learns from them all.
        self.proposed: list[tuple[int, Candidate]] = []

    def add(self, parent: int, candidate: Candidate) -> int:
        self.tokens.append(candidate.token)
        self.parents.append(parent)
        self.candidates.append(candidate)
        return len(self.tokens) - 1

    def children(self, parent: int) -> list[int]:
        return [node for node, its_parent in enumerate(self.parents) if its_parent == parent]
