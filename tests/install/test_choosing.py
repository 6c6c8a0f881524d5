"""Which builds are tried on which machine, and what is said of a GPU that lies idle."""

import platform
import shutil
import sys

import pytest

from localspec.backend import devices
from localspec.backend.native import ggml, reinstall_command
from localspec.backend.unused_gpu import unused_gpu
from localspec.install import builds, machine
from tests.conftest import ROOT

VULKAN = "libvulkan.so.1"
CUDA_11 = "libcudart.so.11.0 libcublas.so.11"
CUDA_12 = "libcudart.so.12 libcublas.so.12"
CUDA_13 = "libcudart.so.13 libcublas.so.13"
ROCM = "hip-radeon" if sys.platform == "win32" else "rocm72"


@pytest.fixture
def tried(monkeypatch):
    def names(makers, installed="", driver=None, *, needs_rpc=False, compiles=False):
        def nvidia_smi(*query):
            return "" if not driver else driver[1] if query else f"| Driver Version: 570  CUDA Version: {driver[0]} |"

        monkeypatch.setattr(machine, "_nvidia_smi", nvidia_smi)
        monkeypatch.setattr(machine, "has_library", lambda name, _: name in installed.split())
        monkeypatch.setattr(machine, "has_compiler", lambda: "c++" in installed)
        monkeypatch.setattr(shutil, "which", lambda name: name in installed.split())
        return [build.name for build in builds.candidates(makers, needs_rpc=needs_rpc, compiles=compiles)]

    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    return names


@pytest.mark.parametrize(
    ("makers", "installed", "driver", "first"),
    [
        ([], f"{VULKAN} c++ glslc", None, []),
        (["Apple"], "c++", None, ["metal", "Metal"]),
        (["NVIDIA"], f"{CUDA_12} {VULKAN}", ("12.8", "8.6\n"), ["cu125", "vulkan"]),
        (["NVIDIA"], f"{CUDA_13} {CUDA_12} c++ nvcc", ("13.1", "8.9\n"), ["cu130", "cu125", "CUDA"]),
        (["NVIDIA"], f"{CUDA_13} {CUDA_12}", ("13.2", "8.6\n6.1\n"), ["cu125"]),
        (["NVIDIA"], f"{CUDA_13} {CUDA_12}", ("12.2", "8.6\n"), ["cu122"]),
        (["NVIDIA"], f"{CUDA_11} {VULKAN}", ("13.2", "12.0\n"), ["vulkan"]),
        (["NVIDIA"], CUDA_11, ("11.8", "Field compute_cap is not valid"), ["cu118"]),
        (["NVIDIA"], f"libcudart.so.13 {VULKAN}", ("13.0", "8.6\n"), ["vulkan"]),
        (["NVIDIA"], f"{CUDA_13} c++ nvcc", None, []),
        (["AMD"], f"libhipblas.so.3 {VULKAN}", None, [ROCM, "vulkan"]),
        (["Intel"], f"{VULKAN} c++ glslc", None, ["vulkan", "Vulkan"]),
        (["Intel"], "c++", None, []),
    ],
)
def test_the_gpus_builds_come_before_the_cpus(tried, makers, installed, driver, first):
    assert tried(makers, installed, driver) == [*first, "local", "cpu", "the CPU"]


def test_rpc_rules_out_the_published_wheels_and_flags_rule_out_all(tried, monkeypatch):
    assert tried(["Apple"], "c++", needs_rpc=True) == ["Metal", "local", "the CPU"]
    assert tried(["Apple"], "c++", compiles=True) == ["Metal", "the CPU"]
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_SYCL=ON")
    assert tried(["Intel"], VULKAN) == ["your CMAKE_ARGS"]


def test_the_installer_takes_the_version_that_the_package_needs():
    assert f'"{builds.REQUIREMENT}"' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's list of PCI devices")
def test_gpus_are_found_without_their_drivers(tmp_path, monkeypatch):
    cards = [("0x030000", "0x8086"), ("0x030200", "0x10de"), ("0x030000", "0x1a03"), ("0x040300", "0x1002")]
    for slot, (kind, vendor) in enumerate(cards):
        (tmp_path / str(slot)).mkdir()
        (tmp_path / str(slot) / "class").write_text(f"{kind}\n")
        (tmp_path / str(slot) / "vendor").write_text(f"{vendor}\n")
    (tmp_path / "unreadable").mkdir()
    monkeypatch.setattr(machine, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    assert machine.gpu_makers() == ["NVIDIA", "Intel"]


def test_a_mac_has_a_gpu(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert machine.gpu_makers() == ["Apple"]


@pytest.mark.parametrize("maker", ["Apple", "NVIDIA", "AMD", "Intel"])
@pytest.mark.parametrize(("is_built", "why"), [(False, "not built for it"), (True, "finds no device")])
def test_an_idle_gpu_is_named_with_the_command(monkeypatch, maker, is_built, why):
    for name in "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(devices, "gpus", list)
    monkeypatch.setattr(machine, "gpu_makers", lambda: [maker])
    monkeypatch.setattr(ggml, "backend_reg_by_name", lambda _: is_built)
    notice = unused_gpu()
    assert (f"The {maker} GPU" in notice, why in notice, notice.endswith(reinstall_command())) == (True, True, True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert unused_gpu() is None


@pytest.mark.parametrize(("used", "present"), [([], []), (["a device"], ["AMD"])])
def test_nothing_is_said_of_a_gpu_that_is_used_or_absent(monkeypatch, used, present):
    monkeypatch.setattr(devices, "gpus", lambda: used)
    monkeypatch.setattr(machine, "gpu_makers", lambda: present)
    assert unused_gpu() is None
