import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec import ModelError
from localspec.contracts.backend import shared_prefix
from localspec.data.request import Settings
from localspec.speculation.sampling import REPEAT_WINDOW, Sampler

UNTRUNCATED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def sampler(prompt=(), **settings):
    return Sampler(Settings(**{**UNTRUNCATED, **settings}), prompt)


def probabilities(logits, **settings):
    distribution = sampler(**settings).distribution(np.array(logits, np.float32))
    return dict(zip(distribution.tokens.tolist(), distribution.probabilities, strict=True))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {0: 0.1, 1: 0.4, 2: 0.2, 3: 0.3}),
        ({"temperature": 0}, {1: 1}),
        ({"temperature": 1e-40, "top_k": 2}, {1: 1, 3: 0}),
        ({"temperature": 0.5}, {0: 1 / 30, 1: 16 / 30, 2: 4 / 30, 3: 9 / 30}),
        ({"top_k": 2}, {1: 4 / 7, 3: 3 / 7}),
        ({"top_p": 0.75}, {1: 4 / 9, 3: 3 / 9, 2: 2 / 9}),
        ({"top_p": 0}, {1: 1}),
        ({"min_p": 0.6}, {1: 4 / 7, 3: 3 / 7}),
        ({"top_k": 2, "top_p": 0.55}, {1: 1}),
        ({"min_p": 0.6, "temperature": 0.5}, {1: 16 / 25, 3: 9 / 25}),
    ],
)
def test_truncation_and_temperature(settings, expected):
    assert probabilities(np.log([0.1, 0.4, 0.2, 0.3]), **settings) == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 1000), st.integers(2, 300), st.sampled_from([500, 20_000]), st.floats(0.1, 1))
def test_fast_truncation_equals_a_full_sort(seed, top_k, size, top_p):
    logits = np.random.default_rng(seed).standard_normal(size).astype(np.float32).round(2) * 3
    best = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp(logits[best].astype(np.float64) - logits.max())
    count = top_k if top_p == 1 else 1 + np.count_nonzero(np.cumsum(weights) < top_p * weights.sum())
    assert list(probabilities(logits, top_k=top_k, top_p=top_p)) == best[:count].tolist()


@given(st.integers(0, 1000), st.sampled_from([0, 3, 40]), st.sampled_from([0.5, 0.95, 1]), st.floats(0.01, 1))
def test_min_p_after_the_others_equals_a_full_sort(seed, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).standard_normal(500).astype(np.float32).round(1) * 3
    best = np.argsort(-logits, kind="stable")[: top_k or None]
    weights = np.exp(logits[best].astype(np.float64) - logits.max())
    kept = (np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)
    expected = dict(zip(best[kept].tolist(), weights[kept] ** 2 / (weights[kept] ** 2).sum(), strict=True))
    assert probabilities(logits, top_k=top_k, top_p=top_p, min_p=min_p, temperature=0.5) == pytest.approx(expected)


def test_penalties_count_committed_and_drafted_tokens():
    subject = sampler([0], repeat_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={4: 3})
    subject.commit(1)
    subject.commit(1)
    logits = np.array([4, -4, 4, 4, 4], np.float32)
    assert subject.adjusted(logits, [2]).tolist() == [2, -9, 1.25, 4, 7]
    assert subject.adjusted(logits).tolist() == [2, -9, 4, 4, 7]


def test_repeat_penalty_forgets_past_its_window():
    subject = sampler([0] + [1] * (REPEAT_WINDOW - 1), repeat_penalty=2)
    assert subject.adjusted(np.full(2, 4, np.float32)).tolist() == [2, 2]
    subject.commit(1)
    assert subject.adjusted(np.full(2, 4, np.float32)).tolist() == [4, 2]


def test_samples_follow_the_distribution_and_positions_are_independent():
    expected = [0.6, 0.3, 0.1]
    draws = 6000
    pairs = Counter()
    for seed in range(draws):
        subject = sampler(seed=seed)
        distribution = subject.distribution(np.log(expected).astype(np.float32))
        pairs[subject.sample(distribution), subject.sample(distribution, depth=1)] += 1
    for first, second in np.ndindex(3, 3):
        share = expected[first] * expected[second]
        assert abs(pairs[first, second] / draws - share) < 4 * math.sqrt(share * (1 - share) / draws)


@pytest.mark.parametrize("logits", [[-np.inf, -np.inf], [np.nan, 1]])
def test_logits_with_no_best_token_are_an_error(logits):
    with pytest.raises(ModelError, match=r"best logit is (-inf|nan)"):
        probabilities(logits)


@given(st.lists(st.integers(0, 1), max_size=80), st.lists(st.integers(0, 1)), st.lists(st.integers(0, 1)))
def test_shared_prefix(common, first, second):
    assert shared_prefix([*common, 2, *first], [*common, 3, *second]) == len(common)
    assert shared_prefix(common, common + second) == shared_prefix(tuple(common), common + first) == len(common)


def test_a_tokens_noise_does_not_depend_on_how_many_are_asked_for():
    sampler = Sampler(Settings(seed=5), [])
    tokens = np.arange(0, 150_000, 1500)
    assert sampler.uniform(tokens[:3], 2, 1).tolist() == sampler.uniform(tokens, 2, 1)[:3].tolist()
