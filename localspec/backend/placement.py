"""Decides, before a model loads, where it runs and on whose kernels."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from localspec.backend.devices import Device
from localspec.backend.experts import is_an_expert
from localspec.backend.header import Header
from localspec.backend.native import ggml
from localspec.errors import InvalidInputError
from localspec.kernels.choice import choose, runnable_here
from localspec.kernels.library import KernelsUnavailableError, Library, built_library

# Our kernels cost the whole model llama.cpp's own repacking, so they must cover most of it.
_MIN_COVERED_SHARE = 0.5
_READ_IN_PLACE = ("f32", "f16", "bf16")
_BLOCK = re.compile(r"blk\.(\d{1,4})\.")


# The last layers of a model, in order, by device. The output counts as a layer, as in llama.cpp.
Offload = Sequence[tuple[Device, int]]


@dataclass(frozen=True)
class Placement:
    offload: Offload = ()
    isa: str | None = None
    why_not_our_kernels: str = ""
    cpu_expert_layers: int = 0  # the first this many keep their experts on the CPU, even if they are offloaded
    has_short_windows: bool = False  # see windows.py

    @property
    def gpu_layers(self) -> int:
        return sum(layers for _, layers in self.offload)

    @property
    def gpu(self) -> str | None:
        return " and ".join(dict.fromkeys(device.description for device, _ in self.offload)) or None


def layer_count(header: Header) -> int:
    return header.number("block_count") + 1


def second_copy_bytes(header: Header, placement: Placement) -> int:
    """For a batch of 32 tokens or more, llama.cpp sends the CPU's weights to a local GPU, from the file's pages.

    Those then stay resident beside our kernels' repacked copy.
    """
    if not placement.isa or all(device.is_remote for device, _ in placement.offload):
        return 0
    repacked = {name.lower() for name in kernel_library().formats}.difference(_READ_IN_PLACE)
    cpu_layers = min(layer_count(header) - placement.gpu_layers, header.layers)
    size = 0
    for name, tensor in header.tensors.items():
        if tensor.type_name in repacked and (block := _BLOCK.match(name)):
            on_the_cpu = max(cpu_layers, placement.cpu_expert_layers if is_an_expert(name) else 0)
            size += tensor.size if int(block[1]) < on_the_cpu else 0
    return size


@functools.cache
def kernel_library() -> Library:
    return Library(built_library(), ggml)


@functools.cache
def _instruction_set(wanted: str) -> str:
    return choose(kernel_library(), wanted)


def runnable_instruction_sets() -> list[str]:
    try:
        return runnable_here(kernel_library())
    except KernelsUnavailableError:
        return []


def place(header: Header, kernel: str, offload: Offload = (), cpu_expert_layers: int = 0) -> Placement:
    placement = Placement(offload, cpu_expert_layers=cpu_expert_layers)
    named = kernel not in ("auto", "off")
    if placement.gpu_layers >= layer_count(header) and not cpu_expert_layers:
        if named:
            raise InvalidInputError(f"The {kernel} kernels run on the CPU alone. Drop --kernel, or lower --gpu-layers.")
        return replace(placement, why_not_our_kernels="the model is on the GPU")
    if kernel == "off":
        return replace(placement, why_not_our_kernels="ours are turned off")
    try:
        isa = _instruction_set(kernel)
        covered = sum(header.bytes_by_type[name.lower()] for name in kernel_library().formats)
        if not named and covered < _MIN_COVERED_SHARE * header.weight_bytes:
            raise KernelsUnavailableError(f"they do not cover {header.bytes_by_type.most_common(1)[0][0]} weights")
    except KernelsUnavailableError as error:
        if named:
            raise InvalidInputError(f"The {kernel} kernels cannot run: {error}. Use --kernel auto.") from error
        return replace(placement, why_not_our_kernels=f"ours cannot be used: {error}")
    return replace(placement, isa=isa)
