"""A sequence of the KV cache as bytes, and a place to keep those."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol


class ImageSpan(NamedTuple):
    """Where a sequence holds an image's block."""

    start: int
    cells: int
    positions: int


class SavedSequence(NamedTuple):
    cells: list[int]
    images: list[ImageSpan]
    state: bytearray  # llama.cpp's
    write_order: bytearray  # our kernels', if they hold the cache


class SavingCache(Protocol):
    rewinds_once_restored: bool  # a recurrent state or a sliding window is saved only as it is at the end

    def save(self, sequence: int) -> SavedSequence | None: ...

    def restore(self, sequence: int, saved: SavedSequence) -> bool:
        """Replaces what the sequence holds. After a failure it is empty."""


class SequenceStore(Protocol):
    """Of one model with one set of settings. Nothing here raises: trouble only costs time."""

    def entries(self) -> Mapping[str, Sequence[int]]:
        """Each one's cells, by its name."""

    def read(self, name: str) -> SavedSequence | None:
        """None for one that is gone or damaged."""

    def write(self, saved: SavedSequence) -> None: ...

    def remove(self, name: str) -> None: ...
