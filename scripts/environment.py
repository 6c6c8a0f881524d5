"""Makes and updates the checkout's own Python environment, in .venv. Standard library only."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 10):  # noqa: UP036 - this is the message for those who have an older one
    sys.exit(f"localspec needs Python 3.10 or newer, and this is {sys.version.split()[0]}.")

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# The rest of the package cannot be imported until its dependencies are installed.
sys.path.append(str(ROOT / "localspec"))
from install import builds  # noqa: E402
from install.installer import Installer  # noqa: E402
from install.steps import Steps, say  # noqa: E402

sys.path.pop()


def prepare(*, dev: bool = False) -> None:
    """Installs what is missing or out of date. Says nothing if nothing is, and never writes to stdout."""
    stamp = VENV / "localspec-stamp"
    installed = stamp.read_text() if stamp.exists() and PYTHON.exists() else ""
    wanted = _fingerprint()
    if installed == f"{wanted} dev" or (installed == wanted and not dev):
        return
    steps = Steps(ROOT / "build" / "setup.log")
    say("Updating .venv." if installed else "Setting up .venv.")
    if not installed:
        create = [sys.executable, "-m", "venv", "--clear", str(VENV)]
        steps.require(create, "Python's venv module (Debian: python3-venv)")
        stamp.write_text("begun")  # so that a second attempt keeps a llama.cpp that the first has built
    if not any(VENV.glob(f"[Ll]ib/**/site-packages/llama_cpp_python-{builds.VERSION}.dist-info")):
        # The offload tests need RPC.
        Installer(str(PYTHON), steps).install(needs_rpc=dev)
    say("Installing localspec and building its kernels, which takes about a minute.")
    project = f"{ROOT}[plots,dev]" if dev else f"{ROOT}[plots]"
    steps.require([str(PYTHON), "-m", "pip", "install", "--editable", project], "the network and free disk space")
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
    """Of all that an install depends on. Python sources are read in place, but the install lists their paths."""
    digest = hashlib.sha256(os.fsencode(ROOT))
    for path in sorted((ROOT / "localspec").rglob("*.py")):
        digest.update(os.fsencode(path))
    for path in ROOT / "pyproject.toml", ROOT / "CMakeLists.txt", *sorted((ROOT / "localspec/kernels/src").iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()
