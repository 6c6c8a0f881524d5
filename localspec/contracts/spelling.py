"""Between tokens and bytes by table, for when a tokenizer's own rules do not apply."""

from collections.abc import Sequence

_MAX_PIECE_BYTES = 64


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
