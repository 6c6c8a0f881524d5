"""An image as a model reads it: runs of tokens, and blocks of rows that a projector makes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

PLACEHOLDER = 0  # the token that stands for each of a block's rows, wherever a real id is needed


@dataclass(frozen=True)
class ImageBlock:
    """A whole image or one tile of it. Each row takes a cell of the KV cache."""

    data: bytes = field(repr=False)  # the image's file
    index: int  # among the image's parts
    cells: range  # ids below 0, which are no token's and no other block's, so that the cache tells images apart
    positions: int  # fewer than its cells under M-RoPE
    needs_one_pass: bool  # its rows attend to each other both ways


class PlacedBlock(NamedTuple):
    start: int  # in the prompt
    block: ImageBlock

    @property
    def end(self) -> int:
        return self.start + len(self.block.cells)


class ImageReader(Protocol):
    def parts(self, data: bytes) -> Sequence[Sequence[int] | ImageBlock]:
        """What stands for the image in a prompt. Threads may share this."""


def without_images(tokens: list[int], images: Sequence[PlacedBlock]) -> list[int]:
    """The same list, if there are none."""
    if not images:
        return tokens
    text: list[int] = []
    start = 0
    for image in images:
        text += tokens[start : image.start]
        start = image.end
    return text + tokens[start:]
