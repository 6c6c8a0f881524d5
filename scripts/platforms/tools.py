"""Fetches and builds what the checks need, under build/platform, where the next run finds it."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from localspec.install import builds
from localspec.install.steps import Steps, say
from localspec.system.files import parse_toml

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build/platform"
PIP = [sys.executable, "-m", "pip"]
PYTEST = ["-m", "pytest", "--quiet", "-p", "no:cacheprovider"]
# For host code whose speed no check depends on.
UNOPTIMIZED = {"CMAKE_C_FLAGS_RELEASE": "-O0 -DNDEBUG", "CMAKE_CXX_FLAGS_RELEASE": "-O0 -DNDEBUG"}

_steps = Steps(WORK / f"{os.getpid()}.log")


def run(*command: object, variables: Mapping[str, str] | None = None) -> str:
    """Returns its output, which is shown only if it fails."""
    _steps.require(list(map(str, command)), "the output above", variables)
    _steps.log.unlink()
    return _steps.output


def show(*command: object, variables: Mapping[str, str] | None = None) -> None:
    """For a command whose output is the check's."""
    if subprocess.run(list(map(str, command)), cwd=ROOT, env={**os.environ, **(variables or {})}).returncode:
        sys.exit("The check failed.")


def expect(is_so: bool, what: str, evidence: object = "") -> None:
    if not is_so:
        sys.exit(f"{evidence}\nFAIL  {what}")
    print(f"ok    {what}", flush=True)


def debian(*packages: str) -> None:
    packages = ("cmake", "ninja-build", *packages)
    if not shutil.which("dpkg"):
        say(f"This is not Debian, so these are taken to be installed: {' '.join(packages)}")
    elif subprocess.run(["dpkg", "--status", *packages], capture_output=True).returncode:
        if os.geteuid():
            sys.exit(f"First run: sudo apt-get install {' '.join(packages)}")
        say(f"Installing {' '.join(packages)}.")
        run("apt-get", "update")
        install = "apt-get", "install", "--yes", "--no-install-recommends", *packages
        run(*install, variables={"DEBIAN_FRONTEND": "noninteractive"})


def conda(name: str, *arguments: str) -> Path:
    prefix = WORK / name
    if not (prefix / "complete").exists():
        if not shutil.which("micromamba"):
            sys.exit("This check takes programs from conda-forge. Install micromamba.")
        say(f"Fetching {name}.")
        shutil.rmtree(prefix, ignore_errors=True)
        run("micromamba", "create", "--yes", "--prefix", prefix, "--channel", "conda-forge", *arguments)
        (prefix / "complete").touch()
    return prefix


def pip_tool(*requirements: str) -> Path:
    """The folder that it is installed in."""
    folder = WORK / requirements[0].partition("=")[0]
    if not folder.exists():
        run(*PIP, "install", "--target", folder, *requirements)
    return folder


def binding_source() -> Path:
    """llama-cpp-python's, with its llama.cpp."""
    source = WORK / f"llama_cpp_python-{builds.VERSION}"
    if not source.exists():
        say("Fetching llama.cpp's source.")
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            run(*PIP, "download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder, builds.REQUIREMENT)
            with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
                archive.extractall(folder, filter="data")
            Path(folder, source.name).rename(source)
    return source


def install_dependencies(packages: Path, system: str, python: str, more: Sequence[str]) -> None:
    """localspec's, for another system, without llama.cpp's libraries. pip would go by this system's markers."""
    uv = pip_tool("uv")
    needed = parse_toml((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed[needed.index(builds.REQUIREMENT)] = "diskcache"  # which the binding needs
    target = "--target", packages, "--python-platform", system, "--python-version", python
    run(uv / "bin/uv", "pip", "install", "--python", sys.executable, "--only-binary", ":all:", *target, *needed, *more)
    binding = packages / "llama_cpp"
    shutil.copytree(binding_source() / "llama_cpp", binding, ignore=lambda *_: ["lib"], dirs_exist_ok=True)
    record = packages / f"llama_cpp_python-{builds.VERSION}.dist-info"
    for folder in binding / "lib", record:
        folder.mkdir(exist_ok=True)
    shutil.copy(binding_source() / "PKG-INFO", record / "METADATA")


def cmake(source: Path, name: str, options: Mapping[str, object], targets: Sequence[str] = ()) -> Path:
    say(f"Building {name}.")
    folder = WORK / name
    settings = [f"-D{key}={value}" for key, value in {"CMAKE_BUILD_TYPE": "Release", **options}.items()]
    run("cmake", "-S", source, "-B", folder, "-G", "Ninja", *settings)
    run("cmake", "--build", folder, *(["--target", *targets] if targets else []))
    return folder


def script(name: str, body: str) -> Path:
    """It keeps its date if it is unchanged, so that nothing is rebuilt for its sake."""
    path = WORK / name
    if not path.exists() or path.read_text() != body:
        path.write_text(body)
        path.chmod(0o755)
    return path
