"""The hardware: GPUs, memory, cores, and the threads that run on them."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from localspec.backend import cores
from localspec.backend.native import ggml, llama
from localspec.system import forks

# enum ggml_backend_dev_type
_CPU = 0
_GPU = 1
_INTEGRATED_GPU = 2
_ACCELERATOR = 3
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
# A quota and its period, in control groups of version 2 and of version 1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
# A memory limit, the statistics, and their entry for memory in use that cannot be reclaimed. Likewise for each version.
_MEMORY_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


@dataclass(frozen=True, kw_only=True)
class Device:
    """Something that layers can be offloaded to: a GPU, or a device of an RPC worker."""

    name: str
    description: str
    free_bytes: int
    shares_ram: bool = False
    reclaims_ram: bool = False  # whether the system takes `free_bytes` from other programs if it must
    is_remote: bool = False
    handle: int = 0

    @classmethod
    def behind(cls, handle: int, *, is_remote: bool = False) -> "Device":
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        ggml.backend_dev_memory(handle, ctypes.byref(free), ctypes.byref(total))
        is_unified = ggml.backend_dev_type(handle) == _INTEGRATED_GPU or _is_apple_silicon()
        return cls(
            name=ggml.backend_dev_name(handle).decode(errors="replace"),
            description=ggml.backend_dev_description(handle).decode(errors="replace"),
            free_bytes=free.value,
            shares_ram=is_unified and not is_remote,
            reclaims_ram=_is_apple_silicon() and not is_remote,
            is_remote=is_remote,
            handle=handle,
        )


def _devices(*kinds: int) -> list[int]:
    found = (ggml.backend_dev_get(index) for index in range(ggml.backend_dev_count()))
    return [device for device in found if ggml.backend_dev_type(device) in kinds]


def gpus() -> list[Device]:
    """Those of one backend, since two backends can see the same card. Integrated ones count if they are alone."""
    found = _devices(_GPU) or _devices(_INTEGRATED_GPU)
    backend_of = ggml.backend_dev_backend_reg
    return [Device.behind(handle) for handle in found if backend_of(handle) == backend_of(found[0])]


def cpu() -> Device:
    return Device.behind(_devices(_CPU)[0])


def _is_apple_silicon() -> bool:
    return platform.system() == "Darwin" and platform.machine() == "arm64"


def free_ram() -> tuple[int, int]:
    """What can be used without swapping, and with it. Container limits count."""
    memory = psutil.virtual_memory()
    free = memory.available
    # macOS compresses other programs' memory and grows its swap on demand.
    with_swap = memory.total if psutil.MACOS else memory.available + _free_swap()
    for limit, statistics, entry in _MEMORY_FILES:
        with suppress(OSError, ValueError, KeyError):  # no container limit
            used = dict(line.split() for line in (_CONTROL_GROUPS / statistics).read_text().splitlines())[entry]
            left = int((_CONTROL_GROUPS / limit).read_text()) - int(used)
            free = min(free, left)
            with_swap = min(with_swap, left)
    return free, with_swap


def _free_swap() -> int:
    try:
        return psutil.swap_memory().free
    except (RuntimeError, OSError):  # Windows, with its performance counters off
        return 0


def usable_ram(found: Sequence[Device]) -> tuple[int, int]:
    """As `free_ram`, with what these devices can reclaim. A Mac in use has few free pages, whatever it could spare."""
    free, with_swap = free_ram()
    for device in found:
        if device.reclaims_ram:
            # The CPU's part comes on top of Metal's working set. Half of the rest is left to the system.
            beside = min(free, (with_swap - device.free_bytes) // 2)
            free = max(free, min(device.free_bytes + beside, with_swap))
    return free, with_swap


def remove_blas() -> None:
    """llama.cpp adds BLAS to every context. It would take the wide batches, and abort on our custom operations."""
    while accelerators := _devices(_ACCELERATOR):
        ggml.backend_unload(ggml.backend_dev_backend_reg(accelerators[0]))


def default_threads() -> int:
    """The physical cores that this process may use, less the efficiency cores."""
    limits = [cores.performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1]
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
        forks.claim()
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
