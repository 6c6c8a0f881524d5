"""The hardware: GPUs, cores, and the threads that run on them."""

import ctypes
import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

from localspec.backend.native import ggml, llama

# enum ggml_backend_dev_type
_GPU, _INTEGRATED_GPU, _ACCELERATOR = 1, 2, 3
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
# A quota and its period, in control groups of version 2 and of version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def _devices(*kinds: int) -> list[int]:
    found = (ggml.backend_dev_get(index) for index in range(ggml.backend_dev_count()))
    return [device for device in found if ggml.backend_dev_type(device) in kinds]


def gpu_name() -> str | None:
    gpus = _devices(_GPU, _INTEGRATED_GPU)
    return ggml.backend_dev_description(gpus[0]).decode(errors="replace") if gpus else None


def remove_blas() -> None:
    """llama.cpp adds BLAS to every context. It would take the wide batches, and abort on our custom operations."""
    while accelerators := _devices(_ACCELERATOR):
        ggml.backend_unload(ggml.backend_dev_backend_reg(accelerators[0]))


def default_threads() -> int:
    """The physical cores that this process may use."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # no container limit
            quota, period = map(int, " ".join((_CONTROL_GROUPS / name).read_text() for name in names).split())
            limits += [math.ceil(quota / period)] if quota > 0 else []
    return min(limits)


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


class ThreadPool:
    """One set of threads for the target and the draft. Without it, builds with no OpenMP start threads per token."""

    def __init__(self, size: int) -> None:
        self.size = size
        params = (ctypes.c_uint64 * 512)()  # room for a ggml_threadpool_params
        ggml.threadpool_params_init(params, size)
        self._handle = ggml.threadpool_new(params)

    def attach_to(self, context: int) -> None:
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
        signature(("llama_attach_threadpool", llama.llama_cpp._lib))(context, self._handle, self._handle)

    def close(self) -> None:
        ggml.threadpool_free(self._handle)
        self._handle = None
