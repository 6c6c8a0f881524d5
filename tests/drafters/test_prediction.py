import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.drafters.lookup import Lookup
from tests.support.fakes import LETTERS, FakeBackend, fake_engine, run, similar_logits

OPTIONS = {"temperature": 1, "seed": 1, "max_tokens": 150, "lookup_history": False}
PLAIN = run(fake_engine(), "abc", draft_tokens=0, **OPTIONS).text


def predicted(prediction, draft_tokens=8, **engine):
    reply = run(fake_engine(**engine), "abc", prediction=prediction, draft_tokens=draft_tokens, **OPTIONS)
    assert reply.text == PLAIN
    return reply.usage


@pytest.mark.parametrize("lookup", [True, False])
def test_a_right_prediction_is_accepted_from_its_start(lookup):
    usage = predicted(PLAIN, lookup=lookup)
    # The target writes the first token, and then one in each step of nine.
    assert (usage.accepted_prediction_tokens, usage.rejected_prediction_tokens) == (149 - 17, 0)


@pytest.mark.parametrize(
    "prediction",
    [PLAIN[:50] + "ggggg" + PLAIN[50:], PLAIN[:50] + PLAIN[70:], PLAIN[:50] + "g." + PLAIN[52:], PLAIN[20:]],
    ids=["inserted", "deleted", "changed", "no preamble"],
)
def test_it_finds_its_place_after_a_difference(prediction):
    usage = predicted(prediction, lookup=False)
    assert usage.accepted_prediction_tokens > 100
    assert usage.rejected_prediction_tokens > 0


def test_the_planner_makes_use_of_it_beside_a_draft_model():
    assert predicted(PLAIN, "auto", draft=FakeBackend(similar_logits)).accepted_prediction_tokens > 110


@given(prediction=st.text(LETTERS, max_size=60), lookup=st.booleans(), length=st.sampled_from(["auto", 3, 12]))
def test_no_prediction_changes_the_text(prediction, lookup, length):
    predicted(prediction, length, lookup=lookup)


def test_with_lookup_off_nothing_is_drafted_from_the_prompt():
    def second_candidate(uses_text):
        lookup = Lookup(prediction=[9], uses_text=uses_text)
        lookup.index([1, 2, 3, 1])
        return lookup.candidate([1, 2, 3, 1], [2])

    assert (second_candidate(False), second_candidate(True).token) == (None, 3)


def test_it_is_followed_from_its_first_token_when_the_prompt_is_cached():
    engine = fake_engine(lookup=False)
    run(engine, "abc", max_tokens=1)
    usage = run(engine, "abc", prediction=PLAIN, draft_tokens=8, **OPTIONS).usage
    assert (usage.cached_tokens, usage.rejected_prediction_tokens) == (2, 0)
