"""Makes and updates the checkout's own Python environment, in .venv. Standard library only."""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

_COMPILERS = ("c++", "g++", "clang++")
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
        if os.name != "nt" and not any(shutil.which(name) for name in (os.environ.get("CXX", ""), *_COMPILERS)):
            sys.exit("No C++ compiler was found. Install g++ or clang (on macOS: xcode-select --install).")
        _say("Setting up .venv. The first build compiles llama.cpp and takes about 5 to 10 minutes.")
        _run([sys.executable, "-m", "venv", "--clear", str(VENV)], "Python's venv module (Debian: python3-venv)")
    else:
        _say("Updating .venv, which takes about a minute.")
    _run(
        [str(PYTHON), "-m", "pip", "install", "--editable", ".[dev]" if dev else "."], "the network and free disk space"
    )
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


def _fingerprint() -> str:
    """Of all that an install depends on. Python sources are read in place and need none."""
    digest = hashlib.sha256(os.fsencode(ROOT))
    for path in ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sorted((ROOT / "localspec/kernels/src").iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _run(command: list[str], check: str) -> None:
    environment = {"CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count() or 1), **os.environ}
    # Image support is slow to compile and is not used.
    environment["CMAKE_ARGS"] = f"-DLLAVA_BUILD=OFF {os.environ.get('CMAKE_ARGS', '')}"
    log, start = ROOT / "build" / "setup.log", time.monotonic()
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
                    _say(f"  still building, {(time.monotonic() - start) / 60:.1f} minutes so far")
    except KeyboardInterrupt:
        sys.exit("Set-up was interrupted. Run the command again to start it over.")
    except OSError as error:
        sys.exit(f"Set-up failed: {error}. Check that {ROOT} is writable and its disk is not full.")
    if process.returncode:
        _say("\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]))
        sys.exit(f"Set-up failed. Check {check}; the whole log is {log}.")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
