"""Compiles our kernels for Apple silicon, and tests what can be tested of a Mac without one."""

import re
import struct
import sys
from pathlib import Path

from scripts.platforms import tools

SHOWN = (
    "the kernels compile and link for Arm macOS with NEON and every export; the NEON kernels pass their tests under "
    "emulation, built for Linux; placement and exit behave rightly on recorded figures of a Mac's memory."
)
NOT_SHOWN = "anything running on macOS, Apple's compiler, Metal itself, and speed."

_MACH_O_64 = 0xFEEDFACF
_ARM64 = 0x0100000C
_MAC_TESTS = ["tests/backend/test_laptops.py", "tests/install/test_choosing.py"]


def check(tests: list[str]) -> None:
    tools.debian("g++-aarch64-linux-gnu", "qemu-user")
    library = _kernels().read_bytes()
    tools.expect(struct.unpack_from("<II", library) == (_MACH_O_64, _ARM64), "the kernels link as Mach-O for arm64")
    tools.expect(b"hw.optional.arm.FEAT_DotProd" in library, "they have NEON, and ask macOS whether it may run")
    loader = (tools.ROOT / "localspec/kernels/library.py").read_text()
    names = re.findall(r'bind\("(\w+)"', loader)
    missing = [name for name in names if f"\0_localspec_{name}\0".encode() not in library]
    tools.expect(bool(names) and not missing, f"they have the {len(names)} functions that Python binds", missing)
    if not tests:
        tools.show(sys.executable, *tools.PYTEST, "tests/kernels", "-k", "qemu")
        tools.show(sys.executable, *tools.PYTEST, "tests/features/test_python_api.py", "-k", "mac")
    tools.show(sys.executable, *tools.PYTEST, *(tests or _MAC_TESTS))


def _kernels() -> Path:
    """Zig carries a clang, a linker and the headers of macOS's C library."""
    zig = tools.pip_tool("ziglang==0.14.1")
    command = f'"{zig}/ziglang/zig" c++ -target aarch64-macos.12.0'
    # Zig names CPUs in its own way, and every Apple CPU has what -march asks for. It links no bundles.
    cases = '-march=*) ;; -bundle) set -- "$@" -shared ;; *) set -- "$@" "$word" ;;'
    translate = f'for word; do shift; case "$word" in {cases} esac; done'
    cache = f'export ZIG_GLOBAL_CACHE_DIR="{tools.WORK}/zig-cache"'
    compiler = tools.script("zig-c++", f'#!/bin/sh\n{cache}\n{translate}\nexec {command} "$@"\n')
    options = {"CMAKE_SYSTEM_NAME": "Darwin", "CMAKE_SYSTEM_PROCESSOR": "arm64", "CMAKE_CXX_COMPILER": compiler}
    options["CMAKE_INSTALL_NAME_TOOL"] = "true"  # CMake insists on one, which only installing would use
    return tools.cmake(tools.ROOT, "macos-kernels", options) / "localspec_kernels.so"
