"""Makes and updates the checkout's own Python environment, in .venv. Standard library only."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

_COMPILERS = ("c++", "g++", "clang++")
# llama-cpp-python's makers publish these builds themselves.
_WHEELS = "https://abetlen.github.io/llama-cpp-python/whl"
_CUDA_WHEELS = ((13, 2), (13, 0), (12, 5), (12, 4), (12, 3), (12, 2), (12, 1), (11, 8))
_PIP = [str(PYTHON), "-m", "pip"]
_PROGRESS_SECONDS = 30
_LOG_LINES_SHOWN = 25


def prepare(*, dev: bool = False) -> None:
    """Installs what is missing or out of date. Says nothing if nothing is, and never writes to stdout."""
    if sys.version_info < (3, 10):  # noqa: UP036 - this is the message for those who have an older one
        sys.exit(f"localspec needs Python 3.10 or newer, and this is {sys.version.split()[0]}.")
    stamp = VENV / "localspec-stamp"
    installed = stamp.read_text() if stamp.exists() and PYTHON.exists() else ""
    wanted = _fingerprint()
    if installed == f"{wanted} dev" or (installed == wanted and not dev):
        return
    if not installed:
        _say("Setting up .venv.")
        _run([sys.executable, "-m", "venv", "--clear", str(VENV)], "Python's venv module (Debian: python3-venv)")
        _install_llama_cpp()
        _say("Installing localspec and building its kernels, which takes about a minute.")
    else:
        _say("Updating .venv, which takes about a minute.")
    _run([*_PIP, "install", "--editable", ".[plots,dev]" if dev else ".[plots]"], "the network and free disk space")
    stamp.write_text(f"{wanted} dev" if dev else wanted)


def hand_over(program: str, *arguments: str) -> None:
    """Runs one of the environment's programs in place of this one, so that signals and the exit code are its own."""
    command = [str(PYTHON.with_stem(program)), *arguments]
    if os.name != "nt":
        os.execv(command[0], command)
    process = subprocess.Popen(command)
    while True:
        try:
            sys.exit(process.wait())
        except KeyboardInterrupt:
            continue  # the child gets it too


def _install_llama_cpp() -> None:
    """A prebuilt wheel for the GPU if there is one that works, and a build from source otherwise."""
    (pinned,) = re.findall(r"llama-cpp-python==[\d.]+", (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    build = _gpu_build()
    flags = ""
    if build and not os.environ.get("CMAKE_ARGS"):
        _say(f"Fetching llama.cpp's prebuilt {build} wheel.")
        fetch = [*_PIP, "install", "--no-deps", "--only-binary", ":all:", "--index-url", f"{_WHEELS}/{build}", pinned]
        # A CUDA wheel loads only if the CUDA runtime is installed too.
        prove = [str(PYTHON), "-c", "import llama_cpp; raise SystemExit(not llama_cpp.llama_supports_gpu_offload())"]
        if _run(fetch) and _run([*_PIP, "install", pinned]) and _run(prove):
            return
        _run([*_PIP, "uninstall", "--yes", "llama-cpp-python"])
        _say("That wheel is not to be had, or does not run here.")
        if build != "metal" and shutil.which("nvcc"):
            flags = "-DGGML_CUDA=ON"
        elif build != "metal":
            _say(
                "The NVIDIA GPU will be unused, since the CUDA toolkit (nvcc) is missing. `localspec doctor` says more."
            )
    if os.name != "nt" and not any(shutil.which(name) for name in (os.environ.get("CXX", ""), *_COMPILERS)):
        sys.exit("No C++ compiler was found. Install g++ or clang (on macOS: xcode-select --install).")
    _say(f"Compiling llama.cpp, which takes {'up to an hour for CUDA' if flags else 'about 5 to 10 minutes'}.")
    # pip would reuse a wheel that it built with other flags.
    fresh = ["--no-cache-dir"] if flags or os.environ.get("CMAKE_ARGS") else []
    _run([*_PIP, "install", *fresh, pinned], "the compiler, the network and free disk space", flags)


def _gpu_build() -> "str | None":
    """The name of the prebuilt wheel that suits this machine's GPU."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return "metal"
    try:
        report = subprocess.run(["nvidia-smi"], capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"CUDA (?:UMD )?Version: *(\d+)\.(\d+)", report)
    newest = (int(found[1]), int(found[2])) if found else (0, 0)
    return next((f"cu{major}{minor}" for major, minor in _CUDA_WHEELS if (major, minor) <= newest), None)


def _fingerprint() -> str:
    """Of all that an install depends on. Python sources are read in place, but the install lists their paths."""
    digest = hashlib.sha256(os.fsencode(ROOT))
    for path in sorted((ROOT / "localspec").rglob("*.py")):
        digest.update(os.fsencode(path))
    for path in ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sorted((ROOT / "localspec/kernels/src").iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _run(command: "list[str]", check: "str | None" = None, flags: str = "") -> bool:
    """Says whether it worked. With `check`, the things to check, a failure ends the set-up."""
    environment = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 1), **os.environ}
    # Image support is slow to compile and is not used.
    environment["CMAKE_ARGS"] = f"-DLLAVA_BUILD=OFF -DGGML_RPC=ON {flags} {os.environ.get('CMAKE_ARGS', '')}"
    log = ROOT / "build" / "setup.log"
    start = time.monotonic()
    try:
        log.parent.mkdir(exist_ok=True)
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            ) as process,
        ):
            while process.poll() is None:
                try:
                    process.wait(_PROGRESS_SECONDS)
                except subprocess.TimeoutExpired:
                    _say(f"  still working, {(time.monotonic() - start) / 60:.1f} minutes so far")
    except KeyboardInterrupt:
        sys.exit("Set-up was interrupted. Run the command again to start it over.")
    except OSError as error:
        sys.exit(f"Set-up failed: {error}. Check that {ROOT} is writable and its disk is not full.")
    if process.returncode and check:
        _say("\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]))
        sys.exit(f"Set-up failed. Check {check}; the whole log is {log}.")
    return not process.returncode


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
