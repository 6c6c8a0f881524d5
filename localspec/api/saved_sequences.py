"""The disk cache's files, in the store's `kv-cache` folder. Several processes may share it.

A file has a line with the format's version, a line of JSON, the two parts of the state, and a CRC-32 of all that. Its
name is a hash of the model and its settings, and then one of its tokens.
"""

import hashlib
import json
import logging
import os
import tempfile
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from localspec.contracts.saving import ImageSpan, SavedSequence
from localspec.system import files

log = logging.getLogger("localspec")

_FIRST_LINE = b"localspec kv 1\n"
_SUFFIX = ".kv"
_PARTIAL = ".partial"
_MAX_DESCRIPTION_BYTES = 2**26
_CHECKSUM_BYTES = 4
_MAX_IDLE_SECONDS = 30 * 24 * 3600
_MAX_WRITING_SECONDS = 600  # after which a partial file is a killed process's
_DAMAGE = (OSError, ValueError, TypeError, KeyError, RecursionError)


class SavedSequences:
    def __init__(self, identity: object, max_bytes: int) -> None:
        """`identity` is everything that the cache's numbers depend on, other than the tokens."""
        self._folder = files.home() / "kv-cache"
        self._prefix = _hash(repr(identity).encode()) + "-"
        self._max_bytes = max_bytes
        self._cells: dict[str, Sequence[int]] = {}
        self._has_warned = False
        self._evict(0)

    def entries(self) -> Mapping[str, Sequence[int]]:
        names = [path.name for path in self._paths() if path.name.startswith(self._prefix)]
        self._cells = {name: cells for name in names if (cells := self._cells.get(name) or self._cells_of(name))}
        return self._cells

    def read(self, name: str) -> SavedSequence | None:
        path = self._folder / name
        try:
            with path.open("rb") as file:
                head, description = self._head(file, name)
                parts = [bytearray(size) for size in description["sizes"]]
                for part in parts:
                    file.readinto(part)
                if file.read() != _checksum([head, *parts]):
                    raise ValueError("the checksum differs")
            saved = SavedSequence(description["cells"], [ImageSpan(*span) for span in description["images"]], *parts)
        except MemoryError:
            return None
        except _DAMAGE:
            self.remove(name)
            return None
        with suppress(OSError):
            os.utime(path)
        return saved

    def write(self, saved: SavedSequence) -> None:
        """There is no fsync, which would hold up the reply: what a power cut damages fails its checksum."""
        parts = [saved.state, saved.write_order]
        description = {"cells": saved.cells, "images": saved.images, "sizes": list(map(len, parts))}
        head = _FIRST_LINE + json.dumps(description, separators=(",", ":")).encode() + b"\n"
        size = len(head) + sum(map(len, parts)) + _CHECKSUM_BYTES
        if size > self._max_bytes:
            self._warn(
                f"A prompt's cache takes {files.size_text(size)}, more than --disk-cache allows. It is not kept."
            )
            return
        self._evict(size)
        partial = None
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(_PARTIAL, ".", self._folder)  # which only its owner can read
            with os.fdopen(descriptor, "wb") as file:
                file.writelines([head, *parts, _checksum([head, *parts])])
            Path(partial).replace(self._folder / self._name_of(saved.cells))
        except OSError as error:
            self._warn(f"The disk cache cannot be written in {self._folder}: {files.reason(error)}.")
        finally:
            if partial:
                self.remove(Path(partial).name)

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).unlink()

    def _cells_of(self, name: str) -> Sequence[int]:
        try:
            with (self._folder / name).open("rb") as file:
                cells: list[int] = self._head(file, name)[1]["cells"]
                return cells
        except _DAMAGE:
            self.remove(name)
            return ()

    def _head(self, file: BinaryIO, name: str) -> tuple[bytes, Any]:
        first = file.read(len(_FIRST_LINE))
        line = file.readline(_MAX_DESCRIPTION_BYTES)
        description = json.loads(line)
        size = file.tell() + sum(description["sizes"]) + _CHECKSUM_BYTES
        is_whole = size == os.fstat(file.fileno()).st_size
        if first != _FIRST_LINE or not is_whole or name != self._name_of(description["cells"]):
            raise ValueError("it is not what its name says")
        return first + line, description

    def _name_of(self, cells: Sequence[int]) -> str:
        return self._prefix + _hash(_FIRST_LINE + repr(cells).encode()) + _SUFFIX

    def _evict(self, room: int) -> None:
        """Of every model's entries, keeps the most recently used that leave this many bytes."""
        states = {}
        for path in self._paths():
            with suppress(OSError):
                states[path.name] = path.stat()
        for name in sorted(states, key=lambda name: states[name].st_mtime, reverse=True):
            age = time.time() - states[name].st_mtime
            if name.endswith(_PARTIAL):
                if age > _MAX_WRITING_SECONDS:
                    self.remove(name)
                continue
            room += states[name].st_size
            if room > self._max_bytes or age > _MAX_IDLE_SECONDS:
                self.remove(name)

    def _paths(self) -> list[Path]:
        with suppress(OSError):
            return [path for path in self._folder.iterdir() if path.suffix in (_SUFFIX, _PARTIAL)]
        return []

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            log.warning("%s", message)
        self._has_warned = True


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _checksum(parts: Sequence[bytes | bytearray]) -> bytes:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum.to_bytes(_CHECKSUM_BYTES, "big")
