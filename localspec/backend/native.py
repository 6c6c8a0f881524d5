"""Loads llama.cpp, and keeps its log out of the user's terminal."""

import ctypes
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from localspec.errors import ModelError
from localspec.kernels.ggml import Ggml

try:
    import llama_cpp as llama
except (ImportError, OSError, RuntimeError) as error:
    raise ModelError(f"llama.cpp cannot be loaded ({error}). Reinstall llama-cpp-python.") from error

__all__ = ["ggml", "interrupts_deferred", "llama", "logged_errors"]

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


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Holds Ctrl-C back during a native call that logs: raised in the log callback, it would be lost."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        handler(*caught[0])


def _ggml_libraries() -> list[ctypes.CDLL]:
    # Elsewhere a library's handle also finds its dependencies' functions; on Windows each must be opened.
    main = llama.llama_cpp._lib
    folder = Path(main._name).parent
    return [main, *(ctypes.CDLL(str(path)) for path in folder.glob("ggml*.dll"))]


_log_callback = llama.llama_log_callback(_log)
llama.llama_log_set(_log_callback, None)
llama.llama_backend_init()
ggml = Ggml(_ggml_libraries())
