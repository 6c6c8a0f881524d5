from unittest import mock

import numpy as np
import pytest

from localspec.drafters import correction
from localspec.speculation import costs
from tests.support.fakes import FLAT, FakeBackend, fake_engine, hashed_logits, run, similar_logits, steady_planner

BIAS = np.array([6, -6, 3, -3, 0, 0, 4, -4], np.float32)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_lasting_difference_from_the_target_is_taken_off(temperature):
    """At full weight that makes a biased copy of the target right each time, after right guesses and wrong ones."""

    def accepted(weight):
        engine = fake_engine(draft=FakeBackend(lambda cache: hashed_logits(cache) + BIAS / 4), lookup=False)
        with mock.patch.object(correction, "_WEIGHT", weight):
            timings = run(engine, "abc", temperature=temperature, seed=1, max_tokens=121, draft_tokens=1).timings
        return timings.accepted / timings.drafted

    assert accepted(0) < accepted(correction._WEIGHT) < accepted(1) == 1


@pytest.mark.parametrize("slopes", [costs.OUR_KERNELS, FLAT])
def test_both_models_logits_are_those_for_the_last_token(slopes):
    target = FakeBackend(alternatives=4)
    engine = fake_engine(target, FakeBackend(similar_logits), planner=steady_planner(slopes))
    applied = correction.Correction.applied
    checked = []

    def checking(self, logits, candidates, own_for_last):
        (job,) = engine._running.values()
        assert (own_for_last == similar_logits(job.tokens[:-1])).all()
        assert (self._target == hashed_logits(job.tokens[:-1])).all()
        checked.append(len(job.tokens))
        return applied(self, logits, candidates, own_for_last)

    with mock.patch.object(correction.Correction, "applied", checking):
        run(engine, "abc", temperature=0, max_tokens=150)
    assert len(checked) > 20


def test_a_token_that_the_target_rules_out_leaves_the_guess_as_it_was():
    subject = correction.Correction()
    logits = np.array([1, 2, 3], np.float32)
    subject.learn(np.array([0, -np.inf, 5], np.float32))
    assert subject.applied(logits, np.arange(3), logits).tolist() == [1, 2, 3]
