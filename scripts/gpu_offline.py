"""Runs check-gpu from its bundle, with no network. It needs CMake, a C++17 compiler and the GPU's toolkit.

Each step takes under ten minutes. `build` exits with 75 if it needs longer, and goes on when it is run again.
Other arguments go to the offload and race steps.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from environment import ROOT, builds

CARRIED = ROOT / "carried"

_STEPS = ("build", "tests", "offload", "race")
_BUILD = ROOT / "build"
_PROGRAMS = _BUILD / "llama.cpp/bin"
_BUILT = _BUILD / "built"
_BUILD_SECONDS = 9 * 60
_TRY_AGAIN = 75
_WITHOUT = ("LLAMA_BUILD_APP", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_TESTS", "LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI")


def main() -> None:
    parser = argparse.ArgumentParser(prog="check-gpu", description=__doc__, allow_abbrev=False)
    parser.add_argument("--step", choices=_STEPS, help="default: all in turn, with no limit on time")
    options, rest = parser.parse_known_args()
    wanted = json.loads((CARRIED / "bundle.json").read_text())["python"]
    if (found := "{}.{}".format(*sys.version_info)) != wanted:
        sys.exit(f"This bundle is for Python {wanted}. Make another with: scripts/check-gpu --bundle --python {found}")
    if options.step in (None, "build"):
        _build(time.monotonic() + _BUILD_SECONDS if options.step else None)
    elif not _BUILT.exists():
        sys.exit("llama.cpp is not built yet. First run: scripts/check-gpu --step build")
    checks = ["scripts/gpu_checks.py", "--llama-server", str(_PROGRAMS / "llama-server"), *rest, "--step"]
    commands = {
        "tests": ["-m", "pytest", "--quiet", "tests/backend/test_gpu.py"],
        "offload": [*checks, "offload"],
        "race": [*checks, "race"],
    }
    failed = [step for step, command in commands.items() if options.step in (None, step) and not _python(command)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


def _build(deadline: float | None) -> None:
    """One llama.cpp serves both sides of the race."""
    if not shutil.which("cmake"):
        sys.exit("CMake was not found. Install it, and a C++17 compiler.")
    options = {"BUILD_SHARED_LIBS": "ON", "GGML_RPC": "ON", **dict.fromkeys(_WITHOUT, "OFF"), **_gpu_options()}
    flags = [*(f"-D{name}={value}" for name, value in options.items()), *shlex.split(os.environ.get("CMAKE_ARGS", ""))]
    parallel = "--parallel", os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
    release = "-DCMAKE_BUILD_TYPE=Release"
    _cmake(["-S", CARRIED / "llama.cpp", "-B", _PROGRAMS.parent, release, *flags], deadline)
    _cmake(["--build", _PROGRAMS.parent, "--target", "llama-server", *parallel], deadline)
    _cmake(["-S", ROOT, "-B", _BUILD / "kernels", release], deadline)
    _cmake(["--build", _BUILD / "kernels", *parallel], deadline)
    shutil.copy(_BUILD / "kernels/localspec_kernels.so", ROOT / "localspec/kernels")
    for library in _PROGRAMS.glob("lib*"):
        shutil.copy(library, CARRIED / "packages/llama_cpp/lib")
    # Without a GPU the tests would be skipped.
    if not _python(["-c", "from localspec.backend import devices; raise SystemExit(not devices.gpus())"]):
        sys.exit("llama.cpp was built, and finds no GPU. Check its driver and toolkit, or set CMAKE_ARGS.")
    _BUILT.touch()


def _gpu_options() -> dict[str, str]:
    if sys.platform == "darwin" or os.environ.get("CMAKE_ARGS"):
        return {}  # Metal is the default
    if shutil.which("nvcc"):
        return builds.CUDA
    if shutil.which("glslc"):
        return builds.VULKAN
    sys.exit("Neither nvcc nor glslc was found. Put one on the path, or choose a backend in CMAKE_ARGS.")


def _cmake(arguments: Sequence[object], deadline: float | None) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with subprocess.Popen(["cmake", *map(str, arguments)], preexec_fn=os.setpgrp) as process:
        try:
            process.wait(deadline and deadline - time.monotonic())
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, signal.SIGTERM)  # on which the build removes its half-written files
            print("The build is not finished. Run this step again, and it goes on.", file=sys.stderr)
            sys.exit(_TRY_AGAIN)
    if process.returncode:
        sys.exit("The build failed. Check the compiler and the GPU's toolkit.")


def _python(arguments: Sequence[str]) -> bool:
    variables = {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(CARRIED / "packages")]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's own may not suit our pytest
        "LOCALSPEC_HOME": str(_BUILD / "home"),
    }
    return not subprocess.run([sys.executable, *arguments], cwd=ROOT, env=os.environ | variables).returncode
