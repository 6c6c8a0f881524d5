"""Each kind of head through the whole engine. Its acceptance is planted, so the counts of tokens are known."""

from random import Random

import numpy as np
import pytest

from localspec.backend.head_chains import ChainContext
from localspec.drafters.head_cache import HeadCache
from tests.support.contexts import all_logits, needs_kernels
from tests.support.engines import draft_model_of
from tests.support.fakes import FLAT, Client, run, steady_planner
from tests.support.tiny_heads import KINDS, Pair, add_layer_embeddings, planted_counts, recited, token_at

GREEDY = {"temperature": 0}
# Hot enough to leave the circle often.
SEEDED = {"temperature": 2.5, "seed": 7, "min_p": 0}
PROMPT = recited(0, 12)

each_kind = pytest.mark.parametrize("kind", KINDS)


def counts(reply):
    return reply.timings.drafted, reply.timings.accepted


@pytest.mark.parametrize("kernel", ["auto", "off"])
@each_kind
def test_exactly_the_planted_tokens_are_accepted(pair_of, load_pair, kind, kernel):
    pair = pair_of(kind)
    engine = load_pair(pair, kernel=kernel).engine
    head = draft_model_of(engine).head
    # Each prompt starts at another place, so none of it is cached. The last takes our kernels two passes.
    for depth, first, length in (1, 0, 12), (3, 1, 12), (7, 2, 200):
        reply = run(engine, recited(first, length), draft_tokens=depth, max_tokens=70, **GREEDY)
        assert reply.text == recited(first + length, 70)
        # A head that drafts a token in each pass takes in one batch of the prompt in a step, and drafts after the last.
        late = isinstance(head, ChainContext) and head.has_a_cache and length > head.batch_size
        assert counts(reply) == planted_counts(first + length + late, 70 - late, min(depth, pair.max_tokens or depth))


@each_kind
def test_with_the_states_of_the_position_before_the_drafts_are_wrong(pair_of, load_pair, monkeypatch, kind):
    """This is what makes the planted counts a test of the alignment."""
    engine = load_pair(pair_of(kind)).engine
    head = draft_model_of(engine).head
    states_from = head.states_from
    seen = []

    def delayed(hidden):
        seen.extend([*([] if seen else [0 * hidden[0]]), *hidden])
        return states_from(np.array(seen[-len(hidden) - 1 : -1]))

    monkeypatch.setattr(head, "states_from", delayed)
    reply = run(engine, PROMPT, draft_tokens=1, max_tokens=20, **GREEDY)
    assert reply.text == recited(12, 20)
    assert reply.timings.accepted < reply.timings.drafted / 10


@each_kind
def test_a_cached_prompt_drafts_as_well_as_a_fresh_one(pair_of, load_pair, kind):
    engine = load_pair(pair_of(kind), ctx_size=1024).engine
    settings = {"draft_tokens": 3, "max_tokens": 30, **GREEDY}
    run(engine, recited(0, 170), **settings)
    # A next turn, a conversation that goes back, and one that goes back so far that it is copied.
    for length in 210, 190, 135:
        reply = run(engine, recited(0, length), **settings)
        assert reply.usage.cached_tokens >= 128
        assert reply.text == recited(length, 30)
        drafted, accepted = planted_counts(length, 30, 3)
        assert counts(reply) == (drafted, accepted)


@each_kind
def test_four_at_once_share_the_heads_passes_and_keep_their_own_states(pair_of, load_pair, kind):
    client = Client(load_pair(pair_of(kind), parallel=4).engine)
    firsts = 0, 20, 45, 60
    requests = [client.submit(recited(first, 10), draft_tokens=3, max_tokens=40, **GREEDY) for first in firsts]
    for first, request in zip(firsts, requests, strict=True):
        assert client.reply(request).text == recited(first + 10, 40)
        assert counts(client.reply(request)) == planted_counts(first + 10, 40, 3)


