"""Tells from headers alone whether a draft head fits a target, and what it needs of it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from localspec.backend.architectures import WITH_MTP, WITH_SEVERAL_MTP_BLOCKS, why_untappable
from localspec.backend.header import Header, Tensor, read_header
from localspec.backend.token_ids import token_difference
from localspec.contracts.backend import FINAL_STATE
from localspec.data.request import MAX_DRAFT_TOKENS
from localspec.errors import BadFileError

MASK_KEY = "tokenizer.ggml.mask_token_id"
_USUAL_BLOCK_SIZE = 16
_MAX_BLOCK_SIZE = 256
# EAGLE-3 and DFlash score every entry of a pass, which takes a row of memory for each, so their passes are narrow.
_SCORED_ENTRIES = 32
_MAX_BLOCKS_IN_A_PASS = 4


@dataclass(frozen=True)
class HeadSpec:
    header: Header
    target: Header

    @property
    def kind(self) -> str:
        assert self.header.head_kind
        return self.header.head_kind

    @property
    def is_in_the_target(self) -> bool:
        return not self.header.is_only_a_head

    @property
    def blocks(self) -> range:
        """Its own, among those of its file."""
        return range(self.header.layers if self.kind == "MTP" else 0, self.header.number("block_count"))

    @property
    def taps(self) -> tuple[int, ...]:
        layers = self.header.numbers("target_layers")
        if self.header.architecture == "dflash":
            return tuple(layers)
        if self.header.architecture == "eagle3":
            return tuple(FINAL_STATE if layer == self.target.layers else layer for layer in layers)
        return (FINAL_STATE,)

    @property
    def block_size(self) -> int:
        """Of the DFlash family: the most entries in a block, of which the first is the text's last token."""
        size = self.header.number("block_size", _USUAL_BLOCK_SIZE)
        return size if self.kind == "LiliCorr" else min(size, MAX_DRAFT_TOKENS + 1)

    @property
    def output(self) -> Tensor:
        """The matrix that scores the tokens, which may be the target's."""
        names = [f"blk.{self.blocks[0]}.nextn.shared_head_head.weight", "output.weight", "token_embd.weight"]
        may_borrow = self.header.architecture in ("eagle3", "dflash")
        tensors = self.target.tensors if may_borrow and names[1] not in self.header.tensors else self.header.tensors
        return next(tensors[name] for name in names if name in tensors)

    @property
    def bytes_read(self) -> int:
        """By a pass that scores every token."""
        own = tuple(f"blk.{block}." for block in self.blocks)
        size = sum(
            tensor.size
            for name, tensor in self.header.tensors.items()
            if name.startswith(own) and not name.endswith(("embed_tokens.weight", "shared_head_head.weight"))
        )
        return self.output.size + size // (len(own) if self.kind == "MTP" else 1)

    def scored_entries(self, sequences: int) -> int:
        """The most that a pass has."""
        if self.header.architecture == "dflash":
            return max(self.block_size * min(sequences, _MAX_BLOCKS_IN_A_PASS), _SCORED_ENTRIES, sequences)
        return max(_SCORED_ENTRIES, sequences) if self.header.architecture == "eagle3" else sequences

    def cells(self, context_size: int, sequences: int) -> int:
        """Of its KV cache, with room for the drafts."""
        return context_size + max(sequences * MAX_DRAFT_TOKENS, self.scored_entries(sequences))

    def why_unfit(self) -> str | None:
        try:
            return next(filter(None, _misfits(self)), None)
        except BadFileError as error:
            return error.problem

    def refusal(self, why: str) -> BadFileError:
        message = f"The {self.kind} head in {self.header.path} cannot draft for {self.target.path.name}: {why}"
        return BadFileError(f"{message.rstrip('.')}.", why)


def read_draft(path: Path, target: Header) -> Header | HeadSpec:
    """A draft model, or a head that fits. The target's own file stands for the head in it, if it has one."""
    is_its_own = bool(target.head_kind) and os.path.realpath(path) == os.path.realpath(target.path)
    header = target if is_its_own else read_header(path, may_be_a_head=True)
    if not (is_its_own or header.is_only_a_head):
        return header
    spec = HeadSpec(header, target)
    if why := spec.why_unfit():
        raise spec.refusal(why)
    return spec


