"""How much memory a model and its context will take, worked out from the file's header."""

import math
import re
from dataclasses import dataclass

from localspec.backend.experts import is_an_expert
from localspec.backend.header import Header
from localspec.backend.heads import HeadSpec
from localspec.backend.opening import batch_size
from localspec.backend.placement import Placement, layer_count
from localspec.backend.snapshots import resident_states, state_bytes
from localspec.backend.windows import short_window_cells, window_layers
from localspec.contracts.head import MAX_WAITING_STATES
from localspec.data.request import MAX_DRAFT_TOKENS

_LAYER = re.compile(r"blk\.(\d{1,4})\.(.+)")
_FLOAT = 4
_CACHE_BYTES = {"f16": 2, "q8_0": 34 / 32}  # for each number
_CELL_PADDING = 256
_BYTES_PER_VOCABULARY_ENTRY = 330  # llama.cpp's tables of tokens and merges
_CHECKPOINTS = 2
_TAP_COPIES = 3
_PIPELINE_COPIES = 4  # of its inputs, when a model is wholly on several devices


@dataclass(frozen=True)
class Need:
    """In bytes. `devices` follows the placement's offload."""

    ram: int
    devices: tuple[int, ...]


@dataclass
class _Layer:
    weights: int = 0
    experts: int = 0  # the part of those
    cache_width: int = 0  # keys and values, for each token
    state: int = 0  # a recurrent layer's, in bytes for each sequence


class Footprint:
    def __init__(self, header: Header, *, takes_drafts: bool = True, head: HeadSpec | None = None) -> None:
        """`head` is the one in this file, if it is to run."""
        self._takes_drafts = takes_drafts
        self._header = header
        self._head = head
        self._window_layers = set(window_layers(header))
        self._layers = [_Layer() for _ in range(layer_count(header))]
        self._embeddings = 0  # they stay in RAM
        shapes: list[dict[str, tuple[int, ...]]] = [{} for _ in self._layers]
        blocks = header.number("block_count") if head else header.layers
        for name, tensor in header.tensors.items():
            found = _LAYER.fullmatch(name)
            if found and int(found[1]) < blocks:
                self._layers[int(found[1])].weights += tensor.size
                self._layers[int(found[1])].experts += tensor.size * is_an_expert(name)
                shapes[int(found[1])][found[2].removesuffix(".weight")] = tensor.shape or (1,)
            elif name.startswith("output") or (header.is_only_a_head and not name.startswith("token_embd")):
                self._layers[-1].weights += tensor.size
            elif not found:
                self._embeddings += tensor.size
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
        batch = batch_size(placement, context_size)
        cells = _padded(context_size)
        window_cells = min(_padded(short_window_cells(header, sequences, batch)), cells)
        short_layers = self._window_layers if placement.has_short_windows else ()
        states = sequences * (resident_states(header, placement, sequences) if self._takes_drafts else 1)
        sizes = []
        for index, layer in enumerate(self._layers):
            number_bytes = _CACHE_BYTES[cache_type if index < header.layers else "f16"]
            its_cells = window_cells if index in short_layers else cells
            sizes.append(layer.weights + int(layer.cache_width * its_cells * number_bytes) + int(layer.state * states))
        working = 0
        outputs = 0
        if not header.is_only_a_head:
            outputs = _FLOAT * header.vocabulary_size * min(batch, sequences * (MAX_DRAFT_TOKENS + 1))
            is_pipelined = len(placement.offload) > 1 and placement.gpu_layers >= len(sizes)
            working = self._working(batch, cells, outputs, _PIPELINE_COPIES if is_pipelined else 1)
        if head := self._head:
            logits = _FLOAT * header.vocabulary_size * head.scored_entries(sequences)
            is_narrow = header.architecture in ("eagle3", "dflash")
            # A map of tokens or DSpark's bias makes more copies of the logits.
            copies = 3 if head.kind == "DSpark" else 1 + ("d2t" in header.tensors)
            sizes[-1] += self._working(head.scored_entries(sequences) if is_narrow else batch, cells, copies * logits)
            outputs += logits + _hidden_state_bytes(head, batch, context_size, sequences)

        experts_in_ram = 0
        for index, layer in enumerate(self._layers[: placement.cpu_expert_layers]):
            sizes[index] -= layer.experts
            experts_in_ram += layer.experts
        on_devices = []
        end = len(sizes)
        for _, layers in reversed(placement.offload):
            on_devices.append(sum(sizes[end - layers : end]) + working + self._tied_output * (end == len(sizes)))
            end -= layers
        checkpoints = _CHECKPOINTS * sequences * sum(layer.state for layer in self._layers)
        tables = _BYTES_PER_VOCABULARY_ENTRY * header.vocabulary_size
        ram = self._embeddings + experts_in_ram + sum(sizes[:end]) + working + outputs + checkpoints + tables
        return Need(ram, tuple(reversed(on_devices)))

    def _working(self, batch: int, cells: int, logits: int, input_copies: int = 1) -> int:
        """A context's compute buffer."""
        header = self._header
        widest = self._feed_forward * header.number("expert_used_count", 1) or self._feed_forward
        activations = _FLOAT * batch * (3 * widest + 4 * header.number("embedding_length"))
        inputs = batch * (2 * cells + _FLOAT * header.number("embedding_length"))  # with the attention mask
        return max(activations, logits) + inputs * input_copies


def _padded(cells: int) -> int:
    return math.ceil(cells / _CELL_PADDING) * _CELL_PADDING


def _hidden_state_bytes(head: HeadSpec, batch: int, context_size: int, sequences: int) -> int:
    """Of the target's taps on their way to the head, and of the states that wait for it."""
    tap_width = len(head.taps) * head.target.number("embedding_length")
    if head.header.architecture == "dflash":
        waiting = sequences * head.scored_entries(sequences) * tap_width
    elif head.header.architecture == "gemma4-assistant":
        waiting = 0
    else:
        waiting = min(context_size, sequences * MAX_WAITING_STATES) * head.header.number("embedding_length")
    return _FLOAT * (_TAP_COPIES * batch * tap_width + waiting)


def _cache_width(shapes: dict[str, tuple[int, ...]]) -> int:
    if "attn_kv_a_mqa" in shapes:  # latent attention caches only this projection
        return shapes["attn_kv_a_mqa"][-1]
    if "attn_k" in shapes:
        return shapes["attn_k"][-1] + shapes.get("attn_v", shapes["attn_k"])[-1]
    if "attn_qkv" in shapes and "attn_output" in shapes:
        return max(shapes["attn_qkv"][-1] - shapes["attn_output"][0], 0)
    return 0
