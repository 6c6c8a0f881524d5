"""The hidden states that llama.cpp can give beside the logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from localspec.backend.architectures import why_untappable
from localspec.backend.batch import NativeBatch
from localspec.backend.header import Header
from localspec.backend.native import FloatRows, get_final_states, get_layer_inputs, llama
from localspec.contracts.backend import FINAL_STATE, HiddenStates


class Taps:
    def __init__(self, context: Any, header: Header, batch_size: int) -> None:
        self._context = context
        self._header = header
        self._batch_size = batch_size
        self._rows: list[tuple[int, FloatRows]] = []
        self._is_masked = False

    def choose(self, layers: Sequence[int]) -> None:
        if why := why_untappable(self._header, layers):
            raise ValueError(why)
        # Gemma 4 runs its later layers only for tokens that want logits, and its assistant needs no others' states.
        self._is_masked = self._header.architecture == "gemma4" and list(layers) == [FINAL_STATE]
        llama.llama_set_embeddings_nextn(self._context, FINAL_STATE in layers, self._is_masked)
        for layer in ({layer for layer, _ in self._rows} ^ set(layers)) - {FINAL_STATE}:
            llama.llama_set_embeddings_layer_inp(self._context, layer, layer in layers)
        model = llama.llama_get_model(self._context)
        width_of = {FINAL_STATE: llama.llama_model_n_embd_out}
        widths = [width_of.get(layer, llama.llama_model_n_embd)(model) for layer in layers]
        self._rows = [(layer, FloatRows(self._batch_size, width)) for layer, width in zip(layers, widths, strict=True)]

    def read(self, batch: NativeBatch) -> HiddenStates | None:
        """Of the pass that has just run the batch. A state that the model did not make is zeros."""
        if not self._rows:
            return None
        taps = [rows.at(self._address(layer)) for layer, rows in self._rows]
        if not self._is_masked:
            return np.concatenate([rows[: batch.length] for rows in taps], axis=1)
        (made,) = np.nonzero(batch.native.logits[: batch.length])
        states = np.zeros((batch.length, taps[0].shape[1]), np.float32)
        states[made] = taps[0][: len(made)]
        return states

    def _address(self, layer: int) -> Any:
        if layer == FINAL_STATE:
            return get_final_states(self._context)
        return get_layer_inputs(self._context, layer)
