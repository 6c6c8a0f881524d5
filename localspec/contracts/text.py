"""A model's tokenizer, and a grammar over its tokens."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # by token id

# Text is tokenized after this, so that a tokenizer which starts texts with a space adds none.
_SENTINEL = "\x02"


class Constraint(Protocol):
    """What a reply may go on with. `ahead` is the drafted tokens that follow what has been committed.

    A look along a draft changes nothing and never raises: any trouble there counts as "not allowed". Only
    `allowed(())` can raise, and then just what plain decoding meets at that position.
    """

    def commit(self, token: int) -> None: ...

    def allowed(self, ahead: Sequence[int]) -> Mask | None:
        """None if `ahead` is itself not allowed."""

    def allows(self, tokens: Sequence[int]) -> bool: ...

    def forced(self, ahead: Sequence[int]) -> int | None:
        """The next token, if there is no choice."""


class Tokenizer(Protocol):
    size: int
    bos_text: str
    eos_text: str
    fill_in_markers: tuple[int, int, int] | None  # before the prefix, the suffix and the middle
    repository_markers: tuple[int, int]  # before its name and before each file, or negative where there is none
    suppressed: Sequence[int]  # tokens that the file says must never be written

    @property
    def controls(self) -> Mapping[str, int]:
        """The special tokens that show no text, by how they are spelled."""

    @property
    def added(self) -> Mapping[str, int]:
        """Those that do."""

    @property
    def pieces(self) -> Sequence[bytes]:
        """Every token's bytes, with control tokens spelled out."""

    def tokenize(self, text: str, *, is_prompt: bool = True) -> list[int]: ...

    def tokenize_parts(self, parts: Sequence[str], *, is_prompt: bool = True) -> list[int]:
        """A prompt, joined. Where a special token's spelling spans two parts, it is plain text."""

    def piece(self, token: int) -> bytes: ...

    def is_end(self, token: int) -> bool: ...

    def spell_out(self, texts: Sequence[str]) -> None:
        """From now on, `piece` gives the text of the control tokens that are spelled like these."""


def continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of text that goes on from other text."""
    skipped = len(tokenizer.tokenize(_SENTINEL, is_prompt=False))
    return tokenizer.tokenize(_SENTINEL + text, is_prompt=False)[skipped:]
