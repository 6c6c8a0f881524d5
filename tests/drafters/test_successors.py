import numpy as np
import pytest

from localspec.drafters import successor_table
from localspec.drafters.prior import Prior
from localspec.drafters.successor_table import SuccessorTable
from localspec.drafters.successors import SuccessorDrafter
from tests.support.fakes import FLAT, Client, FakeBackend, fake_engine, hashed_logits, run, steady_planner

BY_LAST_TOKEN = np.random.default_rng(0).standard_normal((8, 8)).astype(np.float32) * 3


def mostly_by_the_last_token(cache):
    return BY_LAST_TOKEN[cache[-1]] + hashed_logits(cache) / 2


def alphabet(cache):
    return np.eye(8, dtype=np.float32)[(cache[-1] + 1) % 8] * 9


def prior_of(logits_of, filled=8):
    prior = Prior(8)
    for token in range(filled):
        prior.add(logits_of([token]))
    return prior


def engine_with(prior, logits_of=alphabet, lookup=False, **fields):
    target = FakeBackend(logits_of, context_size=400, branches=4)
    drafters = [SuccessorDrafter(prior)]
    return fake_engine(target, lookup=lookup, more_drafters=drafters, planner=steady_planner(FLAT), **fields)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"seed": 1}, {"seed": 2, "repeat_penalty": 1.5, "logit_bias": {3: -100}}]
)
def test_the_text_is_plain_decodings_alone_and_in_a_batch(settings):
    logits_of = mostly_by_the_last_token
    engine = engine_with(prior_of(logits_of), logits_of, lookup=True, parallel=2, sequences=2)
    plain = [run(engine, prompt, max_tokens=100, draft_tokens=0, **settings).text for prompt in ("a", "gfe")]
    alone = run(engine, "a", max_tokens=100, **settings)
    assert alone.text == plain[0]
    assert 30 < alone.timings.accepted < alone.timings.drafted
    assert any(len(set(chunk.parents)) < len(chunk.parents) for (chunk,) in engine.target.batches)
    client = Client(engine)
    requests = [client.submit(prompt, max_tokens=100, **settings) for prompt in ("a", "gfe")]
    assert [client.reply(request).text for request in requests] == plain


@pytest.mark.parametrize(("filled", "accepted"), [(0, 0), (3, 3), (8, 6)])
def test_the_prior_drafts_text_that_has_not_been_seen(filled, accepted):
    reply = run(engine_with(prior_of(alphabet, filled)), "a", temperature=0, max_tokens=7)
    assert reply.text == "bcdefg."
    assert reply.timings.accepted == accepted


@pytest.mark.parametrize(
    ("first_shares", "second_shares", "is_learnt"), [(True, True, True), (False, True, False), (True, False, False)]
)
def test_the_table_reaches_another_request_only_through_lookup_history(first_shares, second_shares, is_learnt):
    engine = engine_with(Prior(8))
    run(engine, "a", temperature=0, max_tokens=7, lookup_history=first_shares)
    reply = run(engine, "a", temperature=0, max_tokens=7, lookup_history=second_shares)
    assert bool(reply.timings.drafted) == is_learnt


def test_the_table_learns_from_a_rejected_token():
    prior = prior_of(lambda _: alphabet([4]), 2)  # it expects f after b, and knows nothing of f
    engine = engine_with(prior)
    assert run(engine, "a", temperature=0, max_tokens=3).timings.accepted == 0
    assert run(engine, "e", temperature=0, max_tokens=3).timings.accepted == 1


@pytest.mark.parametrize("settings", [{"accept": "top-k:3"}, {"draft_tokens": 4}])
def test_long_shots_are_neither_forced_nor_admitted(settings):
    assert run(engine_with(prior_of(alphabet)), "a", temperature=0, max_tokens=7, **settings).timings.drafted == 0


def test_the_table_forgets_its_oldest_contexts(monkeypatch):
    monkeypatch.setattr(successor_table, "_MAX_CONTEXTS", 4)
    table = SuccessorTable()
    for token in 1, 2, 1, 3:
        table.learn(0, token, alphabet([token]))
    assert [table.get((token,)) for token in (1, 2, 3)] == [(2, {2: 1}), None, (1, {4: 1})]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_damaged_logits_teach_nothing(value):
    logits = np.full(8, value, np.float32)
    table = SuccessorTable()
    table.learn(0, 0, logits)
    prior = prior_of(lambda _: logits, 1)
    assert table.get((0,)) is None
    assert not any(prior.successors(0).values())
    assert Prior(8).adopt(prior.to_bytes())
