"""ggml's CPU buffers, once we have changed how they are cleared."""

import ctypes
import sys
from ctypes import c_size_t, c_uint8, c_void_p

import numpy as np
import psutil
import pytest

from localspec.backend.native import ggml, llama
from localspec.backend.placement import kernel_library
from tests.support.contexts import needs_kernels

pytestmark = [needs_kernels, pytest.mark.skipif(sys.platform != "linux", reason="only Linux's are changed")]
SIZE = (128 << 20) + 100


def call(name, *signature):
    return ctypes.CFUNCTYPE(*signature)((f"ggml_backend_{name}", llama.llama_cpp._lib))


def test_another_ggmls_table_is_not_touched(monkeypatch):
    monkeypatch.setattr(ggml, "version", lambda: b"0.9.4")
    monkeypatch.delattr(kernel_library(), "_zero_lazily")
    assert not kernel_library().zero_lazily(ggml.backend_cpu_buffer_type())


def test_clearing_sets_every_byte_and_zeros_take_no_memory():
    for _ in range(2):
        assert kernel_library().zero_lazily(ggml.backend_cpu_buffer_type())
    buffer = call("buft_alloc_buffer", c_void_p, c_void_p, c_size_t)(ggml.backend_cpu_buffer_type(), SIZE)
    data = np.ctypeslib.as_array(call("buffer_get_base", ctypes.POINTER(c_uint8), c_void_p)(buffer), (SIZE,))
    resident = []
    for value in 7, 0:
        call("buffer_clear", None, c_void_p, c_uint8)(buffer, value)
        resident.append(psutil.Process().memory_info().rss)
        assert data.min() == data.max() == value
    call("buffer_free", None, c_void_p)(buffer)
    assert resident[0] - resident[1] > 0.9 * SIZE
