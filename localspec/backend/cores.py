"""Tells a CPU's performance cores from its efficiency cores, on which a thread would keep the others waiting."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_DEVICES = Path("/sys/devices")


def performance_cores() -> int | None:
    """None where there is one kind, or where the system is not asked: on Windows llama.cpp takes all cores too."""
    return (_of_apple() if psutil.MACOS else _of_intel()) or None


def _of_apple() -> int:
    """The levels are numbered from the fastest. Some chips have two that are not for efficiency."""
    cores = 0
    for level in range(_number("hw.nperflevels")):
        name = _sysctl(f"hw.perflevel{level}.name")
        if level == 0 or (name and not name.startswith(b"Efficiency")):
            cores += _number(f"hw.perflevel{level}.physicalcpu")
    return cores


def _number(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _sysctl(name: str) -> bytes:
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _of_intel() -> int:
    """Of those that this process may use. Linux has cpu_core only on a hybrid CPU."""
    if not hasattr(os, "sched_getaffinity"):
        return 0
    try:
        threads = os.sched_getaffinity(0).intersection(_cpu_list((_DEVICES / "cpu_core/cpus").read_text()))
        return len({(_DEVICES / f"system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in threads})
    except (OSError, ValueError):
        return 0


def _cpu_list(text: str) -> Iterator[int]:
    """As in "0-3,8"."""
    for span in text.split(","):
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1)
