"""Acceptance rules. Each gives the token for one position; the draft's guess stands if it is that token."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from localspec.speculation.sampling import ACCEPT_STREAM, RESIDUAL_STREAM, Sampler
from localspec.speculation.types import Distribution, Guess


class Rule(Protocol):
    # Whether the rule is only exact if a sampled guess is sent whatever it turned out to be.
    needs_every_sample: bool

    def choose(self, sampler: Sampler, target: Distribution, guess: Guess | None) -> int: ...


class Exact:
    """The token that plain decoding would sample with this seed."""

    needs_every_sample = False

    def choose(self, sampler: Sampler, target: Distribution, guess: Guess | None) -> int:
        return sampler.sample(target)


class Rejection:
    """Speculative sampling (Leviathan et al., arXiv 2211.17192): the target's distribution, not its seeded text."""

    needs_every_sample = True

    def choose(self, sampler: Sampler, target: Distribution, guess: Guess | None) -> int:
        if guess is None:
            return sampler.sample(target)
        proposal = guess.proposal
        chance = target.probability_of(guess.token) / proposal.probability_of(guess.token)
        if sampler.uniform(np.array([guess.token]), 0, ACCEPT_STREAM)[0] < chance:
            return guess.token
        return sampler.sample(residual(target, proposal), stream=RESIDUAL_STREAM)


def residual(target: Distribution, proposal: Distribution) -> Distribution:
    """What the target wants more of than the proposal gives."""
    surplus = np.maximum(target.probabilities - aligned(proposal, target), 0)
    return Distribution(target.tokens, surplus / surplus.sum()) if surplus.any() else target


def overlap(target: Distribution, proposal: Distribution) -> float:
    """The sum of min(p, q), or 1 - D_LK(p, q): the chance that `Rejection` accepts (the paper's Theorem 3.5)."""
    return float(np.minimum(target.probabilities, aligned(proposal, target)).sum())


def aligned(proposal: Distribution, target: Distribution) -> NDArray[np.float64]:
    """The proposal's probability for each of the target's tokens."""
    by_token = np.zeros(max(proposal.tokens.max(), target.tokens.max()) + 1)
    by_token[proposal.tokens] = proposal.probabilities
    return by_token[target.tokens]


RULES: dict[str, Rule] = {"exact": Exact(), "rejection": Rejection()}
