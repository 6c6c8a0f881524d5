from unittest import mock

import numpy as np
import pytest

from localspec.drafters import correction
from localspec.speculation import costs
from tests.support.engines import draft_model_of
from tests.support.fakes import (
    FLAT,
    Client,
    FakeBackend,
    fake_engine,
    hashed_logits,
    run,
    similar_logits,
    steady_planner,
)

BIAS = np.array([6, -6, 3, -3, 0, 0, 4, -4], np.float32)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_lasting_difference_from_the_target_is_taken_off(temperature):
    """At full weight that makes a biased copy of the target right each time, after right candidates and wrong ones."""

    def accepted(weight):
        engine = fake_engine(draft=FakeBackend(lambda cache: hashed_logits(cache) + BIAS / 4), lookup=False)
        draft_model_of(engine).correction_weight = weight
        timings = run(engine, "abc", temperature=temperature, seed=1, max_tokens=121, draft_tokens=1).timings
        return timings.accepted / timings.drafted

    assert accepted(0) < accepted(correction.WEIGHT) < accepted(1) == 1


@pytest.mark.parametrize("slopes", [costs.OUR_KERNELS, FLAT])
def test_both_models_logits_are_those_for_the_last_token(slopes):
    client = Client(fake_engine(FakeBackend(branches=4), FakeBackend(similar_logits), planner=steady_planner(slopes)))
    request = client.submit("abc", temperature=0, max_tokens=150)
    shift = correction.shift
    checks = []

    def checking(weight, target, own, tokens):
        before = request.tokens[:-1]
        checks.append(np.array_equal([own, target], [similar_logits(before), hashed_logits(before)]))
        return shift(weight, target, own, tokens)

    with mock.patch.object(correction, "shift", checking):
        client.finish()
    assert len(checks) > 20
    assert all(checks)


def test_a_token_that_the_target_rules_out_leaves_the_candidate_as_it_was():
    own = np.array([1, 2, 3], np.float32)
    assert correction.shift(1, np.array([0, -np.inf, 5], np.float32), own, np.arange(3)) is None
