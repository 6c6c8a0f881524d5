from functools import partial

import numpy as np
import pytest

from localspec.backend import context as context_module
from localspec.speculation.types import Feed
from tests.support.contexts import all_logits, needs_kernels, open_context
from tests.support.tiny_models import write_model

TOKENS = np.random.default_rng(0).integers(3, 259, 300).tolist()
MODELS = {
    "llama": {},
    "float": {"weights": "f16"},
    "qwen3": {"architecture": "qwen3", "weights": "q5_K"},
    "sliding window": {"architecture": "gemma3", "weights": "q4_0"},
    "qwen2": {"architecture": "qwen2", "weights": "iq4_xs"},
    "soft-capping": {"architecture": "gemma2", "weights": "q6_K"},
    "experts": {"experts": 4, "weights": "q8_0"},
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf", **MODELS[request.param])


@needs_kernels
@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_logits_are_stocks_within_rounding_and_ignore_width_and_threads(model, cache_type):
    opened = partial(open_context, model, cache_type=cache_type)
    with opened("off") as stock, opened() as ours, opened(threads=1) as lone:
        expected = all_logits(stock, TOKENS, 1)
        single = all_logits(ours, TOKENS, 1)
        assert ours.left_to_llama_cpp() == []
        assert np.median(np.abs(single - expected)) < 0.03 * expected.std()
        for context, width in (ours, 2), (ours, 5), (ours, 33), (lone, 9):
            assert np.array_equal(all_logits(context, TOKENS, width), single)


def check_sequences_against_solo_runs(path, monkeypatch):
    """Unequal drafts, rewinds and a freed slot leave each sequence's cells scattered and out of order."""
    random = np.random.default_rng(1)
    seen = []
    texts = [TOKENS[:20], TOKENS[30:37], TOKENS[50:61]]
    with open_context(path, sequences=3) as shared:
        passes = count_passes(shared, monkeypatch)
        for turn in range(14):
            if turn == 6:
                texts[0] = TOKENS[100:103]
            drafts = [random.integers(3, 259, length).tolist() for length in random.permutation([2, 4, 9])]
            drafts = [draft[:3] for draft in drafts] if turn == 9 else drafts  # equal ones get a list of cells each
            pending = [text[shared.rewind(sequence, text) :] for sequence, text in enumerate(texts)]
            feeds = [Feed(s, pending[s] + drafts[s], 1 + len(drafts[s])) for s in range(3)]
            for sequence, logits in enumerate(shared.evaluate(feeds)):
                seen.append((texts[sequence] + drafts[sequence], logits.copy()))
                texts[sequence] = texts[sequence] + drafts[sequence][: random.integers(3)] + [turn + 3]
        assert len(passes) == 14
    with open_context(path) as solo:
        for tokens, logits in seen:
            assert np.array_equal(logits, all_logits(solo, tokens, 16)[-len(logits) :])


def count_passes(context, monkeypatch):
    """llama.cpp polls its abort callback after every node, so a second pass would double a decode's count."""
    llama = context_module.llama
    polls = []
    passes = []
    context.callback = llama.ggml_abort_callback(lambda _: polls.append(1) or False)
    llama.llama_set_abort_callback(context._handle, context.callback, None)
    for tokens in [5, 6], [5]:  # a context's first graph has more nodes to run than later ones
        polls.clear()
        context.evaluate([Feed(0, tokens, 1)])
        context.rewind(0, ())
    one_pass = len(polls)
    evaluate = context.evaluate

    def counted(feeds):
        polls.clear()
        logits = evaluate(feeds)
        passes.extend([1] * round(len(polls) / one_pass))
        return logits

    monkeypatch.setattr(context, "evaluate", counted)
    return passes


@needs_kernels
def test_three_sequences_take_one_pass_and_give_their_solo_logits(model, monkeypatch):
    check_sequences_against_solo_runs(model, monkeypatch)


@needs_kernels
def test_three_sequences_on_a_real_model(smol_135m, monkeypatch):
    check_sequences_against_solo_runs(smol_135m, monkeypatch)


@needs_kernels
@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_alternatives_share_the_pass_and_give_their_solo_logits(model, cache_type, monkeypatch):
    random = np.random.default_rng(1)
    seen = []
    texts = [TOKENS[:70], TOKENS[30:37]]
    with open_context(model, sequences=2, cache_type=cache_type) as shared:
        passes = count_passes(shared, monkeypatch)
        for turn, sequence in enumerate([0, 0, 0, 1, 1, 0, 0, 0, 0, 1, 0, 0]):
            text = texts[sequence][: 20 if turn == 7 else None]
            draft = random.integers(3, 259, turn % 7).tolist()
            pending = text[shared.rewind(sequence, text) :]
            offsets = random.integers(0, len(draft) + 1, (turn * 3 + 8) % 9).tolist()
            alternatives = [(len(pending) + offset, 10 + number) for number, offset in enumerate(offsets)]
            (logits,) = shared.evaluate([Feed(sequence, pending + draft, 1 + len(draft), len(draft), alternatives)])
            ends = [text + draft[:length] for length in range(len(draft) + 1)]
            ends += [[*text, *draft[:offset], 10 + number] for number, offset in enumerate(offsets)]
            seen += zip(ends, logits.copy(), strict=True)
            texts[sequence] = [*ends[random.integers(len(ends))], 5]
        assert len(passes) == 12
    with open_context(model, cache_type=cache_type) as solo:
        for tokens, row in seen:
            assert np.array_equal(row, all_logits(solo, tokens, 32)[-1])


@needs_kernels
def test_alternatives_keep_no_cell_from_a_full_cache(model):
    with open_context(model, size=256, sequences=2) as context:
        for sequence in 0, 1, 0:
            context.rewind(1 - sequence, ())
            for length in range(1, 249, 19):
                pending = TOKENS[context.rewind(sequence, TOKENS[:length]) : length]
                alternatives = [(len(pending), token) for token in range(length % 9)]
                context.evaluate([Feed(sequence, pending, 1, 0, alternatives)])
            pending = TOKENS[context.rewind(sequence, TOKENS) : 256]
            assert np.isfinite(context.evaluate([Feed(sequence, pending, 1)])[0]).all()
            assert context.room(1 - sequence) == 0


@pytest.mark.parametrize(("architecture", "kernel"), [("llama", "off"), ("mamba", "auto")])
def test_alternatives_are_refused_where_they_cannot_run(tmp_path, architecture, kernel):
    with open_context(write_model(tmp_path / "m.gguf", architecture), kernel) as context:
        assert context.most_alternatives == 0
        with pytest.raises(ValueError, match="alternatives"):
            context.evaluate([Feed(0, [5], 1, 0, [(1, 6)])])


@pytest.mark.parametrize("kernel", ["auto", "off"])
def test_rewinding_far_behind_a_sliding_window(tmp_path, kernel):
    with open_context(write_model(tmp_path / "m.gguf", "gemma3"), kernel, size=256) as context:
        expected = all_logits(context, TOKENS[:250], 1)[40]
        cached = context.rewind(0, TOKENS[:41])
        assert np.array_equal(context.evaluate([Feed(0, TOKENS[cached:41], 1)])[0][0], expected)


@pytest.mark.parametrize("architecture", ["mamba", "lfm2"])
def test_a_recurrent_state_goes_back_to_its_latest_checkpoint(tmp_path, architecture):
    with open_context(write_model(tmp_path / "m.gguf", architecture)) as context:
        expected = all_logits(context, TOKENS[:105], 1)[-1]
        context.rewind(0, ())
        for feed in Feed(0, TOKENS[:50], 0), Feed(0, TOKENS[50:100], 0), Feed(0, [*TOKENS[100:103], 7, 7], 5, 4):
            context.evaluate([feed])
        assert context.rewind(0, TOKENS[:105]) == 100
        assert np.allclose(context.evaluate([Feed(0, TOKENS[100:105], 1)])[0][0], expected, atol=1e-3)
        assert context.rewind(0, TOKENS[:90]) == 50
        assert context.rewind(0, TOKENS[:40]) == 0


@pytest.mark.parametrize("feed", [Feed(0, [5] * 513, 1), Feed(0, [5] * 40, 40), Feed(0, [], 0)])
def test_batches_that_llama_cpp_would_abort_on_are_refused(tiny, feed):
    with open_context(tiny) as context, pytest.raises(ValueError, match="a batch"):
        context.evaluate([feed])
