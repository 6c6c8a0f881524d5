"""Checks the kernels against the loaded ggml before a model depends on them."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np
from numpy.typing import NDArray

from localspec.data.options import CACHE_TYPES
from localspec.kernels.graph import Graph
from localspec.kernels.library import KernelsUnavailableError, Library, Session

_ROWS = 19
_COLUMNS = 256
_TOKENS = 3
_HEADS = 2
_HEAD_SIZE = 64
_CELLS = 32


def check(library: Library, isa: str) -> None:
    """Raises unless every weight type, attention and the operations between them give what ggml's own kernels give."""
    with Graph(library.ggml) as graph, closing(Session(library, isa, 1)) as session:
        cases: dict[str, Callable[[Graph, Session | None], NDArray[np.float32]]] = {}
        cases |= {name: partial(_product, library, name) for name in library.formats}
        cases |= {f"{name} attention": partial(_attention, name) for name in CACHE_TYPES}
        cases |= {"row operations": _row_operations, "recurrent layers": _recurrent_layer}
        for name, run in cases.items():
            ours = run(graph, session)
            expected = run(graph, None)
            if session.left_to_ggml() or not np.abs(ours - expected).max() <= 0.05 * np.abs(expected).max():
                raise KernelsUnavailableError(f"their self-test failed on {name} with {isa}")


def _product(library: Library, type_name: str, graph: Graph, session: Session | None) -> NDArray[np.float32]:
    ggml = library.ggml
    random = np.random.default_rng(0)
    x = graph.floats(random.standard_normal((_TOKENS, _COLUMNS)))
    weights = graph.floats(random.standard_normal((_ROWS, _COLUMNS)), type_name, "test.weight")
    product = ggml.mul_mat(graph.context, weights, x)
    graph.build(product)
    if not library.abi_matches(library.ids, product, weights, x, ggml.get_data(product), ggml.get_name(product), _ROWS):
        raise KernelsUnavailableError("this llama.cpp lays out its tensors differently; reinstall localspec")
    return graph.run(product, (_TOKENS, _ROWS), session)


def _attention(cache_type: str, graph: Graph, session: Session | None) -> NDArray[np.float32]:
    random = np.random.default_rng(0)
    queries = graph.floats(random.standard_normal((_HEADS, _TOKENS, _HEAD_SIZE)))
    keys, values = (
        graph.cache(random.standard_normal((_CELLS, _HEADS, _HEAD_SIZE)), np.arange(_CELLS), _CELLS, cache_type)
        for _ in range(2)
    )
    mask = graph.floats(np.triu(np.full((_TOKENS, _CELLS), -np.inf), _CELLS - _TOKENS), "f16")
    node = graph.ggml.flash_attn_ext(graph.context, queries, keys, values, mask, 0.125, 0, 0)
    return graph.run(node, (_TOKENS, _HEADS, _HEAD_SIZE), session)


def _row_operations(graph: Graph, session: Session | None) -> NDArray[np.float32]:
    """One chain of them all, with options that no other field of the node would pass for."""
    ggml = graph.ggml
    context = graph.context
    random = np.random.default_rng(0)
    shape = (_TOKENS, _HEADS, _HEAD_SIZE)
    x, y = (graph.floats(random.standard_normal(shape)) for _ in range(2))
    positions = graph.tensor(np.arange(5, 5 + _TOKENS, dtype=np.int32), "i32", (_TOKENS,))
    node = ggml.mul(context, ggml.rms_norm(context, ggml.add(context, x, y), 0.5), y)
    node = ggml.mul(context, ggml.scale(context, node, 0.7), graph.floats(random.random((_TOKENS, _HEADS, 1))))
    for mode, gate in (0, ggml.swiglu_split), (2, ggml.geglu_split):
        turned = ggml.rope_ext(context, node, positions, None, _HEAD_SIZE // 2, mode, 99, 50, 0.5, 0, 1.3, 32, 1)
        node = gate(context, x, turned)
    return graph.run(node, shape, session)


def _recurrent_layer(graph: Graph, session: Session | None) -> NDArray[np.float32]:
    """A convolution, whose result serves as the delta rule's state. Two of the rule's later states are kept."""
    ggml = graph.ggml
    random = np.random.default_rng(0)
    size = 16

    def floats(*shape: int, scale: float = 1) -> int:
        return graph.floats(scale * random.random(shape))

    joined = ggml.concat(
        graph.context, floats(_HEADS, size, 3), ggml.transpose(graph.context, floats(_HEADS, size, size)), 0
    )
    state = ggml.ssm_conv(graph.context, joined, floats(size, 4))
    vectors = [floats(_TOKENS, _HEADS, size, scale=0.3) for _ in range(3)]
    gates = [floats(_TOKENS, _HEADS, 1, scale=sign) for sign in (-1, 1)]
    node = ggml.gated_delta_net(graph.context, *vectors, *gates, state, 2)
    return graph.run(node, (_TOKENS + 2 * size, _HEADS * size), session)


def time_product(library: Library, isa: str | None) -> float:
    """Seconds for a typical verification product with that instruction set, or with ggml's best kernels."""
    rows = 512
    columns = 2048
    tokens = 5
    random = np.random.default_rng(0)
    session = Session(library, isa, 1) if isa else None
    with Graph(library.ggml) as graph:
        values = random.standard_normal((rows, columns))
        x = graph.floats(random.standard_normal((tokens, columns)))
        repacked = None if session else graph.repacked(values, "q4_K", x)
        product = library.ggml.mul_mat(graph.context, repacked or graph.floats(values, "q4_K", "test.weight"), x)
        times = []
        for _ in range(50):
            start = time.perf_counter()
            graph.run(product, (tokens, rows), session)
            times.append(time.perf_counter() - start)
    if session:
        session.close()
    return min(times)
