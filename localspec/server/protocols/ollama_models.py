"""Ollama's descriptions of the model being served."""

import hashlib
import math
import time

from localspec.backend.header import read_header
from localspec.data.events import ModelInfo
from localspec.server.ipc import Loaded
from localspec.server.protocols.base import Json
from localspec.server.protocols.ollama import timestamp

# The release of Ollama whose API this follows. Clients compare it with the oldest that they support.
_API_VERSION = "0.12.11"
_YEAR = 365 * 86_400


class Card:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded
        self._header = read_header(loaded.info.path, skim=True)
        self.modified = loaded.info.path.stat().st_mtime
        self._parameters = sum(math.prod(tensor.shape) for tensor in self._header.tensors.values())

    def tag(self) -> Json:
        name = self._loaded.info.name
        size = self._header.weight_bytes
        # It only has to tell models apart, and hashing gigabytes would hold up the start.
        digest = hashlib.sha256(f"{name} {size} {self.modified}".encode(errors="replace")).hexdigest()
        fields = {"modified_at": timestamp(self.modified), "size": size, "digest": digest, "details": self._details()}
        return {"name": name, "model": name, **fields}

    def running(self, info: ModelInfo) -> Json:
        total = sum(info.estimated_bytes.values())
        sizes = {"size": total, "size_vram": total - info.estimated_bytes["RAM"], "context_length": info.context_size}
        return {**self.tag(), **sizes, "expires_at": timestamp(time.time() + _YEAR)}

    def show(self) -> Json:
        loaded = self._loaded
        header = self._header
        facts = {
            key: value
            for key, value in header.metadata.items()
            if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        }
        facts.pop("tokenizer.chat_template", None)
        # Clients size their prompts by this, so it is what the server has, not what the model was trained on.
        facts[f"{header.architecture}.context_length"] = loaded.info.context_size
        abilities = {"completion": True, "tools": True, "thinking": loaded.can_think, "insert": loaded.can_fill_in}
        return {
            "modelfile": "",
            "parameters": f"num_ctx {loaded.info.context_size}",
            "template": loaded.chat_template,
            "details": self._details(),
            "model_info": {**facts, "general.parameter_count": self._parameters},
            "capabilities": [name for name, has_it in abilities.items() if has_it],
            "modified_at": timestamp(self.modified),
        }

    def _details(self) -> Json:
        family = self._header.architecture
        count = self._parameters
        return {
            **{"parent_model": "", "format": "gguf", "family": family, "families": [family]},
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
            "quantization_level": self._header.quantization,
        }


def version() -> Json:
    return {"version": _API_VERSION}
