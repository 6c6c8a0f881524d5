"""What differs between the architectures that can be converted: their settings, and the order of their weights."""

import math
from typing import Any, Protocol

import gguf
import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]


class Architecture(Protocol):
    kind: gguf.MODEL_ARCH
    layers: int

    def add_settings(self, writer: gguf.GGUFWriter) -> None: ...

    def extra_tensors(self) -> dict[str, Values]: ...

    def is_transposed(self, name: str) -> bool: ...

    def reordered(self, name: str, values: Values) -> Values: ...


class Llama:
    kind = gguf.MODEL_ARCH.LLAMA

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.layers = int(config["num_hidden_layers"])
        self._heads = config["num_attention_heads"]
        self._cache_heads = config.get("num_key_value_heads") or self._heads
        self._head_size = config.get("head_dim") or config["hidden_size"] // self._heads
        self._rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self._base = config.get("rope_theta") or self._rope.get("rope_theta", 10_000)
        self._scaling = self._rope.get("rope_type") or self._rope.get("type") or "default"
        if self._scaling not in ("default", "linear", "llama3"):
            raise ValueError(f"its rope scaling is {self._scaling}")

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self._config["max_position_embeddings"])
        writer.add_embedding_length(self._config["hidden_size"])
        writer.add_feed_forward_length(self._config["intermediate_size"])
        writer.add_head_count(self._heads)
        writer.add_head_count_kv(self._cache_heads)
        writer.add_key_length(self._head_size)
        writer.add_value_length(self._head_size)
        writer.add_layer_norm_rms_eps(self._config["rms_norm_eps"])
        writer.add_rope_freq_base(self._base)
        writer.add_rope_dimension_count(self._head_size)
        writer.add_vocab_size(self._config["vocab_size"])
        if self._scaling == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self._rope["factor"])

    def extra_tensors(self) -> dict[str, Values]:
        """Llama 3 slows each rotation that turns too few times over the original context."""
        if self._scaling != "llama3":
            return {}
        rope = self._rope
        frequencies = self._base ** -(np.arange(0, self._head_size, 2) / self._head_size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        speeds = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
        return {"rope_freqs.weight": (1 / speeds).astype(np.float32)}

    def is_transposed(self, name: str) -> bool:
        return False

    def reordered(self, name: str, values: Values) -> Values:
        """llama.cpp rotates neighbouring rows of a head; the checkpoint pairs its first half with its second."""
        heads = self._heads if ".attn_q." in name else self._cache_heads if ".attn_k." in name else 0
        return values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape) if heads else values


class Gpt2:
    kind = gguf.MODEL_ARCH.GPT2

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self.layers = int(config["n_layer"])
        if config.get("activation_function", "gelu_new") != "gelu_new" or config.get("scale_attn_by_inverse_layer_idx"):
            raise ValueError("it is a variant of GPT-2 that llama.cpp does not run")

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self._config["n_positions"])
        writer.add_embedding_length(self._config["n_embd"])
        writer.add_feed_forward_length(self._config.get("n_inner") or 4 * self._config["n_embd"])
        writer.add_head_count(self._config["n_head"])
        writer.add_layer_norm_eps(self._config["layer_norm_epsilon"])

    def extra_tensors(self) -> dict[str, Values]:
        return {}

    def is_transposed(self, name: str) -> bool:
        return name.startswith("blk.")

    def reordered(self, name: str, values: Values) -> Values:
        return np.ascontiguousarray(values.T) if self.is_transposed(name) else values


ARCHITECTURES: dict[str, type[Llama] | type[Gpt2]] = {"llama": Llama, "gpt2": Gpt2}
