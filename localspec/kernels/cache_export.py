"""Lets llama.cpp save and restore sequences of a cache that lies in the kernels' layout (src/cache_export.h)."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_size_t, c_void_p

from localspec.kernels.library import Session

_ENTRY_BYTES = 8


@contextmanager
def cache_exposed(session: Session, write_order: bytearray) -> Iterator[None]:
    """A save fills `write_order`, and a restore needs it back. The session's failure tells if either went wrong."""
    library = ctypes.CDLL(str(session.library.path))
    begin = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_size_t)(("localspec_begin_export", library))
    order_of = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)(("localspec_write_order", library))
    end = ctypes.CFUNCTYPE(None, c_void_p)(("localspec_end_export", library))
    export = begin(session.handle, bytes(write_order), len(write_order) // _ENTRY_BYTES)
    if not export:
        raise MemoryError
    try:
        yield
        count = c_size_t()
        address = order_of(export, ctypes.byref(count))
        write_order[:] = ctypes.string_at(address, _ENTRY_BYTES * count.value) if address else b""
    finally:
        end(export)
