"""The operations between products against float64 arithmetic, and the chains that they run in."""

import numpy as np
import pytest

from localspec.backend.native import ggml
from localspec.kernels.graph import Graph
from tests.kernels.driver import Tensor

TOKENS = 7
HEADS = 3
SIZE = 80
SHAPE = TOKENS, HEADS, SIZE
RANDOM = np.random.default_rng(0)
X, Y = (RANDOM.standard_normal(SHAPE).astype(np.float32) * 4 for _ in range(2))
POSITIONS = np.array([0, 1, 2, 9, 30, 31, 100], np.int32)
DIVISORS = RANDOM.uniform(1, 8, SIZE // 2).astype(np.float32)


def rope(graph, x, tokens=slice(None), size=SIZE, mode=0, divisors=None, yarn_share=0):
    positions = graph.tensor(POSITIONS[tokens], "i32", POSITIONS[tokens].shape)
    divisors = None if divisors is None else graph.floats(divisors)
    return ggml.rope_ext(graph.context, x, positions, divisors, size, mode, 64, 1e4, 0.5, yarn_share, 1.25, 32, 1)


def turned(x, size, mode, divisors):
    angles = 0.5 * POSITIONS[:, None, None] * 1e4 ** (-2 * np.arange(size // 2) / size)
    angles = angles if divisors is None else angles / divisors[: size // 2]
    first = np.s_[..., : size // 2]
    second = np.s_[..., size // 2 : size]
    if mode == 0:
        first = np.s_[..., :size:2]
        second = np.s_[..., 1:size:2]
    pairs = (x[first] + 1j * x[second]) * 1.25 * np.exp(1j * angles)
    result = x.astype(np.float64)
    result[first] = pairs.real
    result[second] = pairs.imag
    return result


@pytest.mark.parametrize("other", [Y, Y[0], Y[0, 0], Y[:, :1]], ids=["alike", "one token", "one row", "one head"])
def test_sums_and_products_repeat_the_smaller_tensor(graph, other):
    for operation, expected in (ggml.add, X + other), (ggml.mul, X * other):
        node = operation(graph.context, graph.floats(X), graph.floats(other))
        assert np.array_equal(graph.compute(node, SHAPE, 2), expected)


def test_rows_are_normalized(graph):
    x = X * np.array([0, 1e-4, 1, 1, 1, 1e3, 1e15], np.float32)[:, None, None]
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-5)
    node = ggml.rms_norm(graph.context, graph.floats(x), 1e-5)
    np.testing.assert_allclose(graph.compute(node, SHAPE, 3), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["swiglu_split", "geglu_split"])
def test_gates_are_right_also_far_from_zero(graph, name):
    gates = X.copy()
    gates[0, 0, :7] = 0, 70, -70, 1e4, -1e4, 1e15, -1e10
    x = gates.astype(np.float64)
    half_odds = x / 2 if name == "swiglu_split" else np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    node = getattr(ggml, name)(graph.context, graph.floats(gates), graph.floats(Y))
    np.testing.assert_allclose(graph.compute(node, SHAPE, 3), x * (1 + np.tanh(half_odds)) / 2 * Y, 1e-5, 1e-9)


@pytest.mark.parametrize("mode", [0, 2], ids=["neighbours", "halves"])
@pytest.mark.parametrize(("size", "divisors"), [(SIZE, None), (32, None), (SIZE, DIVISORS)])
def test_rotation_follows_the_position(graph, mode, size, divisors):
    node = rope(graph, graph.floats(X), size=size, mode=mode, divisors=divisors)
    np.testing.assert_allclose(graph.compute(node, SHAPE, 2), turned(X, size, mode, divisors), atol=3e-4)


def layer(graph, tokens, yarn_share=0):
    """Every operation, with products among them."""
    context = graph.context
    x = graph.floats(X[tokens])
    node = ggml.rms_norm(context, ggml.add(context, x, graph.floats(Y[tokens])), 1e-5)
    node = rope(graph, ggml.mul(context, node, graph.floats(Y[0, 0])), tokens, yarn_share=yarn_share)
    gate, up = (ggml.mul_mat(context, graph.floats(np.resize(w, (SIZE, SIZE)) / 30), node) for w in (X, Y))
    return ggml.add(context, ggml.swiglu_split(context, gate, up), x)


def test_a_chain_gives_the_same_at_any_width_and_thread_count(graph):
    whole = graph.compute(layer(graph, slice(None)), SHAPE, 1)
    for first, end, threads in (0, 7, 2), (0, 7, 3), (2, 3, 3), (1, 3, 2), (3, 7, 3):
        part = graph.compute(layer(graph, slice(first, end)), whole[first:end].shape, threads)
        assert np.array_equal(part, whole[first:end])


@pytest.mark.parametrize(("yarn_share", "nodes_run"), [(0, 1), (1, 3)], ids=["all ours", "YaRN is llama.cpp's"])
def test_only_a_node_that_is_not_ours_breaks_a_chain(session, yarn_share, nodes_run):
    with Graph(ggml) as graph:
        ours, stock = (layer(graph, slice(None), yarn_share) for _ in range(2))
        _, nodes = graph.build(ours)
        np.testing.assert_allclose(graph.run(ours, SHAPE, session, 3), graph.run(stock, SHAPE, None), 1e-4, 1e-4)
        assert sum(bool(Tensor.from_address(node).flags) for node in nodes) == nodes_run


@pytest.mark.parametrize("kind", ["shifted", "repeated", "overwritten"])
def test_a_row_that_another_thread_works_on_is_waited_for(graph, kind):
    """ggml's allocator lets tensors share memory, as these views do."""
    rows = 256
    context = graph.context
    x = np.random.default_rng(1).standard_normal((rows + 128, 1024)).astype(np.float32)
    whole = graph.floats(x)
    two = graph.floats(np.full(1024, 2))

    def view(tensor, first, count=rows):
        return ggml.view_3d(context, tensor, 1024, count, 1, 4096, 4096 * count, 4096 * first)

    def written_at(first, node):
        result = Tensor.from_address(node)
        place = Tensor.from_address(view(whole, first))
        result.view_src = place.view_src
        result.view_offs = place.view_offs
        result.data = place.data
        return node

    if kind == "shifted":
        doubled = written_at(0, ggml.mul(context, view(whole, 0), two))
        node = ggml.add(context, doubled, view(whole, 128))
        expected = 2 * x[:rows] + np.concatenate([2 * x[128:rows], x[rows:]])
    elif kind == "repeated":
        doubled = ggml.mul(context, view(whole, 0), two)
        node = ggml.add(context, doubled, view(doubled, rows - 1, 1))
        expected = 2 * (x[:rows] + x[rows - 1])
    else:
        doubled = ggml.mul(context, view(whole, 0), two)
        node = written_at(127, ggml.mul(context, doubled, two))
        expected = 4 * x[:rows]
    assert np.array_equal(graph.compute(node, (rows, 1024), 3), expected)
