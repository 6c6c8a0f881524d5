"""Drafts the tokens that a grammar leaves no choice about."""

from collections.abc import Sequence

from localspec.contracts.text import Constraint
from localspec.speculation.drafter import Drafter, Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate


class GrammarDrafter(Drafter[Constraint]):
    name = "the grammar"

    def prepare(self, request: RequestState) -> Constraint | None:
        return request.sampler.constraint

    def propose(self, tips: Sequence[Tip]) -> list[list[Candidate]]:
        tokens = [self.state_of(tip.request).forced(tip.path) for tip in tips]
        return [[] if token is None else [Candidate(token, "grammar", "grammar", 1)] for token in tokens]
