"""Acceptance rules. Each gives the token for one position; the candidate stands if it is that token."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.speculation.sampling import (
    ACCEPT_STREAM,
    FIRST_DRAFT_STREAM,
    RESIDUAL_STREAM,
    SAMPLE_STREAM,
    Distribution,
    Sampler,
)
from localspec.speculation.tree import Candidate


class Rule(Protocol):
    # Whether the rule is only exact if a sampled candidate is sent whatever it turned out to be.
    needs_every_sample: bool

    def choose(self, sampler: Sampler, target: Distribution, candidate: Candidate | None) -> int: ...

    def draft_stream(self, depth: int) -> int:
        """The noise with which a draft token at that depth is sampled."""


class Exact:
    """The token that plain decoding would sample with this seed."""

    needs_every_sample = False

    def choose(self, sampler: Sampler, target: Distribution, candidate: Candidate | None) -> int:
        return sampler.sample(target)

    def draft_stream(self, depth: int) -> int:
        return SAMPLE_STREAM  # the target's own, so that the two tend to agree


class Rejection:
    """Speculative sampling (Leviathan et al., arXiv 2211.17192): the target's distribution, not its seeded text."""

    needs_every_sample = True

    def choose(self, sampler: Sampler, target: Distribution, candidate: Candidate | None) -> int:
        if candidate is None:
            return sampler.sample(target)
        proposal = candidate.proposal
        probability = target.probability_of(candidate.token) / proposal.probability_of(candidate.token)
        if sampler.uniform(np.array([candidate.token]), 0, ACCEPT_STREAM)[0] < probability:
            return candidate.token
        return sampler.sample(residual(target, proposal), stream=RESIDUAL_STREAM)

    def draft_stream(self, depth: int) -> int:
        # A position that is drafted again has a new depth. The noise of its last draft has steered the planner since,
        # so it must serve neither the next draft nor the target.
        return FIRST_DRAFT_STREAM + depth


def residual(target: Distribution, proposal: Distribution) -> Distribution:
    """What the target wants more of than the proposal gives."""
    surplus = np.maximum(target.probabilities - aligned(proposal, target), 0)
    return Distribution(target.tokens, surplus / surplus.sum()) if surplus.any() else target


def overlap(target: Distribution, proposal: Distribution) -> float:
    """The sum of min(p, q), or 1 - D_LK(p, q): the probability that `Rejection` accepts (the paper's Theorem 3.5)."""
    return float(np.minimum(target.probabilities, aligned(proposal, target)).sum())


def aligned(proposal: Distribution, target: Distribution) -> NDArray[np.float64]:
    """The proposal's probability for each of the target's tokens."""
    by_token = np.zeros(max(proposal.tokens.max(), target.tokens.max()) + 1)
    by_token[proposal.tokens] = proposal.probabilities
    return by_token[target.tokens]


RULES: dict[str, Rule] = {"exact": Exact(), "rejection": Rejection()}
