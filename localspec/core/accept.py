"""Acceptance rules. Each gives the token for one position; the draft's guess stands if it is that token."""

from typing import Protocol

import numpy as np

from localspec.core.sampling import ACCEPT_STREAM, RESIDUAL_STREAM, Sampler
from localspec.core.types import Distribution, Guess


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
        proposal = guess.drawn_from or Distribution.certain(guess.token)
        chance = target.probability_of(guess.token) / proposal.probability_of(guess.token)
        if sampler.uniform(np.array([guess.token]), 0, ACCEPT_STREAM)[0] < chance:
            return guess.token
        return sampler.sample(residual(target, proposal), stream=RESIDUAL_STREAM)


def residual(target: Distribution, proposal: Distribution) -> Distribution:
    """What the target wants more of than the proposal gives."""
    _, in_target, in_proposal = np.intersect1d(target.tokens, proposal.tokens, True, return_indices=True)
    surplus = target.probabilities.copy()
    surplus[in_target] = np.maximum(surplus[in_target] - proposal.probabilities[in_proposal], 0)
    return Distribution(target.tokens, surplus / surplus.sum()) if surplus.any() else target


RULES: dict[str, Rule] = {"exact": Exact(), "rejection": Rejection()}
