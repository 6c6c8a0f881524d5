"""Every build of the kernels that this machine can run."""

import functools
import platform
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from localspec.backend.native import ggml
from localspec.backend.placement import kernel_library
from localspec.data.options import INSTRUCTION_SETS
from localspec.kernels.graph import Graph
from localspec.kernels.library import Session
from tests.conftest import ROOT
from tests.kernels.driver import DrivenGraph

HERE = Path(__file__).parent
MAX_THREADS = 3
MEGABYTES = 128
STRICT = "-Wall -Wextra -Werror -Wno-unused-private-field"
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
ON_ARM = platform.machine().lower() in ("aarch64", "arm64")
OTHER_CPU, OTHER_ISA = ("x86_64", "avx2") if ON_ARM else ("aarch64", "neon")

# By build: the programs that it needs, the compiler first, then the compiler's flags and CMake's.
BUILDS = {
    "clang": (["clang++"], f"-O2 {STRICT}", []),
    "sanitized": (["g++"], f"-O1 {SANITIZERS}", []),
    "emulated": (["clang++"], f"-O1 {STRICT}", [f"-DLOCALSPEC_EMULATE={HERE}/emulation.h"]),
    "qemu": (
        [f"{OTHER_CPU}-linux-gnu-g++", f"qemu-{OTHER_CPU}"],
        "-O2 -static -pthread",
        ["-DCMAKE_SYSTEM_NAME=Linux"],
    ),
}
DRIVEN = [
    *(f"{isa} {build}" for build in ("clang", "sanitized") for isa in INSTRUCTION_SETS),
    "avxvnni emulated",
    "avx512 emulated",
    f"{OTHER_ISA} qemu",
]


def can_run(variant):
    """Whether the CPU can. A missing tool skips its tests with a reason instead."""
    isa, _, build = variant.partition(" ")
    return build == "qemu" or kernel_library().can_run(b"avx2" if build == "emulated" else isa.encode())


@pytest.fixture(scope="session")
def driver_command(tmp_path_factory):
    @functools.cache
    def built(build):
        (compiler, *runner), flags, options = BUILDS[build]
        missing = [tool for tool in ("cmake", compiler, *runner) if not shutil.which(tool)]
        if missing or (build == "emulated" and not Path("/usr/include/simde").exists()):
            pytest.skip(f"the {build} build needs {' and '.join(missing) or 'the SIMDe headers'}")
        folder = tmp_path_factory.mktemp(build)
        settings = {"LOCALSPEC_DRIVER": HERE / "driver.cpp"}
        settings |= {"CMAKE_CXX_COMPILER": compiler, "CMAKE_CXX_FLAGS": flags}
        wanted = [variant.split()[0] for variant in filter(can_run, DRIVEN) if variant.endswith(build)]
        wanted += ["avx512bf16"] if "avx512" in wanted and build != "emulated" else []
        settings["LOCALSPEC_ISAS"] = ";".join(wanted)
        options = [*options, *(f"-D{name}={value}" for name, value in settings.items())]
        steps = ["-S", ROOT, "-B", folder, *options], ["--build", folder, "--parallel", "2"]
        if any(subprocess.run(["cmake", *step]).returncode for step in steps):
            return None  # cached too, so that it is not tried for every test
        return [*runner, *(["-cpu", "max"] if runner else []), folder / "localspec_kernels"]

    return built


@pytest.fixture(params=list(filter(can_run, INSTRUCTION_SETS)))
def session(request):
    """The installed kernels, in this process."""
    with closing(Session(kernel_library(), request.param, MAX_THREADS)) as opened:
        yield opened
        assert not opened.take_failure()


@pytest.fixture(params=list(filter(can_run, [*INSTRUCTION_SETS, *DRIVEN])))
def graph(request, driver_command):
    """A graph whose `compute(node, shape, threads)` runs on our kernels alone."""
    isa, _, build = request.param.partition(" ")
    if build:
        assert driver_command(build), f"the {build} build failed"
        with DrivenGraph(ggml, MEGABYTES, [*driver_command(build), isa], MAX_THREADS) as driven:
            yield driven
        return
    with Graph(ggml, MEGABYTES) as local, closing(Session(kernel_library(), isa, MAX_THREADS)) as opened:
        local.compute = lambda node, shape, threads=1: local.run(node, shape, opened, threads)
        yield local
        assert (opened.take_failure(), opened.left_to_ggml()) == ("", [])
