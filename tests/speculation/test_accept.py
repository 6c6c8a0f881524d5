"""Exactness by enumeration: every way that a rule's random draws can fall, with its probability."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.speculation import accept
from localspec.speculation.sampling import Distribution
from localspec.speculation.tree import Candidate


class Draws:
    """Stands in for a sampler, with the outcome of each draw fixed, and notes how likely those outcomes were."""

    def __init__(self, passes, sampled):
        self.passes = passes
        self.sampled = sampled
        # A draw that is never made counts each of its outcomes equally.
        self.coin_probability = 1 / 2
        self.sample_probability = None

    def uniform(self, *_):
        return [self]

    def __lt__(self, probability):
        self.coin_probability = min(probability, 1) if self.passes else 1 - min(probability, 1)
        return self.passes

    def sample(self, distribution, **_):
        self.sample_probability = distribution.probability_of(self.sampled)
        return self.sampled


def distribution_of(weights):
    """Tokens with no weight are left out, as after top-k."""
    tokens = np.flatnonzero(weights)
    return Distribution(tokens, np.array(weights, float)[tokens] / sum(weights))


def output_of(rule, target, draft, sampled_draft=True):
    size = len(target)
    proposal = distribution_of(draft)
    output = np.zeros(size)
    for drafted, passes, sampled in itertools.product(proposal.tokens, (True, False), range(size)):
        draws = Draws(passes, sampled)
        candidate = Candidate(drafted, "draft", "any", 0.5, proposal if sampled_draft else None)
        token = rule.choose(draws, distribution_of(target), candidate)
        sample = 1 / size if draws.sample_probability is None else draws.sample_probability
        output[token] += proposal.probability_of(drafted) * draws.coin_probability * sample
    return output


weights = st.lists(st.integers(0, 9), min_size=4, max_size=4).filter(any)


@pytest.mark.parametrize("rule", accept.RULES.values(), ids=accept.RULES)
@given(target=weights, draft=weights, sampled_draft=st.booleans())
def test_every_rule_gives_the_targets_distribution(rule, target, draft, sampled_draft):
    assert output_of(rule, target, draft, sampled_draft) == pytest.approx(np.array(target) / sum(target))


def test_enumeration_catches_resampling_from_the_target(monkeypatch):
    monkeypatch.setattr(accept, "residual", lambda target, _: target)
    assert output_of(accept.Rejection(), [5, 5], [8, 2]) == pytest.approx([0.65, 0.35])


def test_enumeration_catches_a_greedy_draft_passed_off_as_sampled():
    class Mislabelled(accept.Rejection):
        def choose(self, sampler, target, candidate):
            return super().choose(sampler, target, dataclasses.replace(candidate, token=0))

    assert output_of(Mislabelled(), [5, 5], [8, 2]) == pytest.approx([0.625, 0.375])
