"""The ggml functions that llama-cpp-python loads but does not bind."""

import ctypes
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cached_property
from typing import Any


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_P = c_void_p
# The result's type, then the arguments'.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "add": (_P, _P, _P, _P),
    "backend_alloc_ctx_tensors_from_buft": (_P, _P, _P),
    "backend_buffer_free": (None, _P),
    "backend_buffer_is_host": (c_bool, _P),
    "backend_cpu_buffer_type": (_P,),
    "backend_dev_backend_reg": (_P, _P),
    "backend_dev_by_type": (_P, c_int),
    "backend_dev_count": (c_size_t,),
    "backend_dev_description": (c_char_p, _P),
    "backend_dev_get": (_P, c_size_t),
    "backend_dev_memory": (None, _P, _P, _P),
    "backend_dev_name": (c_char_p, _P),
    "backend_dev_supports_op": (c_bool, _P, _P),
    "backend_dev_type": (c_int, _P),
    "backend_reg_by_name": (_P, c_char_p),
    "backend_reg_dev_count": (c_size_t, _P),
    "backend_reg_dev_get": (_P, _P, c_size_t),
    "backend_reg_get_proc_address": (_P, _P, c_char_p),
    "backend_tensor_set": (None, _P, _P, c_size_t, c_size_t),
    "backend_unload": (None, _P),
    "blck_size": (c_int64, c_int),
    "build_forward_expand": (None, _P, _P),
    "concat": (_P, _P, _P, _P, c_int),
    "flash_attn_ext": (_P, _P, _P, _P, _P, _P, c_float, c_float, c_float),
    "flash_attn_ext_add_sinks": (None, _P, _P),
    "free": (None, _P),
    "gated_delta_net": (_P, *[_P] * 7, c_int64),
    "geglu_split": (_P, _P, _P, _P),
    "get_data": (_P, _P),
    "get_name": (_P, _P),
    "graph_compute_with_ctx": (c_int, _P, _P, c_int),
    "graph_n_nodes": (c_int, _P),
    "graph_node": (_P, _P, c_int),
    "init": (_P, InitParams),
    "mul": (_P, _P, _P, _P),
    "mul_mat": (_P, _P, _P, _P),
    "mul_mat_id": (_P, _P, _P, _P, _P),
    "new_graph": (_P, _P),
    "new_tensor": (_P, _P, c_int, c_int, _P),
    "op_name": (c_char_p, c_int),
    "quantize_chunk": (c_size_t, c_int, _P, _P, c_int64, c_int64, c_int64, _P),
    "rms_norm": (_P, _P, _P, c_float),
    "rope_ext": (_P, _P, _P, _P, _P, *[c_int] * 3, *[c_float] * 6),
    "row_size": (c_size_t, c_int, c_int64),
    "scale": (_P, _P, _P, c_float),
    "set_name": (_P, _P, c_char_p),
    "set_rows": (_P, _P, _P, _P, _P),
    "ssm_conv": (_P, _P, _P, _P),
    "swiglu_split": (_P, _P, _P, _P),
    "threadpool_free": (None, _P),
    "threadpool_new": (_P, _P),
    "threadpool_params_init": (None, _P, c_int),
    "transpose": (_P, _P, _P),
    "type_name": (c_char_p, c_int),
    "version": (c_char_p,),
    "view_3d": (_P, _P, _P, c_int64, c_int64, c_int64, c_size_t, c_size_t, c_size_t),
}


class Ggml:
    """`ggml.mul_mat` is ggml_mul_mat, from whichever of ggml's libraries has it."""

    def __init__(self, libraries: Sequence[ctypes.CDLL]) -> None:
        self._libraries = libraries

    def __getattr__(self, name: str) -> Any:
        for library in self._libraries:
            if hasattr(library, f"ggml_{name}"):
                function = ctypes.CFUNCTYPE(*_SIGNATURES[name])((f"ggml_{name}", library))
                setattr(self, name, function)
                return function
        raise AttributeError(f"this llama.cpp has no ggml_{name}")

    # ggml does not export how many names there are, so each search stops at the last one that we need.
    @cached_property
    def op_ids(self) -> dict[str, int]:
        return _ids_up_to("GLU", self.op_name)

    @cached_property
    def type_ids(self) -> dict[str, int]:
        return _ids_up_to("mxfp4", self.type_name)


def _ids_up_to(last: str, name_of: Any) -> dict[str, int]:
    ids: dict[str, int] = {}
    for number in range(256):
        ids[(name_of(number) or b"").decode()] = number
        if last in ids:
            return ids
    raise AttributeError(f"this llama.cpp does not know {last}")
