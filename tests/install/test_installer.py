"""The real installer, in a new environment, on indexes in local folders. The wheels hold the llama.cpp at hand."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from localspec.backend import devices
from localspec.backend.native import llama
from localspec.install import builds, installer, machine, proof, steps
from tests.support.processes import wait_until

LIBRARIES = Path(llama.llama_cpp._lib._name).parent
NAME = f"llama_cpp_python-{builds.VERSION}"


def publish(index, name, change=lambda _, data: data):
    folder = index / name / "llama-cpp-python"
    folder.mkdir(parents=True)
    wheel = f"{NAME}-py3-none-any.whl"
    (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>')
    with zipfile.ZipFile(folder / wheel, "w") as archive:
        for path in filter(Path.is_file, LIBRARIES.iterdir()):
            if data := change(path.name, path.read_bytes()):
                archive.writestr(f"llama_cpp/lib/{path.name}", data)
        archive.writestr("llama_cpp/origin", name)
        metadata = f"Metadata-Version: 2.1\nName: llama-cpp-python\nVersion: {builds.VERSION}\n"
        archive.writestr(f"{NAME}.dist-info/METADATA", metadata)
        archive.writestr(f"{NAME}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n")
        archive.writestr(f"{NAME}.dist-info/RECORD", "")


@pytest.mark.skipif(bool(devices.gpus()), reason="this llama.cpp stands in for one that finds no GPU")
def test_it_falls_back_to_a_build_that_works_and_a_failure_keeps_the_old_one(tmp_path, monkeypatch, capsys):
    def install():
        installer.Installer(str(python), steps.Steps(tmp_path / "log")).install()

    venv.create(tmp_path / "an env", with_pip=True)
    python = tmp_path / "an env" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    index = tmp_path / "index"
    publish(index, "damaged", lambda name, data: data if "ggml-base" not in name else b"not a library")
    publish(index, "blind", lambda name, data: data if "mtmd" not in name else b"")
    publish(index, "vulkan")
    publish(index, "cpu")
    for name in [name for name in os.environ if name.startswith(("PIP_", "CMAKE_ARGS"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", (index / "empty").as_uri())
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("LOCALSPEC_WHEELS", index.as_uri())
    monkeypatch.setattr(machine, "gpu_makers", lambda: ["AMD"])
    monkeypatch.setattr(machine, "has_compiler", lambda: False)
    monkeypatch.setattr(builds, "_gpu_wheels", lambda _: ["absent", "damaged", "blind", "vulkan"])

    install()
    said = capsys.readouterr().err
    expected = ["not to be had", "does not load", "lacks the mtmd", "finds no GPU", "for the CPU", "AMD GPU will be"]
    assert sorted(expected, key=said.index) == expected
    (origin,) = (tmp_path / "an env").glob("[Ll]ib/**/llama_cpp/origin")
    assert origin.read_text() == "cpu"

    monkeypatch.setattr(builds, "_gpu_wheels", lambda _: [])
    monkeypatch.setenv("LOCALSPEC_WHEELS", (index / "empty").as_uri())
    with pytest.raises(SystemExit, match=r"no C\+\+ compiler"):
        install()
    assert origin.read_text() == "cpu"


def test_the_proof_notices_a_wrong_product():
    spoil = "proof._Build.product = lambda *_: [0.0] * 32"
    code = f"import sys; from {proof.__package__} import proof; {spoil}; proof.main(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", code, LIBRARIES], capture_output=True, text=True)
    assert (result.returncode, "computes wrongly" in result.stderr) == (1, True)


@pytest.mark.parametrize("line", ["  [30/120] Building CXX object", "[ 25%] Building CXX object"])
def test_a_long_step_shows_how_far_it_has_got_and_can_be_cut_short(tmp_path, monkeypatch, capsys, line):
    def ends_soon(process):
        wait_until(lambda: line in (tmp_path / "log").read_text())
        return process.poll() is not None

    monkeypatch.setattr(steps, "_ends_soon", ends_soon)
    command = [sys.executable, "-u", "-c", f"import time; print({line!r}); time.sleep(1000)"]
    assert not steps.Steps(tmp_path / "log").run(command, max_seconds=-1)
    assert "25% compiled" in capsys.readouterr().err
