"""Copies a sequence's state out of llama.cpp and back, also where our kernels hold the cache in their own layout."""

import ctypes
from contextlib import nullcontext
from typing import Any

from localspec.backend.native import llama
from localspec.kernels.cache_export import cache_exposed
from localspec.kernels.library import Session


def state_of(context: int, session: Session | None, sequence: int) -> tuple[bytearray, bytearray] | None:
    """With the order in which our kernels wrote its cells."""
    state = bytearray(llama.llama_state_seq_get_size(context, sequence))
    write_order = bytearray()
    with cache_exposed(session, write_order) if session else nullcontext():
        size = llama.llama_state_seq_get_data(context, _as_array(state), len(state), sequence)
    has_failed = bool(session and session.take_failure())
    return (state, write_order) if size == len(state) and not has_failed else None


def set_state(context: int, session: Session | None, sequence: int, state: bytearray, write_order: bytearray) -> bool:
    with cache_exposed(session, write_order) if session else nullcontext():
        size = llama.llama_state_seq_set_data(context, _as_array(state), len(state), sequence)
    has_failed = bool(session and session.take_failure())
    return bool(size == len(state)) and not has_failed


def _as_array(data: bytearray) -> Any:
    return (ctypes.c_uint8 * len(data)).from_buffer(data)
