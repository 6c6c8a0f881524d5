"""Runs small ggml graphs on NumPy arrays, with or without our kernels."""

import ctypes
import itertools
import math
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.kernels.ggml import Ggml, InitParams
from localspec.kernels.library import Session

_CPU_DEVICE = 0


def quantize(ggml: Ggml, values: NDArray[Any], type_name: str) -> NDArray[np.uint8]:
    """The bytes of each row of `values` in that ggml type."""
    values = np.ascontiguousarray(values, np.float32)
    type_id = ggml.type_ids[type_name]
    columns = values.shape[-1]
    out = np.empty((*values.shape[:-1], ggml.row_size(type_id, columns)), np.uint8)
    ggml.quantize_chunk(type_id, values.ctypes.data, out.ctypes.data, 0, values.size // columns, columns, None)
    return out


def _extra_buffer_types(ggml: Ggml, cpu: int) -> list[int]:
    address = ggml.backend_reg_get_proc_address(ggml.backend_dev_backend_reg(cpu), b"ggml_backend_dev_get_extra_bufts")
    if not address:
        return []
    listed = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(cpu)
    return list(itertools.takewhile(bool, listed))  # it ends in a null


class Graph:
    """Shapes are NumPy's, the reverse of ggml's."""

    def __init__(self, ggml: Ggml, megabytes: int = 32) -> None:
        self.ggml = ggml
        self.context = ggml.init(InitParams(megabytes << 20, None, False))
        self._writes: list[int] = []
        self._resources = ExitStack()

    def __enter__(self) -> "Graph":
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
        self.ggml.free(self.context)

    def tensor(self, raw: NDArray[Any], type_name: str, shape: tuple[int, ...], name: str = "") -> int:
        sizes = (ctypes.c_int64 * len(shape))(*reversed(shape))
        tensor: int = self.ggml.new_tensor(self.context, self.ggml.type_ids[type_name], len(shape), sizes)
        ctypes.memmove(self.ggml.get_data(tensor), raw.tobytes(), raw.nbytes)
        self.ggml.set_name(tensor, name.encode())
        return tensor

    def floats(self, values: NDArray[Any], type_name: str = "f32", name: str = "") -> int:
        return self.tensor(quantize(self.ggml, values, type_name), type_name, values.shape, name)

    def repacked(self, values: NDArray[Any], type_name: str, inputs: int) -> int | None:
        """A matrix as llama.cpp's loader would repack it to multiply `inputs` on this CPU, if it would."""
        ggml = self.ggml
        cpu = ggml.backend_dev_by_type(_CPU_DEVICE)
        sizes = (ctypes.c_int64 * 2)(*reversed(values.shape))
        for buffer_type in _extra_buffer_types(ggml, cpu):
            context = ggml.init(InitParams(1 << 12, None, True))
            self._resources.callback(ggml.free, context)
            weights: int = ggml.new_tensor(context, ggml.type_ids[type_name], 2, sizes)
            buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
            self._resources.callback(ggml.backend_buffer_free, buffer)
            if buffer and ggml.backend_dev_supports_op(cpu, ggml.mul_mat(self.context, weights, inputs)):
                raw = quantize(ggml, values, type_name)
                ggml.backend_tensor_set(weights, raw.ctypes.data, 0, raw.nbytes)
                return weights
        return None

    def cache(self, rows: NDArray[Any], cells: NDArray[Any], size: int, type_name: str = "f16") -> int:
        """A cache of `size` cells, as attention sees it. The next `run` writes (token, head, element) `rows`."""
        tokens, heads, head_size = rows.shape
        width = heads * head_size
        cache = self.floats(np.zeros((size, width)), type_name)
        indexes = self.tensor(cells.astype(np.int64), "i64", (tokens,))
        self._writes.append(self.ggml.set_rows(self.context, cache, self.floats(rows.reshape(-1, width)), indexes))
        head_bytes = self.ggml.row_size(self.ggml.type_ids[type_name], head_size)
        return int(self.ggml.view_3d(self.context, cache, head_size, size, heads, heads * head_bytes, head_bytes, 0))

    def build(self, node: int) -> tuple[int, list[int]]:
        """A ggml graph of the pending writes and all that `node` needs, and its nodes in order."""
        graph = self.ggml.new_graph(self.context)
        for result in *self._writes, node:
            self.ggml.build_forward_expand(graph, result)
        self._writes.clear()
        return graph, [self.ggml.graph_node(graph, index) for index in range(self.ggml.graph_n_nodes(graph))]

    def run(self, node: int, shape: tuple[int, ...], session: Session | None, threads: int = 1) -> NDArray[np.float32]:
        graph, nodes = self.build(node)
        if session:
            for step in nodes:
                session.library.visit(step, True, session.handle)
        self.ggml.graph_compute_with_ctx(self.context, graph, threads)
        raw = ctypes.string_at(self.ggml.get_data(node), 4 * math.prod(shape))
        return np.frombuffer(raw, np.float32).reshape(shape)
