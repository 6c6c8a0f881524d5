"""Reads a safetensors file. The safetensors package cannot give bfloat16 without torch."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX_HEADER = 100 * 2**20
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Safetensors:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > _MAX_HEADER:
                raise ValueError(f"{path.name} is not a safetensors file")
            self._entries: dict[str, Any] = json.loads(file.read(length))
        self._entries.pop("__metadata__", None)
        self._data_at = 8 + length
        self.shapes = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}

    def read(self, name: str) -> NDArray[np.float32]:
        entry = self._entries[name]
        shape = self.shapes[name]
        offset = self._data_at + entry["data_offsets"][0]
        stored = np.fromfile(self._path, _STORED_AS[entry["dtype"]], math.prod(shape), offset=offset)
        if stored.size != math.prod(shape):
            raise ValueError(f"{self._path.name} is truncated")
        if entry["dtype"] == "BF16":
            stored = np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
        return stored.astype(np.float32, copy=False).reshape(shape)