@needs_kernels
@each_kind
def test_the_text_is_plain_decodings_whatever_is_asked(pair_of, load_pair, kind):
    engine, info, *_ = load_pair(pair_of(kind), parallel=4, lookup=True)
    assert info.identical_to_plain
    engine.planner = steady_planner(FLAT)  # so that `auto` drafts, and with siblings
    asked = [
        (PROMPT, SEEDED),
        (recited(0, 100), {"repeat_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 2, **SEEDED}),
        (recited(30, 5), {"grammar": 'root ::= ([!-Z] [!-~]{4} "no")+', **GREEDY}),
        (recited(50, 20), {"grammar": "root ::= [!-m]{99}", **SEEDED, "temperature": 1.5}),
    ]
    asked = [(prompt, settings | {"lookup_history": False}) for prompt, settings in asked]
    plain = [run(engine, prompt, draft_tokens=0, max_tokens=40, **settings) for prompt, settings in asked]
    assert plain[0].text != recited(12, 40)
    for depth in 2, 5, "auto":
        alone = [run(engine, prompt, draft_tokens=depth, max_tokens=40, **settings) for prompt, settings in asked]
        client = Client(engine)
        together = [client.submit(prompt, draft_tokens=depth, max_tokens=40, **settings) for prompt, settings in asked]
        assert [reply.tokens for reply in alone] == [reply.tokens for reply in plain]
        assert [client.reply(request).tokens for request in together] == [reply.tokens for reply in plain]
        assert sum(request.accepted["draft"] for request in together) > 5


@each_kind
def test_a_full_context_and_preempted_requests(pair_of, load_pair, kind):
    client = Client(load_pair(pair_of(kind), parallel=3, ctx_size=128).engine)
    requests = {first: client.submit(recited(first, 20), draft_tokens=4, **GREEDY) for first in (0, 30, 60)}
    for first, request in requests.items():
        reply = client.reply(request)
        assert reply.text == recited(first + 20, 128 - 21)
        assert reply.timings.accepted > 50


@pytest.mark.parametrize("kind", ["MTP", "assistant", "EAGLE-3 narrow", "DFlash2"])
def test_a_seed_repeats_on_stock_kernels_and_with_rejection_sampling(pair_of, load_pair, kind):
    engine = load_pair(pair_of(kind), kernel="off").engine
    for accept in "exact", "rejection":
        first, second = (run(engine, PROMPT, draft_tokens=3, max_tokens=40, accept=accept, **SEEDED) for _ in range(2))
        assert first.tokens == second.tokens
        assert 0 < first.timings.accepted < first.timings.drafted


@pytest.mark.parametrize("kind", ["MTP", "assistant", "EAGLE-3", "DFlash"])
def test_a_quantized_cache_and_several_threads(pair_of, load_pair, kind):
    engine = load_pair(pair_of(kind), cache_type="q8_0", threads=2).engine
    reply = run(engine, PROMPT, draft_tokens=3, max_tokens=24, **GREEDY)
    assert (reply.text, counts(reply)) == (recited(12, 24), planted_counts(12, 24, 3))


@needs_kernels
def test_a_gemma_with_embeddings_for_each_layer(load_pair, tmp_path):
    pair = Pair("assistant", tmp_path)
    add_layer_embeddings(pair.model)
    pair.model.write(pair.target_path)
    engine, info, *_ = load_pair(pair)
    assert info.identical_to_plain
    assert counts(run(engine, PROMPT, draft_tokens=3, max_tokens=24, **GREEDY)) == planted_counts(12, 24, 3)
    text = [token_at(place) for place in range(30)]
    assert np.array_equal(all_logits(engine.target, text, 7), all_logits(engine.target, text, 1))


@needs_kernels
@pytest.mark.parametrize("kind", ["MTP", "MTP blocks", "assistant", "EAGLE-3", "LiliCorr"])
def test_a_head_that_falls_behind_among_requests_that_come_and_go(pair_of, load_pair, kind):
    """Prompts share their starts, some requests do without the head or are cancelled, and the cache overflows."""
    engine = load_pair(pair_of(kind), parallel=3, ctx_size=256, lookup=True).engine
    engine.planner = steady_planner(FLAT)
    drafter = draft_model_of(engine)
    drafter._cache = HeadCache(drafter.head, max_waiting=40)
    random = Random(0)
    client = Client(engine)
    expected = {}
    for _ in range(100):
        first = random.choice([0, 0, 30])
        length = random.randint(1, 180)
        count = random.randint(1, 30)
        depth = random.choice([0, 1, 4, 12, "auto", "auto"])
        request = client.submit(recited(first, length), draft_tokens=depth, max_tokens=count, **GREEDY)
        expected[request] = recited(first + length, count)
        for _ in range(random.randint(0, 12)):
            client.step()
        if random.random() < 0.2:
            engine.cancel(request)
            del expected[request]
    assert [client.reply(request).text for request in expected] == list(expected.values())
    drafted = sum(request.drafted["draft"] for request in expected)
    assert sum(request.accepted["draft"] for request in expected) > drafted / 4 > 0
