import shutil
import subprocess
from pathlib import Path

import pytest

from localspec.backend.native import ggml
from localspec.backend.placement import kernel_library
from localspec.kernels.library import Library, Session
from tests.conftest import ROOT


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """The kernels as clang builds them, with AVX-512 replaced by SIMDe's portable code."""
    if not (Path("/usr/include/simde").exists() and shutil.which("clang++") and shutil.which("cmake")):
        pytest.skip("emulating AVX-512 needs clang, cmake and the SIMDe headers")
    build = tmp_path_factory.mktemp("emulated")
    options = ["-DLOCALSPEC_EMULATE=ON", "-DCMAKE_CXX_COMPILER=clang++", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"]
    subprocess.run(["cmake", "-S", ROOT, "-B", build, *options], check=True)
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)
    return Library(build / "localspec_kernels.so", ggml)


@pytest.fixture(params=["avx2", "avx512", "avx2 by clang", "avx512 emulated"])
def session(request):
    isa, _, variant = request.param.partition(" ")
    if not kernel_library().can_run(b"avx2" if variant else isa.encode()):
        pytest.skip(f"this CPU has no {isa}")
    session = Session(request.getfixturevalue("emulated_library") if variant else kernel_library(), isa, threads=3)
    yield session
    assert not session.failure()
    session.close()
