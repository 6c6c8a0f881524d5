"""Decides, before a model loads, where it runs and on whose kernels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from localspec.backend.devices import Device
from localspec.backend.header import Header
from localspec.backend.native import ggml
from localspec.errors import InvalidInputError
from localspec.kernels.choice import choose, runnable_here
from localspec.kernels.library import KernelsUnavailableError, Library, built_library

# Our kernels cost the whole model llama.cpp's own repacking, so they must cover most of it.
_MIN_COVERED_SHARE = 0.5


# The last layers of a model, in order, by device. The output counts as a layer, as in llama.cpp.
Offload = Sequence[tuple[Device, int]]


@dataclass(frozen=True)
class Placement:
    offload: Offload = ()
    isa: str | None = None
    why_not_our_kernels: str = ""
    cpu_expert_layers: int = 0  # the first this many keep their experts on the CPU, even if they are offloaded

    @property
    def gpu_layers(self) -> int:
        return sum(layers for _, layers in self.offload)

    @property
    def gpu(self) -> str | None:
        return " and ".join(dict.fromkeys(device.description for device, _ in self.offload)) or None


def layer_count(header: Header) -> int:
    return header.number("block_count") + 1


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
