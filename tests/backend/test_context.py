from functools import partial

import numpy as np
import pytest
from gguf import GGUFReader

from localspec import ModelError
from localspec.backend import context as context_module
from localspec.backend.native import ggml
from localspec.contracts.backend import FINAL_STATE, ROOT, Chunk
from localspec.kernels.graph import Graph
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
            chunks = [Chunk(s, pending[s] + drafts[s], 1 + len(drafts[s])) for s in range(3)]
            for sequence, (logits, _) in enumerate(shared.forward(chunks)):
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
    llama.llama_set_abort_callback(context.handle, context.callback, None)
    for tokens in [5, 6], [5]:  # a context's first graph has more nodes to run than later ones
        polls.clear()
        context.forward([Chunk(0, tokens, 1)])
        context.rewind(0, ())
    one_pass = len(polls)
    forward = context.forward

    def counted(chunks):
        polls.clear()
        logits = forward(chunks)
        passes.extend([1] * round(len(polls) / one_pass))
        return logits

    monkeypatch.setattr(context, "forward", counted)
    return passes


@needs_kernels
def test_three_sequences_take_one_pass_and_give_their_solo_logits(model, monkeypatch):
    check_sequences_against_solo_runs(model, monkeypatch)


@needs_kernels
def test_three_sequences_on_a_real_model(smol_135m, monkeypatch):
    check_sequences_against_solo_runs(smol_135m, monkeypatch)


