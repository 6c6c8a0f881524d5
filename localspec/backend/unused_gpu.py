"""Notices a GPU that llama.cpp does not use."""

import os

from localspec.backend import devices
from localspec.backend.native import ggml, reinstall_command
from localspec.install import machine

# ggml's names for the backends that can drive each maker's GPUs.
_BACKENDS = {"Apple": ("MTL",), "NVIDIA": ("CUDA", "Vulkan"), "AMD": ("ROCm", "Vulkan"), "Intel": ("SYCL", "Vulkan")}
# With these a user hides every GPU on purpose.
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")


def unused_gpu() -> str | None:
    """Why this machine's GPU is out of llama.cpp's reach, and the command that mends it."""
    if devices.gpus() or any(os.environ.get(name) in ("", "-1") for name in _HIDING):
        return None
    if not (makers := machine.gpu_makers()):
        return None
    start = f"The {makers[0]} GPU is unused, so models run on the CPU"
    if built := [name for name in _BACKENDS[makers[0]] if ggml.backend_reg_by_name(name.encode())]:
        return (
            f"{start}: {built[0]} finds no device. Install or update the GPU's driver, then run: {reinstall_command()}"
        )
    return f"{start}: this llama.cpp was not built for it. To use it, run: {reinstall_command()}"
