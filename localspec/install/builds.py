"""The builds of llama.cpp that may suit this machine, the best first."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import machine

# As in pyproject.toml.
VERSION = "0.3.38"
REQUIREMENT = f"llama-cpp-python=={VERSION}"

# llama-cpp-python's makers publish an index for each of their builds.
_INDEXES = "https://abetlen.github.io/llama-cpp-python/whl"
# By CUDA's major version: the minor ones that have a wheel, and the compute capabilities that those are built for.
_CUDA_WHEELS = {13: ((2, 0), 7.5, 99), 12: ((5, 4, 3, 2, 1), 6.0, 99), 11: ((8,), 6.0, 8.9)}

# Without virtual memory management it does not link to the driver, so it still runs on the CPU if that is missing.
CUDA = {"GGML_CUDA": "ON", "GGML_CUDA_NO_VMM": "ON"}
VULKAN = {"GGML_VULKAN": "ON"}
# A module for each generation of CPU, of which ggml loads the best.
PORTABLE = {"GGML_NATIVE": "OFF", "GGML_BACKEND_DL": "ON", "GGML_CPU_ALL_VARIANTS": "ON"}


@dataclass(frozen=True)
class Prebuilt:
    name: str
    uses_gpu: bool
    index: str | None  # None for wherever pip looks anyway


@dataclass(frozen=True)
class Source:
    name: str
    uses_gpu: bool
    options: Mapping[str, str] = field(default_factory=dict)
    duration: str = "about 5 minutes on two cores"


def cmake_options(more: Mapping[str, str]) -> dict[str, str]:
    return {"GGML_RPC": "ON", "CMAKE_PROJECT_INCLUDE": Path(__file__).with_name("lean.cmake").as_posix(), **more}


def build_variables(more: Mapping[str, str]) -> dict[str, str]:
    """For pip. Unlike CMAKE_ARGS, which stays the user's, this takes a path with spaces."""
    return {"SKBUILD_CMAKE_DEFINE": ";".join(f"{name}={value}" for name, value in cmake_options(more).items())}


def candidates(makers: Sequence[str], *, needs_rpc: bool, compiles: bool) -> list[Prebuilt | Source]:
    """For GPUs of those makers. The binding's own wheels lack RPC."""
    if os.environ.get("CMAKE_ARGS"):
        return [Source("your CMAKE_ARGS", uses_gpu=False, duration="5 minutes to an hour")]
    takes_published = not (needs_rpc or compiles)
    builds: list[Prebuilt | Source] = []
    if takes_published:
        builds += [_published(name, uses_gpu=True) for name in _gpu_wheels(makers)]
    if machine.has_compiler():
        builds += _gpu_sources(makers)
    if not compiles:
        builds.append(Prebuilt("local", uses_gpu=False, index=None))
    if takes_published:
        builds.append(_published("cpu", uses_gpu=False))
    return [*builds, Source("the CPU", uses_gpu=False)]


def _published(name: str, *, uses_gpu: bool) -> Prebuilt:
    return Prebuilt(name, uses_gpu, f"{os.environ.get('LOCALSPEC_WHEELS', _INDEXES).rstrip('/')}/{name}")


def _gpu_wheels(makers: Sequence[str]) -> Iterator[str]:
    if "Apple" in makers:
        yield "metal"
        return
    if "NVIDIA" in makers and (driver := machine.nvidia_driver()):
        yield from _cuda_wheels(driver)
    if "AMD" in makers and machine.has_library("libhipblas.so.3", "amdhip64_7.dll"):
        yield "hip-radeon" if os.name == "nt" else "rocm72"
    if makers and _has_vulkan():
        yield "vulkan"


def _cuda_wheels(driver: machine.NvidiaDriver) -> Iterator[str]:
    """For each major version whose runtime is installed, the newest that the driver and the cards can run."""
    for major, (minors, min_capability, max_capability) in _CUDA_WHEELS.items():
        runnable = [minor for minor in minors if (major, minor) <= driver.cuda]
        if (
            runnable
            and all(min_capability <= capability <= max_capability for capability in driver.capabilities)
            and _has_cuda_runtime(major)
        ):
            yield f"cu{major}{runnable[0]}"


def _has_cuda_runtime(major: int) -> bool:
    suffix = "11.0" if major == 11 else str(major)
    has_cudart = machine.has_library(f"libcudart.so.{suffix}", f"cudart64_{suffix.replace('.', '')}.dll")
    return has_cudart and machine.has_library(f"libcublas.so.{major}", f"cublas64_{major}.dll")


def _has_vulkan() -> bool:
    return machine.has_library("libvulkan.so.1", "vulkan-1.dll")


def _gpu_sources(makers: Sequence[str]) -> Iterator[Source]:
    if "Apple" in makers:
        yield Source("Metal", uses_gpu=True)
        return
    if "NVIDIA" in makers and shutil.which("nvcc") and machine.nvidia_driver():
        yield Source("CUDA", uses_gpu=True, options=CUDA, duration="up to an hour")
    if makers and shutil.which("glslc") and _has_vulkan():
        yield Source("Vulkan", uses_gpu=True, options=VULKAN, duration="about 20 minutes on two cores")