def walk_random_trees(context):
    """Returns each node's text, with the logits that it got."""
    random = np.random.default_rng(1)
    seen = []
    texts = [TOKENS[:70], TOKENS[30:37]]
    for turn, sequence in enumerate([0, 0, 0, 1, 1, 0, 0, 0, 0, 1, 0, 0]):
        text = texts[sequence][: 20 if turn == 7 else None]
        pending = text[context.rewind(sequence, text) :]
        assert len(pending) == 1 or turn in (0, 3, 7)
        draft = random.integers(3, 259, (turn * 5 + 9) % 13).tolist()
        parents = [int(random.integers(max(node - 4, ROOT), node)) for node in range(len(draft))]
        ((logits, _),) = context.forward([Chunk(sequence, pending, 1, draft, parents)])
        paths = [[]]
        for node, parent in enumerate(parents):
            paths.append([*paths[parent + 1], node])
        ends = [text + [draft[node] for node in path] for path in paths]
        seen += zip(ends, logits.copy(), strict=True)
        kept = random.integers(len(paths) // 2, len(paths))
        context.commit(sequence, paths[kept])
        assert context.cached(sequence) == ends[kept]
        texts[sequence] = [*ends[kept], 5]
    return seen


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_a_tree_on_stock_kernels_gives_each_paths_logits(tmp_path, architecture):
    with open_context(write_model(tmp_path / "m.gguf", architecture, weights="f32"), "off", sequences=2) as context:
        for tokens, row in walk_random_trees(context):
            assert np.abs(row - all_logits(context, tokens, 32)[-1]).max() < 0.03 * row.std()


@needs_kernels
@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_a_tree_takes_one_pass_and_any_path_can_be_kept(model, cache_type, monkeypatch):
    with open_context(model, sequences=2, cache_type=cache_type) as shared:
        passes = count_passes(shared, monkeypatch)
        seen = walk_random_trees(shared)
        assert len(passes) == 12
    with open_context(model, cache_type=cache_type) as solo:
        for tokens, row in seen:
            assert np.array_equal(row, all_logits(solo, tokens, 32)[-1])


@needs_kernels
def test_branches_keep_no_cell_from_a_full_cache(model):
    with open_context(model, size=256, sequences=2) as context:
        for sequence in 0, 1, 0:
            context.rewind(1 - sequence, ())
            for length in range(1, 249, 19):
                pending = TOKENS[context.rewind(sequence, TOKENS[:length]) : length]
                context.forward([Chunk(sequence, pending, 1, range(length % 9), [ROOT] * (length % 9))])
            pending = TOKENS[context.rewind(sequence, TOKENS) : 256]
            assert np.isfinite(context.forward([Chunk(sequence, pending, 1)])[0].logits).all()
            assert context.used_cells() == 256


def test_a_recurrent_model_refuses_branches(tmp_path):
    with open_context(write_model(tmp_path / "m.gguf", "mamba")) as context:
        assert context.max_branches == 0
        with pytest.raises(ValueError, match="branch"):
            context.forward([Chunk(0, [5], 1, [6, 7], [ROOT, ROOT])])


def test_shared_cells_count_once_and_the_rest_can_all_be_used(tiny):
    with open_context(tiny, size=256, sequences=3) as context:
        context.forward([Chunk(0, TOKENS[:120], 0)])
        context.copy(0, 1)
        context.rewind(1, TOKENS[:101])
        context.copy(1, 2)
        context.forward([Chunk(1, [5] * 100, 0)])
        assert [context.used_cells(sequences) for sequences in (None, [0, 2], [1, 2], [2])] == [220, 120, 200, 100]
        context.forward([Chunk(2, [6] * 36, 0)])
        with pytest.raises(ModelError):
            context.forward([Chunk(2, [6], 0)])


def test_taps_give_each_tokens_hidden_states_in_the_batchs_order(tmp_path):
    path = write_model(tmp_path / "m.gguf", weights="f32")
    embeddings = next(tensor.data for tensor in GGUFReader(path).tensors if tensor.name == "token_embd.weight")
    with open_context(path, sequences=2) as context:
        context.tap([1, 0])
        results = context.forward([Chunk(0, [5, 6, 7], 0), Chunk(1, [8], 1, [9, 10], [ROOT, 0])])
        for (_, hidden), tokens in zip(results, ([5, 6, 7], [8, 9, 10]), strict=True):
            second, first = np.split(hidden, 2, axis=1)
            assert np.array_equal(first, embeddings[tokens])
            assert not np.allclose(second, first)
        with pytest.raises(ValueError, match="final state of a llama"):
            context.tap([FINAL_STATE])


@needs_kernels
def test_a_failure_inside_our_kernels_ends_one_pass_only(tiny):
    with open_context(tiny) as context, Graph(ggml) as graph:
        expected = all_logits(context, TOKENS[:9], 3)
        keys, values = (graph.cache(np.ones((16, 1, 16)), np.arange(16), 16) for _ in range(2))
        blind = graph.floats(np.full((1, 16), -np.inf), "f16")
        node = ggml.flash_attn_ext(graph.context, graph.floats(np.ones((1, 1, 16))), keys, values, blind, 1, 0, 0)
        for step in graph.build(node)[1]:
            context.session.library.visit(step, True, context.session.handle)
        with pytest.raises(ModelError, match="attention mask"):
            context.forward([Chunk(0, TOKENS[9:12], 3)])
        assert context.used_cells() == 0
        assert np.array_equal(all_logits(context, TOKENS[:9], 3), expected)


@pytest.mark.parametrize("kernel", ["auto", "off"])
def test_rewinding_far_behind_a_sliding_window(tmp_path, kernel):
    with open_context(write_model(tmp_path / "m.gguf", "gemma3"), kernel, size=256) as context:
        expected = all_logits(context, TOKENS[:250], 1)[40]
        cached = context.rewind(0, TOKENS[:41])
        assert np.array_equal(context.forward([Chunk(0, TOKENS[cached:41], 1)])[0].logits[0], expected)


@pytest.mark.parametrize("architecture", ["mamba", "lfm2"])
def test_a_recurrent_state_goes_back_to_its_latest_checkpoint(tmp_path, architecture):
    with open_context(write_model(tmp_path / "m.gguf", architecture)) as context:
        expected = all_logits(context, TOKENS[:105], 1)[-1]
        context.rewind(0, ())
        for chunk in (
            Chunk(0, TOKENS[:50], 0),
            Chunk(0, TOKENS[50:100], 0),
            Chunk(0, [*TOKENS[100:103], 7, 7], 5, speculative=4),
        ):
            context.forward([chunk])
        assert context.rewind(0, TOKENS[:105]) == 100
        assert np.allclose(context.forward([Chunk(0, TOKENS[100:105], 1)])[0].logits[0], expected, atol=1e-3)
        assert context.rewind(0, TOKENS[:90]) == 50
        assert context.rewind(0, TOKENS[:40]) == 0


@pytest.mark.parametrize("chunk", [Chunk(0, [5] * 513, 1), Chunk(0, [5] * 40, 40), Chunk(0, [], 0)])
def test_batches_that_llama_cpp_would_abort_on_are_refused(tiny, chunk):
    with open_context(tiny) as context, pytest.raises(ValueError, match="a batch"):
        context.forward([chunk])
