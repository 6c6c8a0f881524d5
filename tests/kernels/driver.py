"""Runs a graph's operations in driver.cpp, in another process."""

import ctypes
import math
import struct
import subprocess
from ctypes import c_char, c_int32, c_int64, c_size_t, c_void_p

import numpy as np

from localspec.backend.placement import kernel_library
from localspec.kernels.graph import Graph


class Tensor(ctypes.Structure):
    """As in ggml_abi.h."""

    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op_and_params", c_int32 * 17),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
    )


class DrivenGraph(Graph):
    """The driver ends, which fails the test, if the kernels leave an operation to ggml."""

    def __init__(self, ggml, megabytes, command, threads):
        super().__init__(ggml, megabytes)
        self._driver = subprocess.Popen([*command, str(threads)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._driver.stdin.write(bytes(kernel_library().ids))
        self._sent = set()

    def __exit__(self, *_):
        self._driver.communicate()
        super().__exit__()
        assert self._driver.returncode == 0

    def compute(self, node, shape, threads=1):
        nodes = self.build(node)[1]
        size = 4 * math.prod(shape)
        tensors = [message for step in nodes for message in self._unsent(step)]
        self._driver.stdin.write(
            b"".join([numbers(len(tensors)), *tensors, numbers(len(nodes), *nodes, threads, size)])
        )
        self._driver.stdin.flush()
        return np.frombuffer(self._driver.stdout.read(size), np.float32).reshape(shape)

    def _unsent(self, address):
        if not address or address in self._sent:
            return
        self._sent.add(address)
        tensor = Tensor.from_address(address)
        for source in tensor.view_src, *tensor.src:
            yield from self._unsent(source)
        size = 0 if tensor.view_src else tensor.nb[3] * tensor.ne[3]
        yield numbers(address) + bytes(tensor) + numbers(size) + ctypes.string_at(tensor.data, size)


def numbers(*values):
    return struct.pack(f"{len(values)}q", *values)
