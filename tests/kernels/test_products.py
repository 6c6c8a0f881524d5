"""Products against gguf's own dequantization and float64 arithmetic."""

import gguf
import numpy as np
import pytest

from localspec.backend.native import ggml
from localspec.kernels.graph import Graph, quantize

QUANTIZED = [
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "iq4_nl",
    "mxfp4",
    *(f"q{bits}_K" for bits in range(2, 7)),
    "iq4_xs",
]
TYPES = [*QUANTIZED, "f32", "f16", "bf16"]
ROWS = 83
COLUMNS = 768


def dequantized(raw, type_name):
    return gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[type_name.upper()]).astype(np.float64)


def whole_numbers(random, shape):
    """Activations that int8 holds exactly, so that any error beyond float rounding is the kernel's."""
    values = random.integers(-127, 128, shape)
    values[..., ::32] = 127
    return values * 2.0 ** random.integers(-8, 0, (*shape[:-1], 1))


def multiply(graph, weights, x, threads=1):
    node = ggml.mul_mat(graph.context, weights, graph.floats(x))
    return graph.compute(node, (len(x), ROWS), threads)


def assert_close(result, x, weights, tolerance):
    assert np.all(np.abs(result - x @ weights.T) <= tolerance * (np.abs(x) @ np.abs(weights).T))


def test_every_covered_type_is_tested(session):
    assert session.library.formats == TYPES


@pytest.mark.parametrize("type_name", TYPES)
def test_products_are_right_and_the_same_at_any_width_and_thread_count(graph, type_name):
    random = np.random.default_rng(1)
    raw = quantize(ggml, random.standard_normal((ROWS, COLUMNS)), type_name)
    weights = graph.tensor(raw, type_name, (ROWS, COLUMNS), "test.weight")
    x = whole_numbers(random, (70, COLUMNS))
    x[1::2] = random.standard_normal((35, COLUMNS))
    x[4] = 0

    whole = multiply(graph, weights, x, threads=2)
    assert_close(whole[::2], x[::2], dequantized(raw, type_name), 1e-6)
    assert_close(whole, x, dequantized(raw, type_name), 3e-3)
    for width in *range(1, 15), 25:
        part = multiply(graph, weights, x[width : 2 * width], threads=1 + width % 3)
        assert np.array_equal(part, whole[width : 2 * width])


@pytest.mark.parametrize("type_name", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("columns", [16, 32, 80])
def test_short_float_rows_and_those_that_cannot_be_paired(graph, type_name, columns):
    random = np.random.default_rng(1)
    raw = quantize(ggml, random.standard_normal((ROWS, columns)), type_name)
    x = whole_numbers(random, (9, columns))
    result = multiply(graph, graph.tensor(raw, type_name, (ROWS, columns), "test.weight"), x, threads=2)
    assert_close(result, x, dequantized(raw, type_name), 1e-6)


@pytest.mark.parametrize("type_name", QUANTIZED)
def test_extreme_weights_and_activations_do_not_overflow(graph, type_name):
    """Each row's codes are one byte repeated, which includes all-lowest and all-highest."""
    raw = quantize(ggml, np.ones((ROWS, COLUMNS)), type_name)
    raw[:] = np.array([0x00, 0xFF, 0x80, 0x7F, 0x77, *range(1, ROWS - 4)], np.uint8)[:, None]
    blocks = raw.reshape(ROWS, -1, gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name.upper()]][1])
    if type_name == "mxfp4":
        blocks[..., 0] = 127
    else:
        at = {"q2_K": 80, "q3_K": 108, "q6_K": 208}.get(type_name, 0)
        halves = 2 if type_name in ("q4_1", "q5_1", "q2_K", "q4_K", "q5_K") else 1
        blocks[..., at : at + 2 * halves] = np.array([1, 0.25][:halves], np.float16).view(np.uint8)
    x = np.array([[127.0] * COLUMNS, [-127.0] * COLUMNS, [127.0, 127.0, -127.0, -127.0] * (COLUMNS // 4)])
    result = multiply(graph, graph.tensor(raw, type_name, (ROWS, COLUMNS), "test.weight"), x)
    assert_close(result, x, dequantized(raw, type_name), 1e-5)


@pytest.mark.parametrize("type_name", ["q4_K", "mxfp4", "f16", "bf16"])
@pytest.mark.parametrize("inputs_per_token", [1, 2])
def test_expert_products(graph, type_name, inputs_per_token):
    random = np.random.default_rng(2)
    experts = 5
    tokens = 23
    raw = quantize(ggml, random.standard_normal((experts, ROWS, COLUMNS)), type_name)
    weights = graph.tensor(raw, type_name, (experts, ROWS, COLUMNS), "test.weight")
    chosen = np.array([random.permutation(experts - 1)[:2] for _ in range(tokens)], np.int32)
    x = whole_numbers(random, (tokens, inputs_per_token, COLUMNS))

    def run(count):
        ids = graph.tensor(chosen[:count], "i32", (count, 2))
        node = ggml.mul_mat_id(graph.context, weights, graph.floats(x[:count]), ids)
        return graph.compute(node, (count, 2, ROWS), 2)

    result = run(tokens)
    for token, slot in np.ndindex(tokens, 2):
        matrix = dequantized(raw[chosen[token, slot]], type_name)
        assert_close(result[token, slot], x[token, slot % inputs_per_token], matrix, 1e-6)
    assert np.array_equal(run(1), result[:1])


@pytest.mark.parametrize(("type_name", "name"), [("tq2_0", "other.weight"), ("q8_0", "not a weight")])
def test_other_products_run_on_ggml_and_are_reported(session, type_name, name):
    with Graph(ggml) as graph:
        weights = graph.floats(np.random.default_rng(3).standard_normal((ROWS, COLUMNS)), type_name, name)
        ours, stock = (
            graph.run(ggml.mul_mat(graph.context, weights, graph.floats(np.ones((2, COLUMNS)))), (2, ROWS), kernels)
            for kernels in (session, None)
        )
    assert np.array_equal(ours, stock)
    assert session.left_to_ggml() == [name]
