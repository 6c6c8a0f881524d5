"""Between tokens and bytes by table, for when a tokenizer's own rules do not apply."""

import itertools
import re
from collections.abc import Iterable, Sequence

_MAX_PIECE_BYTES = 64
_SHARED_CHARACTERS = 8


class Spelling:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces
        # Where a byte token and an ordinary one are spelled alike, the ordinary one comes later and is the one in use.
        self._tokens = {piece: token for token, piece in enumerate(pieces)}

    def text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.pieces[token] for token in tokens)

    def longest(self, text: bytes) -> int | None:
        """The longest token that the text starts with."""
        starts = (text[:length] for length in range(min(len(text), _MAX_PIECE_BYTES), 0, -1))
        return next((self._tokens[start] for start in starts if start in self._tokens), None)

    def cut(self, text: bytes) -> list[int]:
        """Into tokens, longest first, as far as there are any."""
        tokens = []
        at = 0
        while (token := self.longest(text[at : at + _MAX_PIECE_BYTES])) is not None:
            tokens.append(token)
            at += len(self.pieces[token])
        return tokens


def pattern_for(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of them. Shared starts are written once, so a thousand cost little more than one."""

    def choice(rests: list[str], depth: int) -> str:
        if depth == _SHARED_CHARACTERS or len(rests) == 1:
            return "|".join(map(re.escape, rests))
        return "|".join(
            f"{re.escape(first)}(?:{choice([rest[1:] for rest in group], depth + 1)})"
            for first, group in itertools.groupby(rests, lambda rest: rest[:1])
        )

    ordered = sorted(set(filter(None, texts)), reverse=True)
    return re.compile(choice(ordered, 0) or "(?!)")
