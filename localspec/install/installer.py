"""Tries each candidate build outside the environment, and installs the first that computes correctly."""

import json
import sys
import tempfile
import zipfile
from pathlib import Path

from . import builds, machine
from .builds import Prebuilt, Source
from .proof import ILLEGAL_INSTRUCTION
from .steps import Steps, say

_PROVE = "import sys; sys.path.append(sys.argv[1]); from install.proof import main; main(sys.argv[2])"
_PROOF_SECONDS = 300  # a driver may first compile every kernel for its card
_WHAT_A_GPU_NEEDS = {
    "Apple": "Check the network, or install a compiler with xcode-select --install",
    "NVIDIA": "It needs NVIDIA's driver, and the CUDA toolkit or Vulkan (Debian: libvulkan1)",
    "AMD": "It needs a Vulkan driver (Debian: mesa-vulkan-drivers)",
    "Intel": "It needs a Vulkan driver (Debian: mesa-vulkan-drivers)",
}


class Installer:
    def __init__(self, python: str, steps: Steps) -> None:
        self._python = python
        self._pip = [python, "-m", "pip"]
        self._steps = steps

    def install(self, *, cpu_only: bool = False, needs_rpc: bool = False, compiles: bool = False) -> None:
        """What was installed before stays until another build has passed."""
        self._steps.require([*self._pip, "--version"], "that this Python has pip (python -m ensurepip adds it)")
        makers = [] if cpu_only else machine.gpu_makers()
        for build in builds.candidates(makers, needs_rpc=needs_rpc, compiles=compiles):
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                wheel = self._fetch(build, folder) if isinstance(build, Prebuilt) else self._compile(build, folder)
                gpus = self._proved_gpus(wheel, build.uses_gpu, needs_rpc) if wheel else None
                if gpus is None:
                    continue
                replace = [*self._pip, "install", "--force-reinstall", "--no-deps", str(wheel)]
                self._steps.require(replace, "the free disk space, and that no program is using localspec")
            say(f"Installed llama.cpp for {' and '.join(gpus) or 'the CPU'}.")
            if makers and not gpus:
                say(f"The {makers[0]} GPU will be unused. {_WHAT_A_GPU_NEEDS[makers[0]]}.")
            return
        self._steps.fail("the compiler, the network and free disk space")

    def _fetch(self, build: Prebuilt, folder: Path) -> Path | None:
        command = [*self._pip, "download", "--no-deps", "--only-binary", ":all:", "--retries", "1"]
        if build.index:
            say(f"Fetching llama.cpp's prebuilt {build.name} wheel.")
            command += ["--index-url", build.index]
        if self._steps.run([*command, "--dest", str(folder), builds.REQUIREMENT]):
            return next(folder.glob("*.whl"))
        if build.index:
            say("  It is not to be had.")
        return None

    def _compile(self, build: Source, folder: Path) -> Path | None:
        if not machine.has_compiler():
            sys.exit(
                "No prebuilt llama.cpp could be used, and there is no C++ compiler. Check the network, or install "
                "g++ or clang (macOS: xcode-select --install; Windows: Visual Studio's C++ build tools)."
            )
        say(f"Compiling llama.cpp for {build.name}, which takes {build.duration}.")
        # With its cache, pip would reuse a wheel that it built with other flags.
        command = [*self._pip, "wheel", "--verbose", "--no-cache-dir", "--no-deps", "--no-binary", "llama-cpp-python"]
        command += ["--wheel-dir", str(folder), builds.REQUIREMENT]
        if self._steps.run(command, builds.build_variables(build.options)):
            return next(folder.glob("*.whl"))
        say(f"  That failed. The log is {self._steps.log}.")
        return None

    def _proved_gpus(self, wheel: Path, needs_gpu: bool, needs_rpc: bool) -> list[str] | None:
        """The GPUs that it computed on, or None if it will not do."""
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(wheel.parent)
        package = Path(__file__).parent.parent
        command = [self._python, "-I", "-c", _PROVE, str(package), str(wheel.parent / "llama_cpp/lib")]
        has_passed = self._steps.run(command, {"GGML_NO_BACKTRACE": "1"}, max_seconds=_PROOF_SECONDS)
        last_line = self._steps.output.strip().rpartition("\n")[2]
        if self._steps.exit_code in ILLEGAL_INSTRUCTION:
            fault = "it was built for another CPU"
        elif not has_passed:
            fault = last_line or f"it ended with code {self._steps.exit_code}"
        else:
            report = json.loads((wheel.parent / "llama_cpp/lib/proof.json").read_text())
            if needs_gpu and not report["gpus"]:
                fault = "it finds no GPU"
            elif needs_rpc and not report["rpc"]:
                fault = "it lacks RPC"
            else:
                return list(report["gpus"])
        say(f"  That build will not do: {fault}.")
        return None
