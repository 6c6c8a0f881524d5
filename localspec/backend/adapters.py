"""LoRA adapters."""

import ctypes
import os
from collections.abc import Sequence
from typing import NamedTuple

from localspec.backend.header import Header
from localspec.backend.native import llama, logged_errors
from localspec.errors import ModelError
from localspec.system.interrupts import interrupts_deferred


class Lora(NamedTuple):
    header: Header
    scale: float


class Adapters:
    """Loaded for one model, which frees them."""

    def __init__(self, model: int, name: str, loras: Sequence[Lora]) -> None:
        self.loras = loras
        self._handles = (llama.llama_adapter_lora_p_ctypes * len(loras))(*(_load(model, name, at) for at, _ in loras))

    def apply_to(self, context: int) -> None:
        if self.loras:
            scales = (ctypes.c_float * len(self.loras))(*(scale for _, scale in self.loras))
            llama.llama_set_adapters_lora(context, self._handles, len(self.loras), scales)


def check_is_an_adapter(header: Header) -> None:
    """Of a kind that llama.cpp reads without an assertion."""
    metadata = header.metadata
    if metadata.get("general.type") != "adapter" or metadata.get("adapter.type") != "lora":
        raise ModelError(f"{header.path} is not a LoRA adapter. llama.cpp's convert_lora_to_gguf.py makes one.")
    if "adapter.alora.invocation_tokens" in metadata:
        raise ModelError(f"{header.path} is an activated LoRA, which applies to part of a prompt. Use an ordinary one.")
    is_sound = isinstance(metadata.get("adapter.lora.alpha", 0.0), float) and header.architecture.isprintable()
    if not is_sound or not header.tensors or any(len(tensor.shape) > 3 for tensor in header.tensors.values()):
        raise ModelError(f"{header.path} is damaged: it is no well-formed LoRA adapter. Convert it again.")


def _load(model: int, name: str, header: Header) -> object:
    logged_errors()
    with interrupts_deferred():
        handle = llama.llama_adapter_lora_init(model, os.fsencode(header.path))
    if not handle:
        raise ModelError(f"{header.path} does not fit {name} ({logged_errors()}). Use an adapter made for this model.")
    return handle
