"""The hidden states that llama.cpp can give beside the logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from localspec.backend.header import Header
from localspec.backend.native import FloatRows, get_final_states, get_layer_inputs, llama
from localspec.contracts.backend import HiddenStates

# The architectures whose graphs set `t_layer_inp` and `t_h_nextn`. Tapping another aborts, or gives nothing.
_WITH_LAYER_INPUTS = [
    "bailingmoe3",
    "clover_moe",
    "deepseek4",
    "deepseek41",
    "flint",
    "gemma4",
    "gpt-oss",
    "granite",
    "granite_swa",
    "granitehybrid",
    "granitemoe",
    "graniteswitch",
    "hunyuan-dense",
    "hunyuan_vl",
    "k2-horizon",
    "lfm2",
    "lfm2moe",
    "lfm3",
    "llama",
    "llama-embed",
    "maion-coder",
    "mimo2",
    "minicpm",
    "minimax-01",
    "minimax-m2",
    "minimax-m3",
    "mistral-large4",
    "modern-bert",
    "muse-glimmer",
    "muse-spark",
    "nanbeige",
    "nemotron_h",
    "nemotron_h_moe",
    "qwen3",
    "qwen35",
    "qwen35moe",
    "qwen3moe",
    "qwen3next",
    "qwen3tts",
    "qwen3vl",
    "qwen4exp",
    "ricursive",
    "sensenova_u1",
    "zaya1",
]
_WITH_A_FINAL_STATE = [
    "bailingmoe3",
    "cohere2moe",
    "deepseek2",
    "deepseek2-ocr",
    "deepseek32",
    "deepseek4",
    "deepseek41",
    "gemma4",
    "glm-dsa",
    "glm4moe",
    "glm5-next",
    "gpt-oss",
    "hy_v3",
    "mellum",
    "mimo2",
    "mistral4",
    "nemotron_h",
    "nemotron_h_moe",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "qwen4exp",
    "step35",
    "xing4_0",
]


def why_untappable(header: Header, layers: Sequence[int]) -> str | None:
    for layer in layers:
        if not 0 <= layer <= header.layers:
            return f"it needs the state of layer {layer}, and the model has {header.layers} layers"
        if header.architecture not in (_WITH_A_FINAL_STATE if layer == header.layers else _WITH_LAYER_INPUTS):
            state = "final state" if layer == header.layers else "layers' states"
            return f"llama.cpp does not give out the {state} of a {header.architecture} model"
    return None


class Taps:
    def __init__(self, context: Any, header: Header, batch_size: int) -> None:
        self._context = context
        self._header = header
        self._batch_size = batch_size
        self._final = header.layers
        self._rows: list[tuple[int, FloatRows]] = []

    def choose(self, layers: Sequence[int]) -> None:
        if why := why_untappable(self._header, layers):
            raise ValueError(why)
        before = {layer for layer, _ in self._rows}
        for layer in before ^ set(layers):
            if layer == self._final:
                llama.llama_set_embeddings_nextn(self._context, layer in layers, False)
            else:
                llama.llama_set_embeddings_layer_inp(self._context, layer, layer in layers)
        model = llama.llama_get_model(self._context)
        width_of = {self._final: llama.llama_model_n_embd_out}
        widths = [width_of.get(layer, llama.llama_model_n_embd)(model) for layer in layers]
        self._rows = [(layer, FloatRows(self._batch_size, width)) for layer, width in zip(layers, widths, strict=True)]

    def read(self, tokens: int) -> HiddenStates | None:
        """Of the last pass."""
        if not self._rows:
            return None
        return np.concatenate([rows.at(self._address(layer))[:tokens] for layer, rows in self._rows], axis=1)

    def _address(self, layer: int) -> Any:
        if layer == self._final:
            return get_final_states(self._context)
        return get_layer_inputs(self._context, layer)
