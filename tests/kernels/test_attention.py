"""Attention against float64 arithmetic."""

import numpy as np
import pytest

from localspec.backend.native import ggml
from localspec.kernels.graph import Graph

LENGTH, CELLS = 75, 96


class Case:
    def __init__(self, graph, session, size=64, heads=4, cache_heads=2, window=LENGTH, softcap=0, sinks=False):
        random = np.random.default_rng(0)
        self.graph, self.session, self.softcap, self.scale = graph, session, softcap, size**-0.5
        self.queries = random.standard_normal((LENGTH, heads, size)).astype(np.float32) * 3
        self.keys, self.values = random.standard_normal((2, LENGTH, cache_heads, size)).astype(np.float16)
        self.sinks = random.standard_normal(heads).astype(np.float32) * 4 if sinks else None
        distance = np.subtract.outer(np.arange(LENGTH), np.arange(LENGTH))
        self.visible = (distance >= 0) & (distance < window)

    def run(self, tokens, cells=None, threads=1, alibi=0):
        """`cells` says where in the cache each position lies."""
        graph, cells = self.graph, np.arange(LENGTH) if cells is None else cells
        mask = np.full((LENGTH, CELLS), -np.inf)
        mask[:, cells] = np.where(self.visible, 0, -np.inf)
        keys, values = (graph.cache(rows, cells, CELLS) for rows in (self.keys, self.values))
        queries, mask = graph.floats(self.queries[tokens].swapaxes(0, 1)), graph.floats(mask[tokens], "f16")
        node = ggml.flash_attn_ext(graph.context, queries, keys, values, mask, self.scale, alibi, self.softcap)
        if self.sinks is not None:
            ggml.flash_attn_ext_add_sinks(node, graph.floats(self.sinks))
        return graph.run(node, self.queries[tokens].shape, self.session, threads)

    def expected(self):
        served = self.queries.shape[1] // self.keys.shape[1]
        keys, values = (rows.astype(np.float64).repeat(served, axis=1) for rows in (self.keys, self.values))
        scores = np.einsum("thd,chd->thc", self.queries, keys) * self.scale
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        weights = np.exp(scores) * self.visible[:, None]
        total = weights.sum(-1) + (0 if self.sinks is None else np.exp(self.sinks))
        return np.einsum("thc,chd->thd", weights / total[..., None], values)


@pytest.fixture
def graph():
    with Graph(ggml, megabytes=128) as graph:
        yield graph


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in (64, 80, 96, 128, 256)),
        {"heads": 3, "cache_heads": 3},
        {"heads": 7, "cache_heads": 1},
        {"window": 21},
        {"softcap": 5},
        {"sinks": True, "window": 9},
    ],
    ids=str,
)
def test_attention_is_right_and_ignores_batch_threads_and_cell_order(graph, session, options):
    case = Case(graph, session, **options)
    whole = case.run(slice(None))
    assert session.left_to_ggml() == []
    assert np.abs(whole - case.expected()).max() < 2e-5
    shuffled = np.random.default_rng(1).permutation(CELLS)[:LENGTH]
    for width in range(1, 14):
        tokens = slice(4 * width, 5 * width)
        cells = (None, shuffled, np.arange(LENGTH) + 5)[width % 3]
        assert np.array_equal(case.run(tokens, cells, threads=1 + width // 5), whole[tokens])


def test_alibi_runs_on_ggml_with_its_own_cache_layout(graph, session):
    ours, stock = (Case(graph, kernels).run(slice(5), alibi=8) for kernels in (session, None))
    assert np.array_equal(ours, stock)
    assert session.left_to_ggml() == ["attention"]
