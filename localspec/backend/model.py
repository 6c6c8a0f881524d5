"""A model's weights, loaded into llama.cpp."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import replace

from localspec.backend.adapters import Adapters, Lora
from localspec.backend.experts import cpu_overrides
from localspec.backend.file_watch import FileWatch
from localspec.backend.header import Header, not_a_text_generator, parts_of
from localspec.backend.native import llama, logged_errors
from localspec.backend.placement import Placement
from localspec.backend.vocabulary import Vocabulary
from localspec.errors import ModelError
from localspec.system.interrupts import interrupts_deferred

_SIGNS_OF_A_NEWER_FILE = ("unknown model architecture", "unknown pre-tokenizer", "invalid ggml type")


class Weights:
    def __init__(
        self,
        header: Header,
        placement: Placement,
        *,
        in_place: bool = False,
        with_mtp: bool = False,
        loras: Sequence[Lora] = (),
    ) -> None:
        """`in_place` maps the file and copies none of it, which is quick to load and slow to run."""
        self.header = header
        self.path = header.path
        self.placement = placement
        params = llama.llama_model_default_params()
        params.load_mtp = with_mtp
        params.n_gpu_layers = placement.gpu_layers
        # Kept, since llama.cpp holds on to its parameters. The list of devices ends in a null.
        self._devices = (ctypes.c_void_p * (len(placement.offload) + 1))(*(at.handle for at, _ in placement.offload))
        self._split = (ctypes.c_float * llama.llama_max_devices())(*(layers for _, layers in placement.offload))
        params.devices = ctypes.addressof(self._devices)
        params.tensor_split = self._split
        if placement.cpu_expert_layers:
            self._overrides = cpu_overrides(placement.cpu_expert_layers)
            params.tensor_buft_overrides = ctypes.addressof(self._overrides)
        if placement.isa or in_place:
            # Our kernels read the file's own layout, and drop its pages once they have repacked them.
            params.use_extra_bufts = False
            params.load_mode = llama.LLAMA_LOAD_MODE_MMAP
        elif not placement.offload:
            # llama.cpp would keep a mapped file's pages beside its own repacked copy.
            params.load_mode = llama.LLAMA_LOAD_MODE_NONE
        self.watch = FileWatch(() if params.load_mode == llama.LLAMA_LOAD_MODE_NONE else parts_of(self.path))
        logged_errors()
        with interrupts_deferred():
            self.handle = llama.llama_model_load_from_file(os.fsencode(self.path), params)
        if not self.handle:
            self.close()
            raise self._load_error(logged_errors())
        has_encoder = (
            llama.llama_model_has_encoder(self.handle) and not header.is_only_a_head and header.task == "generate"
        )
        if has_encoder or llama.llama_model_is_diffusion(self.handle):
            self.close()
            raise not_a_text_generator(self.path, "a diffusion or encoder model")
        try:
            self.adapters = Adapters(self.handle, self.path.name, loras)
        except BaseException:
            self.close()
            raise
        self.vocabulary = Vocabulary(llama.llama_model_get_vocab(self.handle))
        self.trained_context: int = llama.llama_model_n_ctx_train(self.handle)
        self.sliding_window: int = llama.llama_model_n_swa(self.handle)
        self.is_recurrent = bool(
            llama.llama_model_is_recurrent(self.handle) or llama.llama_model_is_hybrid(self.handle)
        )
        if self.is_recurrent and self.sliding_window and placement.isa:
            # Its checkpoints copy cache cells, which our layout does not allow.
            self.placement = replace(placement, isa=None, why_not_our_kernels="ours cannot checkpoint a sliding window")

    @property
    def chat_template(self) -> str | None:
        template = self.header.metadata.get("tokenizer.chat_template")
        return template if isinstance(template, str) and template.strip() else None

    def close(self) -> None:
        self.watch.close()
        if self.handle:
            llama.llama_model_free(self.handle)
        self.handle = None

    def _load_error(self, why: str) -> ModelError:
        if any(sign in why for sign in _SIGNS_OF_A_NEWER_FILE):
            return ModelError(f"{self.path} is too new for this llama.cpp ({why}). Upgrade localspec.")
        if "alloc" in why:
            return ModelError(f"{self.path} does not fit in memory ({why}). Lower --gpu-layers or use a smaller model.")
        # The header's checks have passed, so the file is whole, and another download would bring the same.
        return ModelError(f"{self.path} cannot be loaded ({why}). Choose another conversion, or upgrade localspec.")
