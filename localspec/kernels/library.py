"""Loads the compiled kernels (src/exports.cpp)."""

import ctypes
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int32, c_int64, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec import kernels
from localspec.kernels.ggml import Ggml

# In the order of `OpIds` in src/ggml_abi.h.
_OPS = (
    *("NONE", "CUSTOM", "MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT", "SET_ROWS", "VIEW", "RESHAPE", "PERMUTE"),
    *("ADD", "MUL", "RMS_NORM", "ROPE", "GLU"),
    *("TRANSPOSE", "GET_ROWS", "CPY", "CONCAT", "SSM_CONV", "GATED_DELTA_NET", "SCALE"),
)
# The one whose ggml-backend-impl.h src/buffers.cpp follows. LLAMA_CPP_LIB_PATH can load another.
_GGML_VERSION = b"1.0.0"


class KernelsUnavailableError(Exception):
    """Says why the kernels cannot be used."""


def built_library() -> Path:
    # An editable install keeps compiled files in a second folder of the package.
    for folder in kernels.__path__:
        for suffix in ".so", ".dll":
            if (path := Path(folder, f"localspec_kernels{suffix}")).exists():
                return path
    raise KernelsUnavailableError("they were not built; reinstall localspec with a C++17 compiler")


class Library:
    def __init__(self, path: Path, ggml: Ggml) -> None:
        try:
            library = ctypes.CDLL(str(path))
            ops = ggml.op_ids
            types = ggml.type_ids
        except (OSError, AttributeError) as error:
            raise KernelsUnavailableError(f"they cannot be loaded ({error}); reinstall localspec") from error

        def bind(name: str, *signature: Any) -> Any:
            return ctypes.CFUNCTYPE(*signature)((f"localspec_{name}", library))

        self.path = path
        self.ggml = ggml
        self.visit = bind("visit", c_bool, c_void_p, c_bool, c_void_p)
        self.can_run = bind("can_run", c_bool, c_char_p)
        self.open = bind("open", c_void_p, c_char_p, c_void_p, c_int, c_bool)
        self.share_with_gpu = bind("share_with_gpu", None, c_void_p, c_void_p)
        self._zero_lazily = bind("zero_lazily", None, c_void_p)
        self.set_shortlist = bind("set_shortlist", None, c_void_p, c_int64, c_void_p, c_int64)
        self.write_out_states = bind("write_out_states", None, c_void_p, c_int)
        self.release_snapshots = bind("release_snapshots", None, c_void_p)
        self.repacked_matrices = bind("repacked_matrices", c_int, c_void_p)
        self.close = bind("close", None, c_void_p)
        self.take_failure = bind("take_failure", c_char_p, c_void_p)
        self.left_to_ggml = bind("left_to_ggml", c_char_p, c_void_p, c_int)
        self.abi_matches = bind("abi_matches", c_bool, *[c_void_p] * 6, c_int64)
        self.formats = _names(bind("format_name", c_char_p, c_int))
        ids = [ops[name] for name in _OPS] + [types[name] for name in self.formats]
        self.ids = (c_int32 * len(ids))(*ids)

    def zero_lazily(self, buffer_type: int) -> bool:
        """Returns whether it does. Nothing can test the private table that it writes to, so the version must match."""
        is_known = hasattr(self.ggml, "version") and self.ggml.version() == _GGML_VERSION
        if is_known:
            self._zero_lazily(buffer_type)
        return is_known


class Session:
    """The kernels' state for one context: repacked weights and the order of its cache."""

    def __init__(self, library: Library, isa: str, threads: int, *, weights_are_mapped: bool = False) -> None:
        self.library = library
        self.isa = isa
        self.handle: int | None = library.open(isa.encode(), library.ids, threads, weights_are_mapped)
        if not self.handle:
            raise KernelsUnavailableError(f"this CPU or this build has no {isa}")

    def share_with_gpu(self) -> None:
        """From now on, takes only the products that llama.cpp gives to the CPU."""
        self.library.share_with_gpu(self.handle, ctypes.cast(self.library.ggml.backend_buffer_is_host, c_void_p))

    @contextmanager
    def shortlisted(self, rows: int, groups: NDArray[np.int32]) -> Iterator[None]:
        """Of a quantized matrix with that many rows, only stripes with these groups of 16 count. Others give -inf."""
        self.library.set_shortlist(self.handle, rows, groups.ctypes.data, len(groups))
        try:
            yield
        finally:
            self.library.set_shortlist(self.handle, 0, None, 0)

    @contextmanager
    def states_written_out(self, rollback: int) -> Iterator[None]:
        """Lets llama.cpp read the recurrent states, as they are now and as they were that many tokens ago."""
        for slot in {0, rollback}:
            self.library.write_out_states(self.handle, slot)
        yield
        self.library.release_snapshots(self.handle)

    def repacked_matrices(self) -> int:
        return int(self.library.repacked_matrices(self.handle))

    def take_failure(self) -> str:
        """Why the last pass's results cannot be used, or nothing. The next pass starts afresh."""
        return (self.library.take_failure(self.handle) or b"").decode()

    def left_to_ggml(self) -> list[str]:
        """The products, by weight name, and attention that ran on llama.cpp's kernels so far."""
        return _names(partial(self.library.left_to_ggml, self.handle))

    def close(self) -> None:
        self.library.close(self.handle)
        self.handle = None


def _names(name_at: Callable[[int], bytes]) -> list[str]:
    return [name.decode(errors="replace") for name in itertools.takewhile(bool, map(name_at, itertools.count()))]
