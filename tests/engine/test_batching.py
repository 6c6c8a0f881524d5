"""Several requests at once, on a backend that checks its own capacity."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.fakes import Client, FakeBackend, fake_engine, run, similar_logits

requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(str.__add__, st.sampled_from(["", "abc" * 8]), st.text("abc", min_size=1, max_size=30)),
        "wait": st.integers(0, 6),
        "cancel_after": st.none() | st.integers(0, 9),
        "settings": st.fixed_dictionaries(
            {
                "seed": st.integers(0, 9),
                "max_tokens": st.integers(1, 70),
                "draft_tokens": st.sampled_from(["auto", 0, 3, 20]),
            }
        ),
    }
)


@given(
    st.lists(requests, min_size=2, max_size=8),
    st.sampled_from([64, 400]),
    st.sampled_from([30, 400]),
    st.integers(1, 5),
)
def test_any_mix_equals_its_solo_runs(mix, context, draft_context, parallel):
    target = FakeBackend(context_size=context)
    draft = FakeBackend(similar_logits, draft_context)
    client = Client(fake_engine(target, draft, parallel=parallel, sequences=parallel + 1))
    states = []
    steps = 0
    for request in mix:
        states.append(client.submit(request["prompt"], **request["settings"]))
        for _ in range(request["wait"]):
            client.step()
            steps += 1
            for state, its in zip(states, mix, strict=False):
                if its["cancel_after"] is not None and steps > its["cancel_after"]:
                    client.engine.cancel(state)
    for state, request in zip(states, mix, strict=True):
        solo = run(fake_engine(FakeBackend(context_size=context)), request["prompt"], **request["settings"])
        assert state.is_cancelled or client.reply(state).tokens == solo.tokens


def test_a_long_prompt_does_not_stall_a_stream():
    target = FakeBackend(context_size=1000, batch_size=64)
    client = Client(fake_engine(target, parallel=2, sequences=2))
    stream = client.submit("a", draft_tokens=0)
    client.step()
    client.submit("b" * 600)
    for _ in range(20):
        client.step()
    assert (len(client.events[stream]), max(target.widths)) == (21, 17)


def test_drafts_get_shorter_as_the_batch_fills():
    def drafted(count):
        target = FakeBackend(context_size=4000, batch_size=128)
        client = Client(fake_engine(target, FakeBackend(similar_logits, 4000), parallel=8, sequences=8))
        requests = [client.submit("abc", seed=seed, max_tokens=300) for seed in range(count)]
        return sum(client.reply(request).timings.drafted for request in requests) / count

    assert drafted(8) < drafted(1) / 2


def test_a_shared_start_is_prefilled_once():
    client = Client(fake_engine(FakeBackend(context_size=1000), parallel=4, sequences=4))
    requests = [client.submit("ab" * 50 + ending, max_tokens=30, draft_tokens=0) for ending in "cdef"]
    assert [client.reply(request).usage.cached_tokens >= 96 for request in requests] == [False, True, True, True]


def test_one_requests_fault_leaves_the_others_running():
    client = Client(fake_engine(parallel=2, sequences=2))
    good = client.submit("abc", max_tokens=9)
    bad = client.submit("d", logit_bias=dict.fromkeys(range(8), -float("inf")))
    assert client.reply(good).usage.completion_tokens == 9
    assert "bans all" in str(client.errors[bad])
