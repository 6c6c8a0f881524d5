"""Compiles and links ggml with CUDA as the installer would, and runs it where there is no driver."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from localspec.backend.native import llama
from localspec.install import builds
from scripts.platforms import tools
from tests.support.tiny_models import write_model

SHOWN = (
    "llama.cpp's CUDA backend compiles and links with the installer's options; without a driver it loads, the "
    "installer's proof finds no GPU, and chat and doctor run on the CPU with a notice."
)
NOT_SHOWN = "any code on a GPU, optimized machine code for one, CUDA 11 and 12, and the binding's own CUDA wheels."

_TARGET = "targets/x86_64-linux"
# The installer compiles for the card at hand. Without one, this is portable code for one generation, unoptimized.
_CHEAPLY = {
    **tools.UNOPTIMIZED,
    "CMAKE_CUDA_ARCHITECTURES": "75-virtual",
    "CMAKE_CUDA_FLAGS_RELEASE": "-DNDEBUG -Ofc max -Xptxas -O0",
}


def check(tests: list[str]) -> None:
    if shutil.which("nvidia-smi"):
        sys.exit("This check is for a machine without an NVIDIA driver. With one, run scripts/check-gpu.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        libraries = _libraries(folder / "lib")
        needed = tools.run("readelf", "--dynamic", libraries / "libggml-cuda.so")
        tools.expect("libcublas" in needed and "libcuda.so" not in needed, "it links to cuBLAS, not the driver", needed)
        tools.run(sys.executable, "-c", f"from localspec.install.proof import main; main({str(libraries)!r})")
        proved = json.loads((libraries / "proof.json").read_text())
        tools.expect(proved == {"gpus": [], "rpc": True}, "the proof passes on the CPU, and finds no GPU", proved)
        _check_the_notice(folder, libraries)
        if tests:
            tools.show(sys.executable, *tools.PYTEST, *tests, variables={"LLAMA_CPP_LIB_PATH": str(libraries)})


def _libraries(folder: Path) -> Path:
    """CUDA changes only ggml, so the libraries above it are this environment's."""
    tools.debian("binutils")
    toolkit = tools.conda("cuda-tools", "cuda-version=13.0", "cuda-nvcc-impl", "libcublas-dev")
    # This one header is not to be had for every version, and the library behind it is only opened at run time.
    nvml = tools.conda("cuda-nvml", "cuda-nvml-dev")
    shutil.copy2(nvml / _TARGET / "include/nvml.h", toolkit / _TARGET / "include")
    options = {**builds.cmake_options(builds.CUDA), **_CHEAPLY, "CMAKE_CUDA_COMPILER": toolkit / "bin/nvcc"}
    options["CUDAToolkit_ROOT"] = toolkit / _TARGET
    built = tools.cmake(tools.binding_source(), "cuda", options, ["ggml"]) / "bin"
    shutil.copytree(Path(llama.llama_cpp._lib._name).parent, folder, ignore=shutil.ignore_patterns("libggml*"))
    for path in built.glob("libggml*"):
        (folder / path.name).symlink_to(path)
    return folder


def _check_the_notice(folder: Path, libraries: Path) -> None:
    # This machine has no card, so a failing nvidia-smi stands for one whose driver is down.
    (folder / "nvidia-smi").symlink_to(shutil.which("false"))
    variables = {"LLAMA_CPP_LIB_PATH": str(libraries), "LOCALSPEC_HOME": str(folder / "home")}
    variables["PATH"] = f"{folder}:{os.environ['PATH']}"
    model = write_model(folder / "model.gguf", script=["Hello", "!"])

    def localspec(*arguments: object) -> "subprocess.CompletedProcess[str]":
        command = [sys.executable, "-m", "localspec", *map(str, arguments)]
        return subprocess.run(command, env=os.environ | variables, input="", capture_output=True, text=True)

    notice = "The NVIDIA GPU is unused, so models run on the CPU: CUDA finds no device"
    chat = localspec("chat", model, "-p", "hi")
    tools.expect(chat.stdout == "Hello!\n" and notice in chat.stderr, "chat answers on the CPU, with a notice", chat)
    doctor = localspec("doctor", model)
    tools.expect(notice in doctor.stdout and "localspec.install" in doctor.stdout, "doctor gives the command", doctor)
