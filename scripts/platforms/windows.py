"""Builds llama.cpp and our kernels with MinGW, and runs Windows' Python on them under Wine."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from localspec.install import builds
from localspec.install.steps import say
from scripts.platforms import tools

SHOWN = (
    "under Wine, in a virtual environment whose path has spaces and accents: chat, serve with a client, pull, Ctrl-C, "
    "the installer's proof, and the tests listed in scripts/platforms/windows_tests.txt."
)
NOT_SHOWN = "speed, MSVC, GPUs, a real console, NTFS's locks and permissions, and the binding's own Windows wheels."

_HERE = Path(__file__).parent
_COMPILER = "x86_64-w64-mingw32-g++-posix"
_TOOLCHAIN = {"CMAKE_SYSTEM_NAME": "Windows", "CMAKE_SYSTEM_PROCESSOR": "AMD64", "CMAKE_CXX_COMPILER": _COMPILER}
_RUNTIME = ("libgcc_s_seh-1.dll", "libstdc++-6.dll", "libwinpthread-1.dll")
_PYTHON_VERSION = "3.12"
_FOLDER = tools.WORK / "windows" / "Zoë fíles 日本"
_CHECKOUT = _FOLDER / "check out"
_VENV = _FOLDER / "vénv"
_TEST_PACKAGES = ("anthropic", "grimp", "httpx", "hypothesis", "jsonschema", "ollama", "openai", "pip", "pytest")
# Wine 8 makes no symbolic links.
_NOT_UNDER_WINE = (
    "tests/hub/test_discover.py::test_every_origin_is_listed_and_runs_by_its_name_in_place",
    "tests/hub/test_discover.py::test_what_cannot_run_is_marked_with_the_reason",
)
_WINE = {
    "WINEPREFIX": str(tools.WORK / "windows" / "prefix"),
    "WINEDEBUG": "-all",
    # Python's own C runtime is the more complete, and nothing here needs .NET, a browser or a debugger.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winedbg.exe=",
    "LC_ALL": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "",
}


def check(tests: list[str]) -> None:
    listed = ["@scripts/platforms/windows_tests.txt", *(f"--deselect={test}" for test in _NOT_UNDER_WINE)]
    with _wine_environment() as python:
        _show(python, *tools.PYTEST, "-m", "not real", *(tests or listed))


@contextmanager
def _wine_environment() -> Iterator[Path]:
    """Yields the Python of a Windows environment that has this checkout installed."""
    tools.debian("wine", "wine64", "g++-mingw-w64-x86-64-posix")
    libraries = _llama_cpp()
    kernels = tools.cmake(tools.ROOT, "windows-kernels", _TOOLCHAIN) / "localspec_kernels.dll"
    try:
        packages = _virtual_environment()
        tools.install_dependencies(packages, "windows", _PYTHON_VERSION, _TEST_PACKAGES)
        for library in libraries:
            shutil.copy(library, packages / "llama_cpp/lib")
        _install_checkout(packages, kernels)
        yield _VENV / "Scripts/python.exe"
    finally:
        subprocess.run(["wineserver", "--kill"], env=os.environ | _WINE)  # only this prefix's


def _show(*command: object) -> None:
    """Through a pipe, since Python under Wine cannot take over every kind of standard stream."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", *map(str, command)], cwd=_CHECKOUT, env=os.environ | _WINE, **streams) as wine:
        while output := wine.stdout.read1():
            sys.stdout.buffer.write(output)
            sys.stdout.flush()
    if wine.returncode:
        sys.exit("The check failed.")


def _llama_cpp() -> list[Path]:
    """As the binding's Windows wheels have it: a DLL for each part, linked to each other."""
    # GCC on Windows does not align the stack for AVX.
    flags = f'-Wa,-muse-unaligned-vector-move -include "{_HERE / "mingw.h"}"'
    options = {**builds.cmake_options({}), **_TOOLCHAIN, "CMAKE_C_COMPILER": _COMPILER.replace("g++", "gcc")}
    options |= {"GGML_NATIVE": "OFF", "GGML_OPENMP": "OFF"}
    options |= {f"GGML_{feature}": "ON" for feature in ("AVX", "AVX2", "FMA", "F16C")}
    options |= {f"CMAKE_{language}_FLAGS_RELEASE": f"-O1 -DNDEBUG {flags}" for language in ("C", "CXX")}
    folder = tools.cmake(tools.binding_source(), "windows-llama", options, ["mtmd"])
    runtime = [Path(tools.run(_COMPILER, f"-print-file-name={name}").strip()) for name in _RUNTIME]
    return [*folder.rglob("*.dll"), *runtime]


def _virtual_environment() -> Path:
    """Returns its site-packages. Such an environment's python.exe only launches the real one, as users' do."""
    base = tools.conda("windows-python", "--platform", "win-64", f"python={_PYTHON_VERSION}")
    if not (_VENV / "pyvenv.cfg").exists():
        say("Setting up Wine.")
        _CHECKOUT.mkdir(parents=True, exist_ok=True)
        tools.run("winecfg", "-v", "win10", variables=_WINE)
        (base / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # Wine cannot run it, and Python does without
        shim = Path(_WINE["WINEPREFIX"], "drive_c/windows/system32/bcryptprimitives.dll")
        if not shim.exists():
            tools.run(_COMPILER, "-shared", "-static", _HERE / "process_prng.cpp", "-o", shim)
        _show(base / "python.exe", "-m", "venv", "--without-pip", f"Z:{_VENV}")
    return _VENV / "Lib/site-packages"


def _install_checkout(packages: Path, kernels: Path) -> None:
    for name in "localspec", "tests", "scripts", "docs":
        shutil.rmtree(_CHECKOUT / name, ignore_errors=True)
        shutil.copytree(tools.ROOT / name, _CHECKOUT / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(tools.ROOT / name, _CHECKOUT)
    shutil.copy(kernels, _CHECKOUT / "localspec/kernels")
    (packages / "checkout.pth").write_text(os.path.relpath(_CHECKOUT, packages))
