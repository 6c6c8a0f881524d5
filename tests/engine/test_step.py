"""The step, on a backend whose logits hash its whole cache."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.data.request import Settings
from localspec.speculation.costs import OUR_KERNELS as CPU
from localspec.speculation.sampling import Sampler
from tests.support.fakes import (
    END,
    FLAT,
    LETTERS,
    Client,
    FakeBackend,
    LetterTokenizer,
    fake_engine,
    hashed_logits,
    run,
    similar_logits,
    steady_planner,
)

prompts = st.text(LETTERS, min_size=1, max_size=40)
draft_lengths = st.one_of(st.just("auto"), st.integers(1, 20))
sampling = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "temperature": st.sampled_from([0, 0.7, 2]), "max_tokens": st.integers(1, 40)},
    optional={
        "top_k": st.integers(0, 4),
        "repeat_penalty": st.floats(0.5, 2),
        "presence_penalty": st.floats(-1, 2),
        "frequency_penalty": st.floats(-1, 2),
        "logit_bias": st.dictionaries(st.integers(0, 7), st.floats(-5, 5), max_size=2),
        "stop": st.lists(st.text("abc", min_size=2, max_size=3), max_size=2),
    },
)


def outcome(reply):
    return reply.text, reply.finish_reason, reply.usage.completion_tokens


def decode_without_an_engine(prompt, count, **settings):
    tokens = LetterTokenizer().tokenize(prompt)
    sampler = Sampler(Settings(**settings), tokens)
    for _ in range(count):
        tokens.append(sampler.sample(sampler.distribution(sampler.adjusted(hashed_logits(tokens)))))
        sampler.commit(tokens[-1])
    return "".join(LETTERS[token] for token in tokens[len(prompt) :])


@given(
    requests=st.lists(st.tuples(prompts, sampling, draft_lengths), min_size=1, max_size=3),
    draft_logits=st.sampled_from([hashed_logits, similar_logits, None]),
    draft_context=st.sampled_from([20, 200]),
    context=st.sampled_from([48, 200]),
    ends=st.booleans(),
    lookup=st.booleans(),
    branches=st.sampled_from([0, 2, 8]),
)
def test_drafting_never_changes_a_reply(requests, draft_logits, draft_context, context, ends, lookup, branches):
    draft = draft_logits and FakeBackend(draft_logits, draft_context, batch_size=5)
    target = FakeBackend(context_size=context, branches=branches)
    engine = fake_engine(target, draft, ends, lookup=lookup, planner=steady_planner(FLAT if branches else CPU))
    for prompt, settings, length in requests:
        plain = run(fake_engine(FakeBackend(context_size=context), ends=ends), prompt, draft_tokens=0, **settings)
        assert outcome(run(engine, prompt, draft_tokens=length, **settings)) == outcome(plain)


@pytest.mark.parametrize("temperature", [0, 1])
def test_text_equals_a_plain_loop_with_drafts_both_accepted_and_rejected(temperature):
    settings = {"temperature": temperature, "seed": 3, "repeat_penalty": 1.3}
    reply = run(fake_engine(draft=FakeBackend(similar_logits)), "abc", draft_tokens=4, max_tokens=80, **settings)
    assert reply.text == decode_without_an_engine("abc", 80, **settings)
    assert 0 < reply.timings.accepted < reply.timings.drafted


@pytest.mark.parametrize("temperature", [0, 1])
def test_siblings_save_steps_and_change_nothing(temperature):
    settings = {"temperature": temperature, "seed": 3, "repeat_penalty": 1.3}
    steps = []
    for branches in 0, 8:
        target = FakeBackend(branches=branches)
        draft = FakeBackend(similar_logits)
        reply = run(fake_engine(target, draft, planner=steady_planner(FLAT)), "abc", max_tokens=180, **settings)
        assert reply.text == decode_without_an_engine("abc", 180, **settings)
        assert len(target.widths) == 180 - reply.timings.accepted
        steps.append(len(target.widths))
    assert steps[1] < steps[0]


@pytest.mark.parametrize(
    ("settings", "has_siblings"), [({}, True), ({"draft_tokens": 2}, False), ({"accept": "rejection"}, False)]
)
def test_a_forced_length_and_rejection_sampling_have_no_siblings(settings, has_siblings):
    target = FakeBackend(branches=8)
    engine = fake_engine(target, FakeBackend(similar_logits), planner=steady_planner(FLAT))
    run(engine, "abc", max_tokens=60, temperature=1, seed=1, **settings)
    assert any(len(set(chunk.parents)) < len(chunk.parents) for (chunk,) in target.batches) == has_siblings


def test_a_wrong_commit_is_noticed():
    class KeepsARejectedToken(FakeBackend):
        def commit(self, sequence, path):
            super().commit(sequence, path)
            if len(path) == 1:
                self.cached(sequence)[-1] ^= 1

    engine = fake_engine(KeepsARejectedToken(), FakeBackend(similar_logits))
    reply = run(engine, "abc", draft_tokens=4, max_tokens=40, temperature=0)
    assert reply.text != decode_without_an_engine("abc", 40, temperature=0)


def test_a_draft_with_the_same_noise_as_the_target_is_always_accepted():
    engine = fake_engine(draft=FakeBackend(), lookup=False)
    reply = run(engine, "abc", draft_tokens=7, max_tokens=60, temperature=1.5, frequency_penalty=0.3)
    assert reply.timings.accepted == reply.timings.drafted > 40


def test_text_ends_at_an_end_token_anywhere_in_a_run():
    def ends_after(length):
        return lambda cache: np.eye(8, dtype=np.float32)[END if len(cache) == length + 1 else 0] * 50

    for length in range(20):
        engine = fake_engine(FakeBackend(ends_after(length)), FakeBackend(ends_after(length)), ends=True, lookup=False)
        assert outcome(run(engine, "b", draft_tokens=8)) == ("a" * length, "stop", length + 1)


def test_several_requests_share_each_pass_of_both_models_and_get_their_solo_texts():
    target = FakeBackend(batch_size=32)
    draft = FakeBackend(similar_logits, batch_size=32)
    client = Client(fake_engine(target, draft, lookup=False, parallel=3, sequences=3))
    prompts = ["abc", "gfedcba", "da"]
    requests = [client.submit(text, seed=at, max_tokens=30, draft_tokens=1 + 2 * at) for at, text in enumerate(prompts)]
    client.step()
    client.step()
    assert [len(chunks) for chunks in target.batches] == [3, 3]
    assert [len(chunks) for chunks in draft.batches[-5:]] == [3, 2, 2, 1, 1]
    for seed, (request, prompt) in enumerate(zip(requests, prompts, strict=True)):
        assert client.reply(request).text == decode_without_an_engine(prompt, 30, seed=seed)


@pytest.mark.parametrize("length", ["auto", 2])
def test_rejection_keeps_the_distribution_through_the_whole_engine(length):
    def constant(probabilities):
        logits = np.log(np.array([*probabilities, *[1e-30] * 6], np.float32))
        return FakeBackend(lambda _: logits)

    engine = fake_engine(constant([0.5, 0.5]), constant([0.8, 0.2]))
    draws = 1500
    replies = [
        run(engine, "ab", accept="rejection", draft_tokens=length, temperature=1, max_tokens=4, seed=seed)
        for seed in range(draws)
    ]
    assert 0 < sum(reply.timings.accepted for reply in replies) < sum(reply.timings.drafted for reply in replies)
    counts = Counter(reply.text[1:] for reply in replies)
    chi_squared = sum((counts[text] - draws / 8) ** 2 / (draws / 8) for text in counts)
    assert len(counts) == 8
    assert chi_squared < 24.3  # 7 degrees of freedom, one false alarm in 1,000
