"""Builds llama.cpp's Vulkan backend as a module, and runs the GPU tests on Mesa's software device."""

import sys
from pathlib import Path

from localspec.install import builds
from scripts.platforms import tools

SHOWN = (
    "on a real GPU backend: full and partial offload, experts on the CPU, a draft model, four kinds of head, trees, "
    "rewinding and the memory fit, with every token the target's choice within measured rounding."
)
NOT_SHOWN = "speed, any real GPU or driver, shaders for matrix cores, and running out of a GPU's memory."


def check(tests: list[str]) -> None:
    variables = software_device()
    # Without a device the tests would be skipped.
    finding = "from localspec.backend import devices; print([gpu.description for gpu in devices.gpus()])"
    found = tools.run(sys.executable, "-c", finding, variables=variables)
    tools.expect("llvmpipe" in found, "llama.cpp finds the software device", found)
    tools.show(sys.executable, *tools.PYTEST, *(tests or ["tests/backend/test_gpu.py"]), variables=variables)


def software_device() -> dict[str, str]:
    """The variables with which any llama.cpp of our version, llama-server too, has that device as its GPU."""
    tools.debian("glslc")
    # Debian 12's Vulkan headers and Mesa are from 2022, and llama.cpp follows the latest.
    mesa = tools.conda("vulkan-tools", "mesa-lavapipe", "libvulkan-headers", "libvulkan-loader", "spirv-headers")
    # Mesa optimizes the shaders as it loads them.
    glslc = tools.script("glslc", '#!/bin/sh\nexec glslc "$@" -O0\n')
    options = {**builds.VULKAN, **tools.UNOPTIMIZED, "GGML_BACKEND_DL": "ON", "GGML_NATIVE": "OFF"}
    options |= {"CMAKE_PREFIX_PATH": mesa, "Vulkan_GLSLC_EXECUTABLE": glslc}
    folder = tools.cmake(tools.binding_source(), "vulkan", options, ["ggml-vulkan"])
    return {
        "GGML_BACKEND_PATH": str(folder / "bin/libggml-vulkan.so"),
        "GGML_VK_VISIBLE_DEVICES": "0",  # llama.cpp passes over a software device unless it is named
        "VK_DRIVER_FILES": str(next(Path(mesa, "share/vulkan/icd.d").glob("lvp_icd*.json"))),
        "MESA_SHADER_CACHE_DIR": str(tools.WORK / "vulkan-shaders"),
    }
