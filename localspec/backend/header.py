"""Reads and checks a GGUF file's header, so that a bad file gets a message before llama.cpp can abort on it.

The gguf package's reader is not used here: it takes seconds on a large vocabulary and trusts the file's counts.
"""

import functools
import math
import mmap
import re
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, LlamaFileType

from localspec.data.events import Task
from localspec.errors import BadFileError, ModelError
from localspec.system.files import reason

_NEWEST_VERSION = 3
_MAX_ENTRIES = 1 << 16
_MAX_STRINGS = 1 << 23
_MAX_LAYERS = 512
_MAX_EXPERTS = 1024
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_TYPE_NAMES = {int(kind): kind.name.lower() for kind in GGMLQuantizationType}
_FILE_TYPES = {int(kind): kind.name.partition("_")[2] for kind in LlamaFileType if "_" in kind.name}
_HEAD_KINDS = {"eagle3": "EAGLE-3", "dflash": "DFlash", "gemma4-assistant": "Gemma 4 assistant"}
# By the tensor or the key that marks each.
_DFLASH_VARIANTS = {
    "markov_w1.weight": "DSpark",
    "selector_hidden.weight": "DFlash2",
    "lilicorr.hidden_size": "LiliCorr",
}
_RANK_POOLING = 4
_LENGTH_AT = struct.Struct("<Q").unpack_from
_FETCH_AGAIN = "Download it again."
SPLIT_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)


class Tensor(NamedTuple):
    shape: tuple[int, ...]  # the row's length first
    type_name: str  # ggml's, in lower case
    size: int


