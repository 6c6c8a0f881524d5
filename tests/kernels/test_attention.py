"""Attention against float64 arithmetic."""

import gguf
import numpy as np
import pytest

from localspec.backend.native import ggml
from localspec.kernels.graph import Graph, quantize

LENGTH = 75
CELLS = 96


def stored(rows, type_name):
    """What ggml's own cache would hold. Storing it again changes nothing, so no rounding tie can differ."""
    kind = gguf.GGMLQuantizationType[type_name.upper()]
    return gguf.quants.dequantize(quantize(ggml, rows, type_name), kind).astype(np.float64)


class Case:
    def __init__(self, graph, size=64, heads=4, cache_heads=2, window=LENGTH, softcap=0, sinks=False, cache="f16"):
        random = np.random.default_rng(0)
        self.graph = graph
        self.cache = cache
        self.softcap = softcap
        self.scale = size**-0.5
        self.queries = random.standard_normal((LENGTH, heads, size)).astype(np.float32) * 3
        self.keys, self.values = stored(random.standard_normal((2, LENGTH, cache_heads, size)), cache)
        self.sinks = random.standard_normal(heads).astype(np.float32) * 4 if sinks else None
        distance = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
        self.visible = (distance >= 0) & (distance < window)

    def run(self, tokens, cells=None, threads=1):
        return self.graph.compute(self.node(tokens, cells), self.queries[tokens].shape, threads)

    def node(self, tokens, cells=None, alibi=0):
        """`cells` says where in the cache each position lies."""
        graph = self.graph
        cells = np.arange(LENGTH) if cells is None else cells
        mask = np.full((LENGTH, CELLS), -np.inf)
        mask[:, cells] = np.where(self.visible, 0, -np.inf)
        keys, values = (graph.cache(rows, cells, CELLS, self.cache) for rows in (self.keys, self.values))
        queries = graph.floats(self.queries[tokens].swapaxes(0, 1))
        mask = graph.floats(mask[tokens], "f16")
        node = ggml.flash_attn_ext(graph.context, queries, keys, values, mask, self.scale, alibi, self.softcap)
        if self.sinks is not None:
            ggml.flash_attn_ext_add_sinks(node, graph.floats(self.sinks))
        return node

    def expected(self):
        served = self.queries.shape[1] // self.keys.shape[1]
        keys, values = (rows.repeat(served, axis=1) for rows in (self.keys, self.values))
        scores = np.einsum("thd,chd->thc", self.queries, keys) * self.scale
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        weights = np.exp(scores) * self.visible[:, None]
        total = weights.sum(-1) + (0 if self.sinks is None else np.exp(self.sinks))
        return np.einsum("thc,chd->thd", weights / total[..., None], values)


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in (64, 80, 96, 128, 256)),
        *({"size": size, "cache": "q8_0", "window": 60} for size in (64, 96, 128, 256)),
        {"heads": 3, "cache_heads": 3},
        {"heads": 7, "cache_heads": 1},
        {"window": 21},
        {"softcap": 5},
        {"sinks": True, "window": 9},
    ],
    ids=str,
)
def test_attention_is_right_and_ignores_batch_threads_and_cell_order(graph, options):
    case = Case(graph, **options)
    whole = case.run(slice(None))
    assert np.abs(whole - case.expected()).max() < 2e-5
    shuffled = np.random.default_rng(1).permutation(CELLS)[:LENGTH]
    for width in range(1, 14):
        tokens = slice(4 * width, 5 * width)
        cells = (None, shuffled, np.arange(LENGTH) + 5)[width % 3]
        assert np.array_equal(case.run(tokens, cells, threads=1 + width // 5), whole[tokens])


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"heads": 2, "cache": "q8_0"}], ids=str)
def test_tokens_that_branch_off_share_a_batch_and_give_what_they_give_alone(graph, options):
    case = Case(graph, **options)
    branches = {66: 61, 67: 65, 68: 60, 69: 61, 70: 63}
    for token, after in branches.items():
        case.visible[token] = case.visible[after + 1]
        case.visible[token, [after + 1, token]] = False, True
    together = case.run(slice(60, 71), threads=2)
    assert np.abs(together - case.expected()[60:71]).max() < 2e-5
    for token in range(60, 71):
        assert np.array_equal(case.run(slice(token, token + 1))[0], together[token - 60])


def test_alibi_runs_on_ggml_with_its_own_cache_layout(session):
    with Graph(ggml) as graph:
        nodes = (Case(graph).node(slice(5), alibi=8) for _ in range(2))
        ours, stock = (graph.run(next(nodes), (5, 4, 64), kernels) for kernels in (session, None))
    assert np.array_equal(ours, stock)
    assert session.left_to_ggml() == ["attention"]


def test_deep_branches_and_tokens_that_see_one_another_give_what_they_give_alone(graph):
    case = Case(graph)
    for token, parent in {63: 61, 64: 63, 65: 62, 66: 64, 67: 60, 68: 67, 69: 63}.items():
        case.visible[token] = case.visible[parent]
        case.visible[token, token] = True
    case.visible[70:] = True
    together = case.run(slice(60, LENGTH))
    assert np.abs(together - case.expected()[60:]).max() < 2e-5
    for token in range(60, LENGTH):
        assert np.array_equal(case.run(slice(token, token + 1))[0], together[token - 60])


@pytest.mark.parametrize("spoilt", [2, 13])
def test_a_nan_reaches_only_the_tokens_that_attend_to_its_cell(graph, spoilt):
    case = Case(graph, window=6)
    expected = case.run(slice(16))
    case.values[spoilt] = np.nan
    is_clear = ~case.visible[:16, spoilt]
    assert np.array_equal(case.run(slice(16))[is_clear], expected[is_clear])
