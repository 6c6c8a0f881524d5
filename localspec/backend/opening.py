"""Opens llama.cpp contexts, for models and for draft heads alike."""

import ctypes
from typing import Any

from localspec.backend import devices
from localspec.backend.header import not_a_text_generator
from localspec.backend.model import Weights
from localspec.backend.native import ggml, llama, logged_errors
from localspec.backend.placement import Placement, kernel_library
from localspec.errors import ModelError, PassError
from localspec.kernels.library import Session
from localspec.system.interrupts import interrupts_deferred

# The most tokens in one pass, which bounds the wait for a cancel. Our kernels gain nothing from more.
_BATCH_ON_OUR_KERNELS = 128
_BATCH_ON_STOCK = 512
# What llama_decode returns.
_NO_FREE_CELL = 1
_FAILED_ALLOCATION = -2


def batch_size(placement: Placement, context_size: int) -> int:
    return min(context_size, _BATCH_ON_OUR_KERNELS if placement.isa and not placement.offload else _BATCH_ON_STOCK)


def open_session(placement: Placement, threads: devices.ThreadPool, *, are_mapped: bool = True) -> Session | None:
    """Of our kernels, if they are to run."""
    if not placement.isa:
        return None
    devices.remove_blas()
    kernel_library().zero_lazily(ggml.backend_cpu_buffer_type())
    session = Session(kernel_library(), placement.isa, threads.size, weights_are_mapped=are_mapped)
    if placement.offload:
        session.share_with_gpu()
    return session


def context_parameters(placement: Placement, size: int, threads: devices.ThreadPool, session: Session | None) -> Any:
    params = llama.llama_context_default_params()
    params.n_ctx = size
    params.n_batch = params.n_ubatch = batch_size(placement, size)
    params.n_threads = params.n_threads_batch = threads.size
    params.op_offload = bool(placement.offload)
    params.no_perf = True
    if session:
        params.cb_eval = ctypes.cast(session.library.visit, llama.ggml_backend_sched_eval_callback)
        params.cb_eval_user_data = session.handle
        if not placement.offload:
            params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    return params


def open_context(weights: Weights, params: Any, threads: devices.ThreadPool) -> int:
    logged_errors()
    with interrupts_deferred():
        handle: int = llama.llama_init_from_model(weights.handle, params)
    if not handle:
        why = logged_errors()
        way_out = "Use --cache-type f16." if "cache type" in why or "quantized" in why else "Lower --ctx-size."
        raise ModelError(f"No context of {params.n_ctx:,} tokens can be made for {weights.path} ({why}). {way_out}")
    if not (params.embeddings or llama.llama_get_memory(handle)):
        llama.llama_free(handle)
        raise not_a_text_generator(weights.path, "an embedding model")
    threads.attach_to(handle)
    weights.adapters.apply_to(handle)
    return handle


def check_pass(weights: Weights, session: Session | None, status: int) -> None:
    if session and (failure := session.take_failure()):
        raise PassError(f"{weights.path} failed to run: {failure}. If this repeats, try --kernel off.")
    if status:
        is_memory = status in (_NO_FREE_CELL, _FAILED_ALLOCATION)
        way_out = "Lower --ctx-size or --gpu-layers." if is_memory else "LOCALSPEC_DEBUG=1 shows llama.cpp's log."
        raise PassError(f"{weights.path} failed to run ({logged_errors()}). {way_out}")
