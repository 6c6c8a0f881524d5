import numpy as np
import pytest

from localspec.data.request import Settings
from localspec.speculation.relaxed import Relaxation
from localspec.speculation.tree import Candidate
from tests.support.fakes import END, FakeBackend, fake_engine, run, similar_logits

P = np.array([0.5, 0.25, 0.125, 0.0625, 0.0625], np.float32)


def admitted(rule, logits=None, draft=None, exact_token=0, **settings):
    relaxation = Relaxation(Settings(accept=rule, **settings), lambda token: token == END)
    logits = np.log(P) if logits is None else logits
    draft = draft and np.log(np.array(draft, np.float32))
    candidates = [Candidate(token, "draft", "any", 0.5, logits=draft) for token in range(1, len(P))]
    return [candidate.token for candidate in candidates if relaxation.admits(logits, candidate, exact_token)]


@pytest.mark.parametrize(
    ("rule", "tokens"),
    [("top-k:1", []), ("top-k:3", [1, 2]), ("top-k:4", [1, 2, 3]), ("threshold:0.2", [1]), ("lenience:0.2", [1, 2])],
)
def test_what_each_rule_admits_at_any_temperature(rule, tokens):
    assert admitted(rule, temperature=0) == admitted(rule, temperature=2) == tokens


def test_divergence_compares_the_two_models_and_never_admits_lookup():
    draft = [0.25, 0.5, 0.125, 0.0625, 0.0625]  # 0.25 of its weight lies elsewhere
    assert (admitted("divergence:0.26", draft=draft), admitted("divergence:0.24", draft=draft)) == ([1, 2, 3, 4], [])
    assert admitted("divergence:1") == []


@pytest.mark.parametrize("rule", ["top-k:99", "threshold:0", "lenience:0", "divergence:1"])
def test_no_rule_admits_a_forbidden_token_or_skips_the_end(rule):
    logits = np.log(P) + np.array([0, -np.inf, -100, 0, 0], np.float32)
    assert admitted(rule, logits, list(P), logit_bias={2: -100}) == [3, 4]
    assert admitted(rule, draft=list(P), exact_token=END) == []


def test_top_1_at_temperature_0_is_exact_and_a_wider_rule_counts_what_it_let_in():
    def reply(rule):
        engine = fake_engine(draft=FakeBackend(similar_logits))
        return run(engine, "abc", accept=rule, temperature=0, draft_tokens=4, max_tokens=100)

    exact, top_1, top_3 = map(reply, ["exact", "top-k:1", "top-k:3"])
    assert (top_1.text, top_1.usage.relaxed_tokens, exact.lossy_rule, top_1.lossy_rule) == (
        exact.text,
        0,
        None,
        "top-k:1",
    )
    logits_of = FakeBackend().logits_of
    tokens = [0, 1, 2, *top_3.tokens]
    refused = sum(logits_of(tokens[:at]).argmax() != tokens[at] for at in range(3, len(tokens)))
    assert top_3.usage.relaxed_tokens == refused > 0


def test_another_requests_text_is_never_admitted():
    def second_reply(has_a_past):
        engine = fake_engine()
        for seed in range(20 * has_a_past):
            run(engine, "ab", seed=seed, max_tokens=150)
        return run(engine, "gf", accept="top-k:8", temperature=0, draft_tokens=4, max_tokens=40).text

    assert second_reply(True) == second_reply(False)


def test_lookup_cannot_trap_a_reply_in_a_loop():
    reply = run(fake_engine(), "abcabcabc", accept="top-k:8", temperature=0, draft_tokens=8, max_tokens=150)
    assert reply.text[1:].count("abcabc") <= 1
    assert len({reply.text[at : at + 6] for at in range(140)}) > 120
