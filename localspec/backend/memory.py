"""How much memory a model and its context will take, worked out from the file's header."""

import math
import re
from dataclasses import dataclass

from localspec.backend.header import Header
from localspec.backend.opening import batch_size
from localspec.backend.placement import Placement, layer_count
from localspec.backend.snapshots import resident_states, state_bytes
from localspec.data.request import MAX_DRAFT_TOKENS

_LAYER = re.compile(r"blk\.(\d{1,4})\.(.+)")
_FLOAT = 4
_CACHE_BYTES = {"f16": 2, "q8_0": 34 / 32}  # for each number
_CELL_PADDING = 256
_BYTES_PER_VOCABULARY_ENTRY = 330  # llama.cpp's tables of tokens and merges
_CHECKPOINTS = 2
_PIPELINE_COPIES = 4  # of its inputs, when a model is wholly on several devices


@dataclass(frozen=True)
class Need:
    """In bytes. `devices` follows the placement's offload."""

    ram: int
    devices: tuple[int, ...]


@dataclass
class _Layer:
    weights: int = 0
    cache_width: int = 0  # keys and values, for each token
    state: int = 0  # a recurrent layer's, in bytes for each sequence


class Footprint:
    def __init__(self, header: Header, *, takes_drafts: bool = True) -> None:
        self._takes_drafts = takes_drafts
        self._header = header
        self._layers = [_Layer() for _ in range(layer_count(header))]
        self._embeddings = 0  # they stay in RAM
        shapes: list[dict[str, tuple[int, ...]]] = [{} for _ in self._layers]
        blocks = header.layers
        for name, tensor in header.tensors.items():
            if not (found := _LAYER.fullmatch(name)):
                if name.startswith("output"):
                    self._layers[-1].weights += tensor.size
                else:
                    self._embeddings += tensor.size
            elif int(found[1]) < blocks:
                self._layers[int(found[1])].weights += tensor.size
                shapes[int(found[1])][found[2].removesuffix(".weight")] = tensor.shape or (1,)
        for index in range(max(blocks, 0)):
            has_own_cache = index < blocks - header.number("attention.shared_kv_layers")
            self._layers[index].cache_width = _cache_width(shapes[index]) if has_own_cache else 0
            self._layers[index].state = state_bytes(header, index)
        tied = None if "output.weight" in header.tensors else header.tensors.get("token_embd.weight")
        self._tied_output = tied.size if tied else 0
        self._feed_forward = max(
            (shape[0] for layer in shapes for n, shape in layer.items() if "ffn_down" in n), default=0
        )

    def need(self, placement: Placement, context_size: int, sequences: int, cache_type: str) -> Need:
        header = self._header
        cells = math.ceil(context_size / _CELL_PADDING) * _CELL_PADDING
        states = sequences * (resident_states(header, placement, sequences) if self._takes_drafts else 1)
        sizes = [
            layer.weights + int(layer.cache_width * cells * _CACHE_BYTES[cache_type]) + int(layer.state * states)
            for layer in self._layers
        ]
        batch = batch_size(placement, context_size)
        logits = _FLOAT * header.vocabulary_size * min(batch, sequences * (MAX_DRAFT_TOKENS + 1))
        widest = self._feed_forward * header.number("expert_used_count", 1) or self._feed_forward
        activations = _FLOAT * batch * (3 * widest + 4 * header.number("embedding_length"))
        inputs = batch * (2 * cells + _FLOAT * header.number("embedding_length"))  # with the attention mask
        is_pipelined = len(placement.offload) > 1 and placement.gpu_layers >= len(sizes)
        working = max(activations, logits) + inputs * (_PIPELINE_COPIES if is_pipelined else 1)

        on_devices = []
        end = len(sizes)
        for _, layers in reversed(placement.offload):
            on_devices.append(sum(sizes[end - layers : end]) + working + self._tied_output * (end == len(sizes)))
            end -= layers
        checkpoints = _CHECKPOINTS * sequences * sum(layer.state for layer in self._layers)
        tables = _BYTES_PER_VOCABULARY_ENTRY * header.vocabulary_size
        ram = self._embeddings + sum(sizes[:end]) + working + logits + checkpoints + tables
        return Need(ram, tuple(reversed(on_devices)))


def _cache_width(shapes: dict[str, tuple[int, ...]]) -> int:
    if "attn_kv_a_mqa" in shapes:  # latent attention caches only this projection
        return shapes["attn_kv_a_mqa"][-1]
    if "attn_k" in shapes:
        return shapes["attn_k"][-1] + shapes.get("attn_v", shapes["attn_k"])[-1]
    if "attn_qkv" in shapes and "attn_output" in shapes:
        return max(shapes["attn_qkv"][-1] - shapes["attn_output"][0], 0)
    return 0
