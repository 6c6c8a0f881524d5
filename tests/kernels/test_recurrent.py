"""The gated delta rule and the short convolution against float64 arithmetic, and in batches of any width."""

import numpy as np
import pytest

from localspec.backend.native import ggml
from tests.heads.reference import delta_rule, sigmoid, unit

SEQUENCES = 2
HEADS = 4
TOKENS = 9
CHANNELS = 80
LENGTH = 70  # more tokens than the convolution takes at once


def rule_inputs(size):
    """Queries, keys, values, gates and rates, by sequence, token and head. Then each sequence's first state."""
    random = np.random.default_rng(size)

    def drawn(heads, width):
        return random.standard_normal((SEQUENCES, TOKENS, heads, width))

    inputs = [unit(drawn(HEADS // 2, size)), unit(drawn(HEADS // 2, size)), drawn(HEADS, size)]
    inputs += [-np.abs(drawn(HEADS, 1)) / 4, sigmoid(drawn(HEADS, 1))]
    return inputs, random.standard_normal((SEQUENCES, HEADS, size, size))


def run_rule(graph, inputs, state, slots, threads):
    """The outputs, and the states after the last `slots` tokens, the latest first."""
    values = inputs[2]
    node = ggml.gated_delta_net(graph.context, *map(graph.floats, [*inputs, state]), slots)
    result = graph.compute(node, (values.size + slots * state.size,), threads)
    return result[: values.size].reshape(values.shape), result[values.size :].reshape(slots, *state.shape)


@pytest.mark.parametrize("size", [16, 48, 128])
def test_the_delta_rule_gives_each_output_and_the_last_states(graph, size):
    inputs, first_states = rule_inputs(size)
    outputs, states = run_rule(graph, inputs, first_states, 3, 2)
    for sequence in range(SEQUENCES):
        queries, keys, values, gates, rates = (each[sequence] for each in inputs)
        repeated = np.tile(queries, (2, 1)), np.tile(keys, (2, 1))
        expected = delta_rule(*repeated, values, gates[..., 0], rates[..., 0], first_states[sequence])
        np.testing.assert_allclose(outputs[sequence], expected[0], atol=1e-5)
        np.testing.assert_allclose(states[:, sequence], expected[1][::-1][:3], atol=1e-5)


@pytest.mark.parametrize(("width", "threads"), [(1, 1), (2, 3), (5, 2)])
def test_the_delta_rule_ignores_the_batch_and_the_threads(graph, width, threads):
    inputs, first_states = rule_inputs(48)
    outputs, states = run_rule(graph, inputs, first_states, TOKENS, 1)
    state = first_states[1:]
    for first in range(0, TOKENS, width):
        end = min(first + width, TOKENS)
        part, (state,) = run_rule(graph, [each[1:, first:end] for each in inputs], state, 1, threads)
        assert np.array_equal(part, outputs[1:, first:end])
        assert np.array_equal(state, states[TOKENS - end, 1:])


def convolution_inputs(taps):
    """Rows by sequence, token and channel, the first of which are an earlier batch's. Then the filters."""
    random = np.random.default_rng(taps)
    return random.standard_normal((SEQUENCES, taps - 1 + LENGTH, CHANNELS)), random.standard_normal((CHANNELS, taps))


def convolve(graph, rows, filters, threads):
    """As llama.cpp builds it: the kept columns are joined to a transposed view of the batch."""
    kept = filters.shape[1] - 1
    batch = rows[:, kept:]
    earlier = graph.floats(rows[:, :kept].transpose(0, 2, 1))
    joined = ggml.concat(graph.context, earlier, ggml.transpose(graph.context, graph.floats(batch)), 0)
    return graph.compute(ggml.ssm_conv(graph.context, joined, graph.floats(filters)), batch.shape, threads)


@pytest.mark.parametrize("taps", [2, 4, 9])
def test_the_convolution_is_right(graph, taps):
    rows, filters = convolution_inputs(taps)
    expected = sum(rows[:, tap : tap + LENGTH] * filters[:, tap] for tap in range(taps))
    np.testing.assert_allclose(convolve(graph, rows, filters, 3), expected, atol=1e-5)


def test_the_convolution_ignores_the_batch_and_the_threads(graph):
    rows, filters = convolution_inputs(4)
    whole = convolve(graph, rows, filters, 1)
    for first, end, threads in (0, 1, 2), (31, 33, 3), (5, 14, 1), (7, 70, 2):
        part = convolve(graph, rows[1:, first : end + 3], filters, threads)
        assert np.array_equal(part, whole[1:, first:end])
