"""Reads and checks a GGUF file's header, so that a bad file gets a message before llama.cpp can abort on it.

The gguf package's reader is not used here: it takes seconds on a large vocabulary and trusts the file's counts.
"""

import math
import mmap
import re
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from localspec.errors import ModelError
from localspec.files import reason

_NEWEST_VERSION = 3
_MOST_ENTRIES = 1 << 16
_MOST_STRINGS = 1 << 23
_MOST_LAYERS, _MOST_EXPERTS = 512, 1024
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
_FETCH_AGAIN = "Download it again."


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]  # without the arrays
    bytes_by_type: Counter[str]  # of the weight matrices, by ggml's type name in lower case

    @property
    def weight_bytes(self) -> int:
        return self.bytes_by_type.total()


def read_header(path: Path) -> Header:
    """The header of a text generator's file, all parts of which are whole."""
    header = _read_file(path)
    if part := _PART.search(path.name):
        first, *rest = (
            path.with_name(f"{path.name[: part.start()]}-{number:05}-of-{part[2]}{part[3]}")
            for number in range(1, max(int(part[2]), 1) + 1)
        )
        if path != first:
            raise ModelError(f"{path} is a later part of a split model. Name the first part, {first.name}.")
        for other in rest:
            header.bytes_by_type.update(_read_file(other).bytes_by_type)
    _check_is_text_generator(header)
    _check_sizes(header)
    return header


def _read_file(path: Path) -> Header:
    try:
        if path.is_dir():
            raise ModelError(f"{path} is a folder. Name a .gguf file.")
        if path.stat().st_size == 0:
            raise ModelError(f"{path} is empty. {_FETCH_AGAIN}")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(path, data).parse()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {reason(error)}. Check the path.") from error
    except (struct.error, OverflowError) as error:
        raise ModelError(f"{path} is truncated: it ends inside its header. {_FETCH_AGAIN}") from error


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, 4

    def parse(self) -> Header:
        if self._data[:4] != b"GGUF":
            raise ModelError(f"{self._path} is not a GGUF file. Download the model's .gguf file, or convert it.")
        version = self._scalar("I")
        if version > _NEWEST_VERSION:
            raise ModelError(f"{self._path} is too new: GGUF version {version}. Upgrade localspec.")
        if version < 2:
            raise ModelError(f"{self._path} is too old: GGUF version {version}. Download a current file.")
        tensors, entries = self._count(_MOST_ENTRIES), self._count(_MOST_ENTRIES)
        metadata = {self._string(): self._value() for _ in range(entries)}
        sizes: Counter[str] = Counter()
        data_bytes = max((self._tensor(sizes) for _ in range(tensors)), default=0)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not valid")
        needed = self._at + -self._at % alignment + data_bytes
        if tensors and needed > len(self._data):
            raise ModelError(f"{self._path} is truncated: {len(self._data):,} of {needed:,} bytes. {_FETCH_AGAIN}")
        return Header(self._path, metadata, sizes)

    def _tensor(self, sizes: Counter[str]) -> int:
        """Counts the next tensor in `sizes` and returns where its data ends."""
        self._string()
        shape = [self._scalar("Q") for _ in range(self._count(4, "I"))]
        type_id, offset = self._scalar("I"), self._scalar("Q")
        # llama.cpp may know types that the gguf package does not; it then checks their size itself.
        block, block_bytes = GGML_QUANT_SIZES.get(type_id, (1, 0))
        size = math.prod(shape) // block * block_bytes
        if len(shape) > 1:
            sizes[GGMLQuantizationType(type_id).name.lower() if block_bytes else "other"] += size or math.prod(shape)
        return int(offset + size)

    def _value(self) -> Any:
        kind = self._scalar("I")
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._scalar(self._format(kind))
        kind = self._scalar("I")
        if kind == GGUFValueType.STRING:
            count, length_at = self._count(_MOST_STRINGS), struct.Struct("<Q").unpack_from
            data, at = self._data, self._at
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
            self._at = at
        else:
            size = self._scalar("Q") * struct.calcsize(self._format(kind))
            self._at += size
        return None

    def _format(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self._damaged(f"it has a value of unknown type {kind}")
        return _SCALARS[kind]

    def _scalar(self, code: str) -> Any:
        (value,) = struct.unpack_from("<" + code, self._data, self._at)
        self._at += struct.calcsize(code)
        return value

    def _count(self, most: int, code: str = "Q") -> int:
        count: int = self._scalar(code)
        if count > most:
            raise self._damaged(f"its header has a count of {count:,} where the limit is {most:,}")
        return count

    def _string(self) -> str:
        length = self._count(1 << 26)
        self._at += length
        return self._data[self._at - length : self._at].decode(errors="replace")

    def _damaged(self, why: str) -> ModelError:
        return ModelError(f"{self._path} is damaged: {why}. {_FETCH_AGAIN}")


def not_a_text_generator(path: Path, kind: str) -> ModelError:
    return ModelError(f"{path} is not a text generator: it is {kind}. Choose a chat or instruct model.")


def _check_is_text_generator(header: Header) -> None:
    metadata = header.metadata
    architecture = metadata.get("general.architecture")
    kind = None
    if architecture == "clip" or metadata.get("general.type") == "mmproj":
        kind = "an image or audio projector (mmproj)"
    elif metadata.get("general.type") in ("adapter", "imatrix"):
        kind = f"an {metadata['general.type']} file"
    elif metadata.get(f"{architecture}.attention.causal") is False or metadata.get(f"{architecture}.pooling_type"):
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

    layers, experts, used = setting("block_count", 1), setting("expert_count", 0), setting("expert_used_count", 0)
    problem = None
    if layers not in range(1, _MOST_LAYERS + 1):
        problem = f"it has {layers} layers"
    elif experts not in range(_MOST_EXPERTS + 1) or used not in (None, *range(min(experts, 1), int(experts) + 1)):
        problem = f"it uses {used} of {experts} experts"
    elif setting("rope.scaling.type", "none") not in ("none", "linear", "yarn", "longrope"):
        problem = f"its rope scaling is {setting('rope.scaling.type', '')!r}"
    if problem:
        raise ModelError(f"{header.path} is damaged or too new: {problem}. Download it again, or upgrade localspec.")
