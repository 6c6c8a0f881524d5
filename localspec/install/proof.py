"""Multiplies two matrices on each device of a llama.cpp build. It runs in a child process, since a bad build crashes.

Loading alone proves little: a build for another CPU, or for another generation of GPU, fails at its first product.
"""

import ctypes
import json
import math
import os
import random
import signal
import sys
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from .libraries import load_backends

# The exit codes of a build for another CPU, on POSIX and on Windows.
ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)

_ROWS = 32
_COLUMNS = 256
# enum ggml_type
_F32 = 0
_Q8_0 = 8
# enum ggml_backend_dev_type
_CPU = 0
_GPUS = (1, 2)
_TOLERANCE = 0.25  # the products are about 5 in size, and quantizing changes them by about 0.03


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Handle(c_void_p):
    """ctypes would turn a plain c_void_p into an int, and pass that on in 32 bits."""


class _Build:
    def __init__(self, folder: Path) -> None:
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ.get('PATH', '')}"
        self._libraries = load_backends(_open(folder, "llama"))
        _open(folder, "mtmd")

    def call(self, result: Any, name: str, *arguments: Any) -> Any:
        function = next(getattr(each, f"ggml_{name}") for each in self._libraries if hasattr(each, f"ggml_{name}"))
        function.restype = result
        return function(*arguments)

    def devices(self, *kinds: int) -> list[_Handle]:
        count = self.call(c_size_t, "backend_dev_count")
        found = [self.call(_Handle, "backend_dev_get", c_size_t(index)) for index in range(count)]
        return [device for device in found if self.call(c_int, "backend_dev_type", device) in kinds]

    def product(self, device: _Handle, matrix: list[float], vector: list[float]) -> list[float]:
        call = self.call
        if not (backend := call(_Handle, "backend_dev_init", device, None)):
            return [math.nan] * _ROWS
        context = call(_Handle, "init", _InitParams(1 << 20, None, True))
        weights = call(_Handle, "new_tensor_2d", context, _Q8_0, c_int64(_COLUMNS), c_int64(_ROWS))
        inputs = call(_Handle, "new_tensor_1d", context, _F32, c_int64(_COLUMNS))
        outputs = call(_Handle, "mul_mat", context, weights, inputs)
        graph = call(_Handle, "new_graph", context)
        call(None, "build_forward_expand", graph, outputs)
        buffer = call(_Handle, "backend_alloc_ctx_tensors", context, backend)

        quantized = ctypes.create_string_buffer(call(c_size_t, "nbytes", weights))
        call(None, "quantize_chunk", _Q8_0, _floats(matrix), quantized, *map(c_int64, (0, _ROWS, _COLUMNS)), None)
        for tensor, data in (weights, quantized), (inputs, _floats(vector)):
            call(None, "backend_tensor_set", tensor, data, c_size_t(0), c_size_t(ctypes.sizeof(data)))
        call(c_int, "backend_graph_compute", backend, graph)
        result = _floats([0] * _ROWS)
        call(None, "backend_tensor_get", outputs, result, c_size_t(0), c_size_t(ctypes.sizeof(result)))
        # Metal aborts at exit if a buffer is left.
        call(None, "backend_buffer_free", buffer)
        call(None, "backend_free", backend)
        return list(result)


def main(folder: str) -> None:
    """Writes proof.json beside the libraries, or exits with the fault as its last line."""
    try:
        build = _Build(Path(folder))
    except OSError as error:
        sys.exit(f"it does not load ({error})")
    generator = random.Random(0)
    vector = [generator.uniform(-1, 1) for _ in range(_COLUMNS)]
    rows = [[generator.uniform(-1, 1) for _ in range(_COLUMNS)] for _ in range(_ROWS)]
    expected = [sum(left * right for left, right in zip(row, vector, strict=True)) for row in rows]
    names = []
    for device in *build.devices(_CPU)[:1], *build.devices(*_GPUS):
        names.append(build.call(c_char_p, "backend_dev_description", device).decode(errors="replace").strip())
        computed = build.product(device, [value for row in rows for value in row], vector)
        if not all(abs(got - wanted) < _TOLERANCE for got, wanted in zip(computed, expected, strict=True)):
            sys.exit(f"it computes wrongly on {names[-1]}")
    has_rpc = bool(build.call(_Handle, "backend_reg_by_name", b"RPC"))
    Path(folder, "proof.json").write_text(json.dumps({"gpus": names[1:], "rpc": has_rpc}))


def _open(folder: Path, name: str) -> ctypes.CDLL:
    for file in f"lib{name}.so", f"lib{name}.dylib", f"{name}.dll", f"lib{name}.dll":
        if (folder / file).exists():
            return ctypes.CDLL(str(folder / file), winmode=0)
    raise OSError(f"it lacks the {name} library")


def _floats(values: list[float]) -> "ctypes.Array[c_float]":
    return (c_float * len(values))(*values)
