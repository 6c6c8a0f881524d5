"""Loads llama.cpp, and keeps its log out of the user's terminal."""

import ctypes
import os
import shlex
import sys
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.errors import ModelError
from localspec.install.libraries import load_backends
from localspec.kernels.ggml import Ggml


def reinstall_command(*options: str) -> str:
    """What a user types to get the llama.cpp that suits this machine, images included."""
    # Quoted, a program needs an operator in PowerShell that cmd refuses.
    on_windows = f'& "{sys.executable}"' if " " in sys.executable else sys.executable
    python = on_windows if os.name == "nt" else shlex.quote(sys.executable)
    return " ".join([python, "-m", "localspec.install", *options])


def _unloadable(error: Exception) -> ModelError:
    return ModelError(f"llama.cpp cannot be loaded ({error}). Reinstall it with: {reinstall_command()}")


try:
    import llama_cpp as llama
except (ImportError, OSError, RuntimeError) as error:
    raise _unloadable(error) from error

__all__ = [
    "FloatRows",
    "get_final_states",
    "get_layer_inputs",
    "get_logits",
    "ggml",
    "llama",
    "logged_errors",
    "reinstall_command",
]

_ERROR_LEVEL = 4
_VERBOSE = bool(os.environ.get("LOCALSPEC_DEBUG"))
_errors: deque[str] = deque(maxlen=8)


def _log(level: int, text: bytes, _: object) -> None:
    if _VERBOSE:
        sys.stderr.write(text.decode(errors="replace"))
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace"))


def logged_errors() -> str:
    """What llama.cpp first complained of since the last call."""
    first = _errors[0] if _errors else "no reason given"
    _errors.clear()
    return " ".join(first.split(": ", 1)[-1].split())[:300]


class FloatRows:
    """A view of one of llama.cpp's output buffers, which moves when it grows. Only filled rows may be read."""

    def __init__(self, max_rows: int, width: int) -> None:
        self._shape = max_rows, width
        self._rows = np.empty((0, width), np.float32)
        self._address = 0

    def at(self, address: int | None) -> NDArray[np.float32]:
        if address and address != self._address:
            self._rows = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), self._shape)
            self._address = address
        return self._rows


def _giving_an_address(name: str, *more_arguments: Any) -> Any:
    """The binding's own would make a pointer object for each call."""
    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, *more_arguments)((name, llama.llama_cpp._lib))


_log_callback = llama.llama_log_callback(_log)
llama.llama_log_set(_log_callback, None)
try:
    ggml = Ggml(load_backends(llama.llama_cpp._lib))
except OSError as error:
    raise _unloadable(error) from error
_errors.clear()
llama.llama_backend_init()
get_logits = _giving_an_address("llama_get_logits")
get_final_states = _giving_an_address("llama_get_embeddings_nextn")
get_layer_inputs = _giving_an_address("llama_get_embeddings_layer_inp", ctypes.c_uint32)
