"""A model's weights, loaded into llama.cpp."""

import ctypes
import os

from localspec.backend.header import Header, not_a_text_generator
from localspec.backend.native import interrupts_deferred, llama, logged_errors
from localspec.backend.placement import Placement
from localspec.backend.vocabulary import Vocabulary
from localspec.errors import ModelError

_NO_DEVICES = (ctypes.c_void_p * 1)()
_SIGNS_OF_A_NEWER_FILE = ("unknown model architecture", "unknown pre-tokenizer", "invalid ggml type")


class Weights:
    def __init__(self, header: Header, placement: Placement) -> None:
        self.header, self.path, self.placement = header, header.path, placement
        params = llama.llama_model_default_params()
        params.n_gpu_layers = placement.gpu_layers
        if not placement.gpu:
            params.devices = ctypes.addressof(_NO_DEVICES)
        if placement.isa:
            # Our kernels read the file's own layout, and drop its pages once they have repacked them.
            params.use_extra_bufts = False
            params.load_mode = llama.LLAMA_LOAD_MODE_MMAP
        logged_errors()
        with interrupts_deferred():
            self.handle = llama.llama_model_load_from_file(os.fsencode(self.path), params)
        if not self.handle:
            raise self._load_error(logged_errors())
        if llama.llama_model_is_diffusion(self.handle) or llama.llama_model_has_encoder(self.handle):
            self.close()
            raise not_a_text_generator(self.path, "a diffusion or encoder model")
        self.vocabulary = Vocabulary(llama.llama_model_get_vocab(self.handle))
        self.trained_context: int = llama.llama_model_n_ctx_train(self.handle)
        self.sliding_window: int = llama.llama_model_n_swa(self.handle)
        self.can_rewind = not (llama.llama_model_is_recurrent(self.handle) or llama.llama_model_is_hybrid(self.handle))

    @property
    def chat_template(self) -> str | None:
        template = self.header.metadata.get("tokenizer.chat_template")
        return template if isinstance(template, str) and template.strip() else None

    def close(self) -> None:
        if self.handle:
            llama.llama_model_free(self.handle)
        self.handle = None

    def _load_error(self, why: str) -> ModelError:
        if any(sign in why for sign in _SIGNS_OF_A_NEWER_FILE):
            return ModelError(f"{self.path} is too new for this llama.cpp ({why}). Upgrade localspec.")
        if "alloc" in why:
            return ModelError(f"{self.path} does not fit in memory ({why}). Lower --gpu-layers or use a smaller model.")
        return ModelError(f"{self.path} cannot be loaded ({why}). Download it again, or choose another file.")
