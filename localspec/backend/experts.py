"""The experts of a mixture-of-experts model: most of its bytes, of which one token reads few."""

import ctypes
import re
from typing import Any

from localspec.backend.header import Header
from localspec.backend.native import ggml

_MATRICES = r"ffn_(up|down|gate|gate_up)_(ch|)exps"
_NAME = re.compile(rf"blk\.\d+\.{_MATRICES}")


class _Override(ctypes.Structure):
    """llama_model_tensor_buft_override."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def is_an_expert(tensor_name: str) -> bool:
    return bool(_NAME.match(tensor_name))


def expert_bytes(header: Header) -> int:
    return sum(tensor.size for name, tensor in header.tensors.items() if is_an_expert(name))


def cpu_overrides(layers: int) -> Any:
    """For llama.cpp's loader, which then keeps the first layers' experts in RAM. The list ends in a null."""
    pattern = rf"blk\.({'|'.join(map(str, range(layers)))})\.{_MATRICES}"
    return (_Override * 2)(_Override(pattern.encode(), ggml.backend_cpu_buffer_type()))
