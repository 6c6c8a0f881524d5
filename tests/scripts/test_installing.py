import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from localspec.install import builds
from tests.conftest import ROOT
from tests.support.contexts import NATIVE, needs_kernels


def unpacked_wheel(folder, **environment):
    """Builds it as pip does for a path or a git URL."""
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, ROOT]
    subprocess.run(build, env={**os.environ, **environment}, check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def doctor(site, model):
    # Without the site module, an editable install's import hook is not set up, so the checkout is out of reach.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), *libraries])}
    command = [sys.executable, "-S", "-m", "localspec", "doctor", model, "--json", "--gpu-layers", "0"]
    return json.loads(subprocess.check_output(command, cwd=site.parent, env=environment))


@needs_kernels
def test_a_wheel_works_outside_the_checkout_with_its_kernels(tiny, tmp_path):
    site = unpacked_wheel(tmp_path, CMAKE_ARGS=f"-DLOCALSPEC_ISAS={NATIVE}")
    assert doctor(site, tiny)["available_kernels"] == [NATIVE]


@pytest.mark.parametrize("fault", [{"CXXFLAGS": "-Dlocalspec=0"}, {"CXX": "no-such-compiler"}], ids=str)
def test_if_the_kernels_do_not_compile_it_installs_without_them_and_says_so(tiny, tmp_path, fault):
    site = unpacked_wheel(tmp_path, **fault)
    assert "they were not built" in doctor(site, tiny)["rounding_caveat"]


@pytest.mark.parametrize("fault", [{"CXX": "no-such-compiler"}, {"CMAKE_ARGS": "-DLOCALSPEC_ISAS=none"}], ids=str)
def test_a_wheel_for_other_machines_fails_rather_than_lack_a_kernel(tmp_path, fault):
    with pytest.raises(subprocess.CalledProcessError):
        unpacked_wheel(tmp_path, LOCALSPEC_ALL_KERNELS="1", **fault)


@pytest.mark.skipif(os.name == "nt", reason="the stand-in programs are shell scripts")
def test_run_sets_up_only_after_a_change_keeps_stdout_clean_and_passes_arguments_on(tmp_path):
    for name in "scripts", "localspec/kernels/src", "localspec/install":
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in "pyproject.toml", "CMakeLists.txt":
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / f".venv/lib/python3/site-packages/llama_cpp_python-{builds.VERSION}.dist-info").mkdir(parents=True)
    (tmp_path / ".venv/localspec-stamp").write_text("of older sources")
    for name, body in {"python": "echo pip talks", "localspec": 'printf "%s|" "$@"; exit 7'}.items():
        (tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / ".venv/bin" / name).chmod(0o755)

    def run():
        command = [sys.executable, "-S", tmp_path / "scripts/run", "chat", "-p", "a $b 'c'"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (7, "chat|-p|a $b 'c'|")
        return result.stderr

    assert "Updating .venv" in run()
    assert run() == ""
    (tmp_path / "localspec/kernels/src/team.h").write_text("changed")
    assert "Updating .venv" in run()