class _Array(NamedTuple):
    kind: int
    length: int
    offset: int
    end: int


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]  # an array is only located, not read
    tensors: dict[str, Tensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @functools.cached_property
    def bytes_by_type(self) -> Counter[str]:
        """Of the weight matrices."""
        sizes: Counter[str] = Counter()
        for shape, type_name, size in self.tensors.values():
            if len(shape) > 1:
                sizes[type_name] += size or math.prod(shape)
        return sizes

    @property
    def weight_bytes(self) -> int:
        return self.bytes_by_type.total()

    @property
    def quantization(self) -> str:
        return _FILE_TYPES.get(self.metadata.get("general.file_type", -1)) or (
            self.bytes_by_type.most_common(1)[0][0].upper()
        )

    @property
    def layers(self) -> int:
        """Without the blocks of an MTP head."""
        return self.number("block_count") - self.number("nextn_predict_layers")

    @functools.cached_property
    def head_kind(self) -> str | None:
        """Of the draft head in the file, if there is one. A model may state that it has one, and lack the tensors."""
        for mark, variant in _DFLASH_VARIANTS.items() if self.architecture == "dflash" else ():
            if mark in self.tensors or mark in self.metadata:
                return variant
        has_mtp = self.number("nextn_predict_layers") and self._has_tensors(f"blk.{self.layers}.nextn.")
        return _HEAD_KINDS.get(self.architecture, "MTP" if has_mtp else None)

    @property
    def is_only_a_head(self) -> bool:
        return self.architecture in _HEAD_KINDS or (self.head_kind == "MTP" and not self._has_tensors("blk.0."))

    @property
    def task(self) -> Task:
        pooling = self.number("pooling_type")
        if pooling == _RANK_POOLING or {"cls.weight", "cls.output.weight"} & self.tensors.keys():
            return "rerank"
        return "embed" if pooling or not (self.is_causal or self.architecture == "dflash") else "generate"

    @property
    def is_causal(self) -> bool:
        return self.metadata.get(f"{self.architecture}.attention.causal") is not False

    def _has_tensors(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.tensors)

    @property
    def vocabulary_size(self) -> int:
        tokens = self.metadata.get("tokenizer.ggml.tokens")
        return tokens.length if isinstance(tokens, _Array) else 0

    def number(self, key: str, default: int = 0) -> int:
        """One of the architecture's own settings, if it is a single whole number."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) and value >= 0 else default

    def numbers(self, key: str) -> list[int]:
        """The same, if it is a list of them."""
        values = self.array(f"{self.architecture}.{key}")
        return values if all(isinstance(value, int) for value in values) else []

    def array_bytes(self, key: str) -> bytes:
        """As the file has it, which is far quicker to compare."""
        found = self.metadata.get(key)
        with _mapped(self.path) as data:
            return data[found.offset : found.end] if isinstance(found, _Array) else b""

    def array(self, key: str) -> list[Any]:
        """Reads it from the file. Strings come as bytes."""
        found = self.metadata.get(key)
        if not isinstance(found, _Array):
            return []
        with _mapped(self.path) as data:
            if found.kind != GGUFValueType.STRING:
                return list(struct.unpack_from(f"<{found.length}{_SCALARS[found.kind]}", data, found.offset))
            strings = []
            end = found.offset
            for _ in range(found.length):
                start = end + 8
                end = start + _LENGTH_AT(data, end)[0]
                strings.append(data[start:end])
            return strings


def parts_of(path: Path) -> list[Path]:
    """Every file of a model, which is more than one if it is split."""
    part = SPLIT_PART.search(path.name)
    if not part:
        return [path]
    numbers = range(1, max(int(part[2]), 1) + 1)
    return [path.with_name(f"{path.name[: part.start()]}-{number:05}-of-{part[2]}{part[3]}") for number in numbers]


def read_header(path: Path, *, skim: bool = False, may_be_a_head: bool = False, any_task: bool = False) -> Header:
    """The header of a text generator's file, or with `any_task` an embedder's too, all parts of which are whole.

    `skim` jumps over the vocabulary, which is far quicker and can miss damage inside it.
    """
    header = _read_file(path, skim)
    (first, *rest) = parts_of(path)
    if path != first:
        raise _bad_file(path, "is a later part of a split model", f"Name the first part, {first.name}.")
    for other in rest:
        try:
            header.tensors.update(_read_file(other, skim).tensors)
        except BadFileError as error:
            error.problem = f"of its part {other.name}, {error.problem}"
            raise
    if header.is_only_a_head and not may_be_a_head:
        raise head_alone(header)
    _check_is_a_model(header, any_task)
    _check_sizes(header)
    return header


def read_sidecar(path: Path) -> Header:
    """The header of a projector or an adapter, or of any other GGUF file that is whole."""
    return _read_file(path, True)


def _read_file(path: Path, skim: bool) -> Header:
    if skim:
        # The jump may have been wrong, so only a full read may blame the file.
        with suppress(ModelError), _mapped(path) as data:
            return _Parser(path, data, skim).parse()
    with _mapped(path) as data:
        return _Parser(path, data, False).parse()


@contextmanager
def _mapped(path: Path) -> Iterator[mmap.mmap]:
    try:
        if path.is_dir():
            raise _bad_file(path, "is a folder", "Name a .gguf file.")
        if path.stat().st_size == 0:
            raise _bad_file(path, "is empty", _FETCH_AGAIN)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield data
    except OSError as error:
        message = f"Cannot read {path}: {reason(error)}. Check the path."
        raise BadFileError(message, f"it cannot be read: {reason(error)}") from error
    except (struct.error, OverflowError) as error:
        raise _bad_file(path, "is truncated: it ends inside its header", _FETCH_AGAIN) from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, skim: bool) -> None:
        self._path = path
        self._data = data
        self._skim = skim
        self._at = 4

    def parse(self) -> Header:
        if self._data[:4] != b"GGUF":
            raise _bad_file(self._path, "is not a GGUF file", "Download the model's .gguf file, or convert it.")
        version = self._scalar("I")
        if version > _NEWEST_VERSION:
            raise _bad_file(self._path, f"is too new: GGUF version {version}", "Upgrade localspec.")
        if version < 2:
            raise _bad_file(self._path, f"is too old: GGUF version {version}", "Download a current file.")
        count = self._count(_MAX_ENTRIES)
        entries = self._count(_MAX_ENTRIES)
        metadata = {self._string(): self._value() for _ in range(entries)}
        tensors: dict[str, Tensor] = {}
        data_bytes = max((self._tensor(tensors) for _ in range(count)), default=0)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not valid")
        needed = self._at + -self._at % alignment + data_bytes
        if count and needed > len(self._data):
            raise _bad_file(self._path, f"is truncated: {len(self._data):,} of {needed:,} bytes", _FETCH_AGAIN)
        return Header(self._path, metadata, tensors)

    def _tensor(self, tensors: dict[str, Tensor]) -> int:
        """Adds the next tensor to `tensors` and returns where its data ends."""
        name = self._string()
        axes = self._count(4, "I")
        *shape, type_id, offset = struct.unpack_from(f"<{axes}QIQ", self._data, self._at)
        self._at += 8 * axes + 12
        # llama.cpp may know types that the gguf package does not; it then checks their size itself.
        block, block_bytes = GGML_QUANT_SIZES.get(type_id, (1, 0))
        tensors[name] = Tensor(tuple(shape), _TYPE_NAMES.get(type_id, "other"), math.prod(shape) // block * block_bytes)
        return int(offset + tensors[name].size)

    def _value(self) -> Any:
        kind = self._scalar("I")
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._scalar(self._format(kind))
        kind = self._scalar("I")
        if kind == GGUFValueType.STRING:
            length = self._count(_MAX_STRINGS)
            start = self._at
            self._at = self._end_of_strings(length)
        else:
            length = self._scalar("Q")
            start = self._at
            self._at += length * struct.calcsize(self._format(kind))
        return _Array(kind, length, start, self._at)

    def _end_of_strings(self, count: int) -> int:
        data = self._data
        at = self._at
        if self._skim and count > 1000:
            # A vocabulary is nearly always followed by another of the tokenizer's keys, after that key's length.
            key_at = data.find(b"tokenizer.ggml.", at + 9 * count, at + 64 * count)
            if key_at >= 0:
                return key_at - 8
        for _ in range(count):
            at += 8 + _LENGTH_AT(data, at)[0]
        return at

    def _format(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self._damaged(f"it has a value of unknown type {kind}")
        return _SCALARS[kind]

    def _scalar(self, code: str) -> Any:
        (value,) = struct.unpack_from("<" + code, self._data, self._at)
        self._at += struct.calcsize(code)
        return value

    def _count(self, max_count: int, code: str = "Q") -> int:
        count: int = self._scalar(code)
        if count > max_count:
            raise self._damaged(f"its header has a count of {count:,} where the limit is {max_count:,}")
        return count

    def _string(self) -> str:
        length = self._count(1 << 26)
        self._at += length
        return self._data[self._at - length : self._at].decode(errors="replace")

    def _damaged(self, why: str) -> ModelError:
        return _bad_file(self._path, f"is damaged: {why}", _FETCH_AGAIN)


def _bad_file(path: Path, problem: str, way_out: str) -> BadFileError:
    return BadFileError(f"{path} {problem}. {way_out}", f"it {problem}")


def not_a_text_generator(path: Path, kind: str) -> ModelError:
    return BadFileError(
        f"{path} is not a text generator: it is {kind}. Choose a chat or instruct model.", f"it is {kind}"
    )


def head_alone(header: Header) -> BadFileError:
    problem = f"is a draft head ({header.head_kind}), which cannot run without its model"
    return _bad_file(header.path, problem, "Name that model, and give this file to --draft.")


def _check_is_a_model(header: Header, any_task: bool) -> None:
    metadata = header.metadata
    architecture = metadata.get("general.architecture")
    kind = None
    if architecture == "clip" or metadata.get("general.type") == "mmproj":
        kind = "an image or audio projector (mmproj)"
    elif metadata.get("general.type") in ("adapter", "imatrix"):
        kind = f"an {metadata['general.type']} file"
    elif header.task != "generate" and not any_task:
        kind = "an embedding or other non-causal model"
    elif not architecture or metadata.get("tokenizer.ggml.model") in (None, "none", "no_vocab"):
        kind = "a file with no tokenizer"
    elif not header.weight_bytes:
        kind = "a file with no weights"
    if kind:
        raise not_a_text_generator(header.path, kind)


def _check_sizes(header: Header) -> None:
    """llama.cpp asserts these, which would end the process."""

    def setting(key: str, default: object) -> Any:
        return header.metadata.get(f"{header.metadata['general.architecture']}.{key}", default)

    layers = setting("block_count", 1)
    experts = setting("expert_count", 0)
    used = setting("expert_used_count", 0)
    problem = None
    if layers not in range(1, _MAX_LAYERS + 1):
        problem = f"it has {layers} layers"
    elif experts not in range(_MAX_EXPERTS + 1) or not (
        isinstance(used, _Array) or used in range(min(experts, 1), int(experts) + 1)
    ):
        problem = f"it uses {used} of {experts} experts"
    elif setting("pooling_type", 0) not in range(_RANK_POOLING + 1):
        problem = f"its pooling type is {setting('pooling_type', 0)!r}"
    elif setting("rope.scaling.type", "none") not in ("none", "linear", "yarn", "longrope"):
        problem = f"its rope scaling is {setting('rope.scaling.type', '')!r}"
    if problem:
        raise _bad_file(header.path, f"is damaged or too new: {problem}", "Download it again, or upgrade localspec.")
