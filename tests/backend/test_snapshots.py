"""Hybrid models, which drop a rejected draft by going back to a snapshot of their recurrent state."""

from contextlib import ExitStack

import numpy as np
import pytest

from localspec.api.loading import load_model
from localspec.contracts.backend import Chunk
from localspec.data.options import LoadOptions
from tests.support import tiny_heads
from tests.support.contexts import all_logits, needs_kernels, open_context
from tests.support.engines import record_batches
from tests.support.fakes import run
from tests.support.tiny_heads import recited
from tests.support.tiny_models import write_model

TOKENS = np.random.default_rng(0).integers(3, 259, 200).tolist()


@pytest.fixture(scope="module", params=["qwen35", "lfm2"])
def hybrid(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("hybrid") / "hybrid.gguf"
    if request.param == "lfm2":
        return write_model(path, "lfm2", weights="f32")
    return tiny_heads.target("qwen35", strength=4).write(path, "f32")


def drafted(sequence, tokens, draft):
    return Chunk(sequence, tokens, 1, draft, range(-1, len(draft) - 1))


def assert_same(context, logits, expected):
    if context.session:
        assert np.array_equal(logits, expected)
    else:
        np.testing.assert_allclose(logits, expected, atol=0.02)


@needs_kernels
def test_logits_are_stocks_and_ignore_width_and_threads(hybrid):
    with open_context(hybrid, "off") as stock, open_context(hybrid) as ours, open_context(hybrid, threads=1) as lone:
        single = all_logits(ours, TOKENS[:100], 1)
        assert ours.left_to_llama_cpp() == []
        np.testing.assert_allclose(single, all_logits(stock, TOKENS[:100], 25), atol=0.05)
        for context, width in (ours, 2), (ours, 9), (ours, 33), (lone, 5):
            assert np.array_equal(all_logits(context, TOKENS[:100], width), single)


@pytest.mark.parametrize("kernel", ["auto", "off"])
@pytest.mark.parametrize("sequences", [1, 3])
def test_any_part_of_a_draft_is_kept_with_no_second_pass(hybrid, kernel, sequences):
    random = np.random.default_rng(1)
    texts = [TOKENS[50 * sequence :][:50] for sequence in range(sequences)]
    with open_context(hybrid, kernel, threads=1, sequences=sequences) as context:
        expected = [all_logits(context, text, 10) for text in texts]
        context.rewind(0, ())
        assert context.snapshots >= 2
        lengths = [0] * sequences
        while due := [at for at in random.permutation(sequences).tolist() if lengths[at] < 40]:
            due = due[: random.integers(1, len(due) + 1)]
            right = {at: texts[at][lengths[at] :][: 1 + random.integers(context.snapshots + 1)] for at in due}
            wrong = {at: [7] * random.integers(context.snapshots + 2 - len(right[at])) for at in due}
            results = context.forward([drafted(at, right[at][:1], right[at][1:] + wrong[at]) for at in due])
            for at, (logits, _) in zip(due, results, strict=True):
                count = len(right[at])
                assert_same(context, logits[:count], expected[at][lengths[at] :][:count])
                context.commit(at, range(count - 1))
                lengths[at] += count
                assert context.cached(at) == texts[at][: lengths[at]]


@pytest.mark.parametrize("kernel", ["auto", "off"])
def test_a_draft_longer_than_the_snapshots_goes_back_to_a_checkpoint(hybrid, kernel):
    with open_context(hybrid, kernel, threads=1) as context:
        expected = all_logits(context, TOKENS[:40], 10)
        context.rewind(0, ())
        context.forward([Chunk(0, TOKENS[:20], 0)])
        # The checkpoint is then taken of a state that a snapshot has yet to put back.
        context.forward([drafted(0, TOKENS[20:21], [TOKENS[21], 7])])
        context.commit(0, [0])
        context.forward([drafted(0, TOKENS[22:23], TOKENS[23:28] + [7] * 10)])
        context.commit(0, range(5))
        assert context.cached(0) == TOKENS[:22]
        assert_same(context, context.forward([Chunk(0, TOKENS[22:40], 18)])[0].logits, expected[22:])


@pytest.fixture
def engine(tmp_path):
    """Its model recites a circle of characters, and strays from it when sampled."""
    path = tiny_heads.target("qwen35").write(tmp_path / "model.gguf")
    with ExitStack() as resources:
        options = LoadOptions(model=path, draft=None, ctx_size=1024, threads=1, gpu_layers=0, parallel=2)
        yield load_model(options, resources, may_crash=True).engine


@needs_kernels
@pytest.mark.parametrize("depth", [4, 20])
def test_lookup_drafts_of_any_length_give_plain_decodings_text(engine, depth, monkeypatch):
    settings = {"temperature": 2, "seed": 3, "min_p": 0, "max_tokens": 90, "lookup_history": False}
    plain = run(engine, recited(0, 200), draft_tokens=0, **settings)
    batches = record_batches(engine.target, monkeypatch)
    reply = run(engine, recited(0, 200), draft_tokens=depth, **settings)
    assert reply.tokens == plain.tokens
    assert 20 < reply.timings.accepted < reply.timings.drafted
    chunks = [chunk for (chunk,) in batches]
    assert max(len(chunk.draft) for chunk in chunks) == depth
    first_draft = next(index for index, chunk in enumerate(chunks) if chunk.draft)
    replays = [chunk for chunk in chunks[first_draft:] if len(chunk.tokens) > 1]
    assert bool(replays) == (depth > engine.target.snapshots)


@needs_kernels
def test_prompts_stay_cached_across_rolled_back_drafts(engine):
    settings = {"temperature": 2, "seed": 5, "min_p": 0, "max_tokens": 30, "draft_tokens": 4}
    prompt = recited(0, 200)
    first = run(engine, prompt, **settings)
    assert first.timings.accepted < first.timings.drafted
    # The next turn goes on from the cached state, and an edited one from the checkpoint in the prompt.
    texts = prompt + first.text + "abc", prompt[:180] + "abc"
    replies = [run(engine, text, **settings) for text in texts]
    assert [reply.usage.cached_tokens for reply in replies] == [230, 128]
    for text, reply in zip(texts, replies, strict=True):
        engine.scheduler.prompt_cache.clear_idle()
        assert reply.tokens == run(engine, text, **settings | {"draft_tokens": 0}).tokens
