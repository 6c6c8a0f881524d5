"""A model's tokenizer."""

import ctypes

from localspec.backend.native import llama

# Drafts may pad their vocabulary differently, and name their first few special tokens differently.
_MOST_PADDING = 256
_FIRST_COMPARED_TOKEN = 5


class Vocabulary:
    def __init__(self, handle: int) -> None:
        self._handle = handle
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self._bos: int = llama.llama_vocab_bos(handle)
        self._adds_bos = bool(llama.llama_vocab_get_add_bos(handle)) and self._bos >= 0
        self.bos_text = self._special_text(self._bos)
        self.eos_text = self._special_text(llama.llama_vocab_eos(handle))

    def tokenize(self, text: str, *, is_prompt: bool = True) -> list[int]:
        """A prompt starts with one BOS if the model wants it, whether or not the text has its own."""
        raw = text.encode(errors="replace")
        room = len(raw) + 8
        while True:
            out = (llama.llama_token * room)()
            count = llama.llama_tokenize(self._handle, raw, len(raw), out, room, False, True)
            if count >= 0:
                break
            room = -count
        tokens: list[int] = out[:count]
        return [self._bos, *tokens] if is_prompt and self._adds_bos and tokens[:1] != [self._bos] else tokens

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """The token's bytes, which may be part of a character. Control tokens have none, unless `special`."""
        room = 64
        while True:
            out = ctypes.create_string_buffer(room)
            length = llama.llama_token_to_piece(self._handle, token, out, room, 0, special)
            if length >= 0:
                return out.raw[:length]
            room = -length

    def is_end(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self._handle, token))

    def difference_from(self, other: "Vocabulary") -> str | None:
        """Why the two cannot share token ids, if they cannot."""
        if abs(self.size - other.size) > _MOST_PADDING:
            return f"{self.size:,} tokens against {other.size:,}"
        text_of = llama.llama_vocab_get_text
        for token in range(_FIRST_COMPARED_TOKEN, min(self.size, other.size)):
            ours, theirs = text_of(self._handle, token), text_of(other._handle, token)
            if ours != theirs and self.piece(token) + other.piece(token):
                return f"token {token} is {ours.decode(errors='replace')!r} against {theirs.decode(errors='replace')!r}"
        return None

    def _special_text(self, token: int) -> str:
        return self.piece(token, special=True).decode(errors="replace") if 0 <= token < self.size else ""
