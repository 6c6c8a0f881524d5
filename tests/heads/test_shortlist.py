"""With a large vocabulary a head scores only the likely tokens."""

import numpy as np
import pytest

from localspec.contracts.backend import Chunk
from localspec.contracts.head import SHORTLIST_GROUP, HeadChunk
from localspec.drafters.shortlist import MIN_VOCABULARY, MissRates, Shortlist, union
from tests.support.contexts import needs_kernels
from tests.support.engines import draft_model_of
from tests.support.fakes import run, steady_planner
from tests.support.tiny_heads import PLACES, Pair, planted_counts, recited, token_at

# These places of the circle have tokens from the vocabulary's far end.
RARE = {5: 40_000, 20: 44_001, 21: 46_000, 22: 49_000}


def test_it_holds_the_common_ids_the_texts_and_those_that_the_target_nearly_chose():
    listed = Shortlist(100_000, [70_000, 100_005])
    logits = np.zeros(100_000, np.float32)
    logits[[50_000, 60_000, 80_000]] = 20, 18, 10
    listed.learn([90_000, 50_000], logits)
    tokens = [0, 32_767, 32_768, 50_000, 60_000, 70_000, 80_000, 90_000, 100_005]
    assert [token for token in tokens if token not in listed] == [32_768, 80_000, 100_005]
    assert listed.groups[-4:].tolist() == [token // SHORTLIST_GROUP for token in (50_000, 60_000, 70_000, 90_000)]
    assert listed.miss_rate > 0


def test_flat_logits_do_not_flood_it():
    listed = Shortlist(100_000, [])
    listed.learn([5], np.zeros(100_000, np.float32))
    assert (40_000 in listed, listed.miss_rate) == (False, 0)


def test_a_shared_pass_scores_what_any_of_its_requests_needs():
    first = Shortlist(100_000, [80_000])
    second = Shortlist(100_000, [48_000])
    assert union([first, second])[-3:].tolist() == [2047, 3000, 5000]
    assert union([first, None]) is None


def test_misses_are_learnt_for_each_level_of_confidence():
    rates = MissRates()
    for _ in range(30):
        rates.note(0.9, True)
        rates.note(0.01, False)
    assert rates.at(0.95) > 0.8
    assert rates.at(0.015) < 0.1
    assert rates.at(0.15) == MissRates().at(0.15)


@pytest.fixture(scope="module", params=["MTP", "DFlash"])
def large(request, tmp_path_factory):
    return Pair(request.param, tmp_path_factory.mktemp("large"), vocabulary=MIN_VOCABULARY, rare=RARE)


def circle(first, count):
    return tuple(RARE.get(place % PLACES, token_at(place)) for place in range(first, first + count))


def record_shortlists(head, monkeypatch):
    """Returns a list to which each pass adds whether it had one."""
    passes = []
    name = "forward" if hasattr(head, "forward") else "draft"
    method = getattr(head, name)
    monkeypatch.setattr(head, name, lambda *arguments: passes.append(arguments[2] is not None) or method(*arguments))
    return passes


@needs_kernels
def test_rare_tokens_are_drafted_once_the_text_has_them_and_the_target_scores_all(large, load_pair, monkeypatch):
    engine = load_pair(large).engine
    passes = record_shortlists(draft_model_of(engine).head, monkeypatch)
    settings = {"temperature": 0, "draft_tokens": 3, "max_tokens": 30}
    assert tuple(run(engine, circle(0, 3), **settings).tokens) == circle(3, 30)
    assert any(passes)
    passes.clear()
    reply = run(engine, circle(4, PLACES), **settings)
    assert tuple(reply.tokens) == circle(4, 30)
    assert (reply.timings.drafted, reply.timings.accepted) == planted_counts(4, 30, 3)
    assert all(passes)
    # A grammar could allow only tokens that the shortlist lacks.
    passes.clear()
    run(engine, recited(30, 5), grammar="root ::= [!-~]{20}", **settings)
    assert passes
    assert not any(passes)


@needs_kernels
@pytest.mark.parametrize("large", ["MTP"], indirect=True)
def test_listed_tokens_keep_their_logits_and_the_rest_have_none(large, load_pair):
    engine = load_pair(large).engine
    head = draft_model_of(engine).head
    ((_, hidden),) = engine.target.forward([Chunk(0, [token_at(0)], 1)])
    rows = []
    for groups in None, Shortlist(MIN_VOCABULARY, [44_001]).groups:
        head.truncate(0, 0)
        rows.append(head.forward([HeadChunk(0, 1, [token_at(1)], hidden, True)], 0, groups)[0].logits[0].copy())
    whole, listed = rows
    is_scored = np.isfinite(listed)
    assert np.isfinite(whole).all()
    assert np.array_equal(listed[is_scored], whole[is_scored])
    assert is_scored[[*range(32_768), 44_001]].all()
    assert is_scored.sum() < 33_000


@needs_kernels
@pytest.mark.parametrize("large", ["MTP"], indirect=True)
def test_an_unsure_head_scores_every_token_if_the_draft_would_repay_it(large, load_pair, monkeypatch):
    engine = load_pair(large).engine
    engine.planner = steady_planner()
    passes = record_shortlists(draft_model_of(engine).head, monkeypatch)
    # For place 20, none of the head's three choices is on the shortlist.
    reply = run(engine, circle(17, 1), temperature=0, draft_tokens=2, max_tokens=4)
    assert tuple(reply.tokens) == circle(18, 4)
    assert (passes, reply.timings.accepted) == ([True, True, False], 2)