def _misfits(spec: HeadSpec) -> Iterator[str | None]:
    """A reason, or nothing, for each check. A check may rely on those before it."""
    head = spec.header
    target = spec.target
    checks = {"eagle3": _eagle_misfits, "dflash": _dflash_misfits, "gemma4-assistant": _assistant_misfits}
    yield from checks.get(head.architecture, _mtp_misfits)(spec)
    if head.vocabulary_size != target.vocabulary_size:
        yield f"it has {head.vocabulary_size:,} tokens, and the model has {target.vocabulary_size:,}"
    if not spec.is_in_the_target and (difference := token_difference(target, head)):
        yield f"it has another tokenizer ({difference})"
    embeddings = head.tensors.get("token_embd.weight")
    if embeddings and embeddings.shape[1:] != (head.vocabulary_size,):
        yield f"its embeddings do not match its {head.vocabulary_size:,} tokens"
    if not {"output.weight", "token_embd.weight"} & target.tensors.keys():
        yield "the model has no embeddings"
    if "d2t" in head.tensors:
        yield _lacks(head, "output")
        if head.tensors["d2t"].type_name != "i64":
            yield "its map of tokens (d2t) is not of 64-bit integers"
    yield why_untappable(target, spec.taps)


def _mtp_misfits(spec: HeadSpec) -> Iterator[str | None]:
    head = spec.header
    target = spec.target
    if head.architecture != target.architecture:
        yield f"it is for a {head.architecture} model, not a {target.architecture} model"
    if head.architecture not in WITH_MTP:
        yield f"llama.cpp cannot run the MTP head of a {head.architecture} model"
    if len(spec.blocks) > 1 and head.architecture not in WITH_SEVERAL_MTP_BLOCKS:
        yield f"it has {len(spec.blocks)} blocks, and llama.cpp runs only one for a {head.architecture} model"
    yield _other_width(head.number("embedding_length"), target)
    if head.layers != target.layers:
        yield f"it is for a model of {head.layers} layers, not {target.layers}"
    parts = [f"blk.{block}.nextn.{part}" for block in spec.blocks for part in ("eh_proj", "enorm", "hnorm")]
    yield _lacks(head, "token_embd", *parts)


def _assistant_misfits(spec: HeadSpec) -> Iterator[str | None]:
    head = spec.header
    target = spec.target
    if target.architecture != "gemma4":
        yield f"it is for a gemma4 model, not a {target.architecture} model"
    yield _other_width(head.number("embedding_length_out"), target)
    yield _lacks(head, "token_embd", "nextn.pre_projection", "nextn.post_projection")
    if head.layers:
        yield "its counts of blocks disagree"
    # It reads the KV cache of the target's last two layers.
    caches = [_cache_shape(target, layer) for layer in range(target.layers)[-2:]]
    if [is_windowed for is_windowed, *_ in caches] != [True, False]:
        yield "the model does not end in a windowed layer and a full one"
    if any(_cache_shape(head, block) not in caches for block in spec.blocks):
        yield "the sizes or the number of its attention heads do not match the model's KV cache"


def _cache_shape(header: Header, layer: int) -> tuple[bool, int, int, int]:
    def of_the_layer(key: str) -> int:
        return (header.numbers(key)[layer:] or [header.number(key)])[0]

    is_windowed = bool(of_the_layer("attention.sliding_window_pattern"))
    suffix = "_swa" * is_windowed
    keys = header.number(f"attention.key_length{suffix}")
    values = header.number(f"attention.value_length{suffix}")
    return is_windowed, keys, values, of_the_layer("attention.head_count_kv") or of_the_layer("attention.head_count")


def _eagle_misfits(spec: HeadSpec) -> Iterator[str | None]:
    head = spec.header
    yield _other_width(head.number("target_hidden_size"), spec.target)
    yield _bad_taps(head)
    if len(spec.taps) != 3 or len(spec.blocks) != 1:
        yield f"it has {len(spec.blocks)} blocks and reads {len(spec.taps)} layers, where EAGLE-3 has 1 and reads 3"
    yield _lacks(head, "fc")
    if head.number("embedding_length") != spec.target.number("embedding_length"):
        yield _lacks(head, "token_embd", "output")  # the target's are of no use at another width


def _dflash_misfits(spec: HeadSpec) -> Iterator[str | None]:
    head = spec.header
    yield _other_width(head.number("embedding_length"), spec.target)
    yield _bad_taps(head)
    yield _lacks(head, "fc", "enc.output_norm")
    if not 2 <= spec.block_size <= _MAX_BLOCK_SIZE or (spec.kind != "DFlash" and not head.number("block_size")):
        yield f"its block size is {head.number('block_size')}"
    mask = head.metadata.get(MASK_KEY)
    if type(mask) is not int or not 0 <= mask < head.vocabulary_size:
        yield "it has no mask token"


def _bad_taps(head: Header) -> str | None:
    layers = head.numbers("target_layers")
    return None if layers and min(layers) >= 0 else "it does not say which of the model's layers it reads"


def _other_width(width: int, target: Header) -> str | None:
    actual = target.number("embedding_length")
    return None if width == actual else f"it is for a model of width {width:,}, not {actual:,}"


def _lacks(head: Header, *names: str) -> str | None:
    return next((f"it lacks the tensor {name}.weight" for name in names if f"{name}.weight" not in head.tensors), None)
