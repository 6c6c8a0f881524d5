"""Several requests at once, on a backend that checks its own capacity."""

from hypothesis import given
from hypothesis import strategies as st

from localspec.data.request import Request, Settings
from tests.support.fakes import FakeBackend, fake_engine, run, similar_logits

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


def submit(engine, prompt, **settings):
    return engine.submit(Request(prompt, Settings(**settings)))


@given(
    st.lists(requests, min_size=2, max_size=8),
    st.sampled_from([64, 400]),
    st.sampled_from([30, 400]),
    st.integers(1, 5),
)
def test_any_mix_equals_its_solo_runs(mix, context, draft_context, parallel):
    target = FakeBackend(context_size=context)
    draft = FakeBackend(similar_logits, draft_context)
    engine = fake_engine(target, draft, parallel=parallel, sequences=parallel + 1)
    tickets = []
    steps = 0
    for request in mix:
        tickets.append(submit(engine, request["prompt"], **request["settings"]))
        for _ in range(request["wait"]):
            engine.step()
            steps += 1
            for ticket, its in zip(tickets, mix, strict=False):
                ticket.cancelled = its["cancel_after"] is not None and steps > its["cancel_after"]
    while engine.busy:
        engine.step()
    for ticket, request in zip(tickets, mix, strict=True):
        solo = run(fake_engine(FakeBackend(context_size=context)), request["prompt"], **request["settings"])
        assert ticket.cancelled or ticket.events[-1].reply.tokens == solo.tokens


def test_a_long_prompt_does_not_stall_a_stream():
    engine = fake_engine(FakeBackend(context_size=1000, batch_size=64), parallel=2, sequences=2)
    stream = submit(engine, "a", draft_tokens=0)
    engine.step()
    submit(engine, "b" * 600)
    for _ in range(20):
        engine.step()
    assert (len(stream.events), max(engine.target.widths)) == (21, 17)


def test_drafts_get_shorter_as_the_batch_fills():
    def drafted(count):
        engine = fake_engine(
            FakeBackend(context_size=4000, batch_size=128), FakeBackend(similar_logits, 4000), parallel=8, sequences=8
        )
        tickets = [submit(engine, "abc", seed=seed, max_tokens=300) for seed in range(count)]
        while engine.busy:
            engine.step()
        return sum(ticket.events[-1].reply.timings.drafted for ticket in tickets) / count

    assert drafted(8) < drafted(1) / 2


def test_a_shared_start_is_read_once():
    engine = fake_engine(FakeBackend(context_size=1000), parallel=4, sequences=4)
    tickets = [submit(engine, "ab" * 50 + ending, max_tokens=30, draft_tokens=0) for ending in "cdef"]
    while engine.busy:
        engine.step()
    assert sorted(ticket.events[-1].reply.usage.cached_tokens >= 96 for ticket in tickets) == [False, True, True, True]


def test_one_requests_fault_leaves_the_others_running():
    engine = fake_engine(parallel=2, sequences=2)
    good = submit(engine, "abc", max_tokens=9)
    bad = submit(engine, "d", logit_bias=dict.fromkeys(range(8), -float("inf")))
    while engine.busy:
        engine.step()
    assert ("bans all" in str(bad.error), good.events[-1].reply.usage.completion_tokens) == (True, 9)
