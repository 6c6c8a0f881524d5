"""A model's tokenizer, and a grammar over its tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """A grammar. `ahead` is the drafted tokens that follow what has been committed."""

    def commit(self, token: int) -> None: ...

    def allowed(self, ahead: Sequence[int]) -> NDArray[np.bool_] | None:
        """By token id. None if `ahead` is itself not allowed."""

    def allows(self, tokens: Sequence[int]) -> bool: ...

    def forced(self, ahead: Sequence[int]) -> int | None:
        """The next token, if there is no choice."""


class Tokenizer(Protocol):
    size: int
    bos_text: str
    eos_text: str
    fill_in_markers: tuple[int, int, int] | None  # before the prefix, the suffix and the middle

    @property
    def pieces(self) -> Sequence[bytes]:
        """Every token's bytes, with control tokens spelled out."""

    def tokenize(self, text: str, *, is_prompt: bool = True) -> list[int]: ...

    def piece(self, token: int) -> bytes: ...

    def is_end(self, token: int) -> bool: ...

    def spell_out(self, texts: Sequence[str]) -> None:
        """From now on, `piece` gives the text of the control tokens that are spelled like these."""
