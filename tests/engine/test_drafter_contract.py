"""Drafters written against the contract alone: a toy, one that reads hidden states, and one that remembers noise."""

import numpy as np
import pytest

from localspec.drafters.candidates import candidates_from
from localspec.speculation.accept import Exact, Rejection
from localspec.speculation.drafter import Drafter
from localspec.speculation.tree import Candidate
from tests.support.fakes import FLAT, Client, FakeBackend, fake_engine, run, similar_logits, steady_planner


class Alphabet(Drafter):
    """A whole drafter: after each letter it expects the next."""

    name = "the alphabet"

    def prepare(self, request):
        return True

    def propose(self, tips):
        last_tokens = [(tip.path or tip.request.tokens)[-1] for tip in tips]
        return [[Candidate((token + 1) % 7, "draft", "alphabet", 0.8)] for token in last_tokens]


def nearly_the_alphabet(cache):
    return np.eye(8, dtype=np.float32)[(cache[-1] + 1 + (len(cache) % 10 == 0)) % 7] * 9


def test_a_new_drafter_is_one_class_and_one_line_of_wiring():
    engine = fake_engine(FakeBackend(nearly_the_alphabet), lookup=False, more_drafters=[Alphabet()])
    plain = run(engine, "a", temperature=0, max_tokens=100, draft_tokens=0)
    reply = run(engine, "a", temperature=0, max_tokens=100)
    assert reply.text == plain.text
    assert 60 < reply.timings.accepted < reply.timings.drafted


class Listener(Drafter):
    name = "a listener"
    taps = (1,)

    def prepare(self, request):
        return []

    def propose(self, tips):
        return [[] for _ in tips]

    def observe(self, paths):
        for path in paths:
            assert path.start == len(self.state_of(path.request))
            self.state_of(path.request).extend(path.hidden.tolist())


@pytest.mark.parametrize("prompts", [["abc" * 12], ["abc" * 12, "g", "fed"]])
def test_a_drafter_gets_the_hidden_state_of_each_cached_token_and_of_no_rejected_one(prompts):
    listener = Listener()
    target = FakeBackend(context_size=400, branches=4)
    options = {"more_drafters": [listener], "planner": steady_planner(FLAT), "parallel": 3, "sequences": 3}
    client = Client(fake_engine(target, FakeBackend(similar_logits, 400), **options))
    for request in [client.submit(prompt, seed=1, max_tokens=80) for prompt in prompts]:
        timings = client.reply(request).timings
        assert 0 < timings.accepted < timings.drafted
        assert listener.state_of(request) == [[at, token] for at, token in enumerate(request.tokens[:-1])]


TRANSITIONS = np.array([[0.6, 0.3, 0.1], [0.5, 0.35, 0.15], [0.35, 0.25, 0.4]])
DRAFT = np.array([0.1, 0.3, 0.6])


def padded_logits(probabilities):
    return np.log(np.array([*probabilities, *[1e-30] * 5], np.float32))


class Grudge(Drafter):
    """Does not draft again for a position at which it once sampled token 1. A planner that learns does the like."""

    name = "a grudge"

    def prepare(self, request):
        return set()

    def propose(self, tips):
        (tip,) = tips
        position = len(tip.request.tokens) + len(tip.path)
        if position in self.state_of(tip.request):
            return [[]]
        candidates = candidates_from(tip, padded_logits(DRAFT))
        if candidates[0].token == 1:
            self.state_of(tip.request).add(position)
        return [candidates]


def has_the_exact_frequencies(drafter, length):
    rows = [padded_logits(row) for row in TRANSITIONS]
    target = FakeBackend(lambda cache: rows[cache[-1]])
    if drafter == "model":
        engine = fake_engine(target, FakeBackend(lambda _: padded_logits(DRAFT)), planner=steady_planner(FLAT))
    else:
        engine = fake_engine(target, lookup=False, more_drafters=[Grudge()])
    settings = {"accept": "rejection", "temperature": 1, "top_p": 1, "min_p": 0, "draft_tokens": length}
    counts = np.zeros((3, 3))
    accepted = 0
    for seed in range(210):
        reply = run(engine, "a", seed=seed, max_tokens=190, **settings)
        np.add.at(counts, ([0, *reply.tokens[:-1]], reply.tokens), 1)
        accepted += reply.timings.accepted
    expected = counts.sum(1, keepdims=True) * TRANSITIONS
    assert accepted > counts.sum() / 5
    # In 40,000 tokens, a hundredth is four standard deviations of a token's share.
    is_close = np.abs(counts.sum(0) - expected.sum(0)).max() < 0.0075 * counts.sum()
    return is_close and ((counts - expected) ** 2 / expected).sum() < 22.5  # one false alarm in 1,000


@pytest.mark.parametrize(("drafter", "length"), [("model", "auto"), ("grudge", 4)])
def test_rejection_sampling_gives_the_exact_frequencies_to_within_a_hundredth(drafter, length):
    assert has_the_exact_frequencies(drafter, length)


def test_noise_that_serves_both_the_draft_and_the_target_would_be_caught(monkeypatch):
    monkeypatch.setattr(Rejection, "draft_stream", Exact.draft_stream)
    assert not has_the_exact_frequencies("grudge", 4)
