"""A model's tokenizer."""

import ctypes
import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from localspec.backend.native import llama, logged_errors
from localspec.contracts.spelling import pattern_for
from localspec.contracts.text import continuation
from localspec.errors import ModelError
from localspec.system.interrupts import interrupts_deferred

_TURNS_AT_ONCE = 128
_RUN = re.compile(r"[^\W\d_]+|\d+|[\W_]+")
_HALF_A_RUN = 2048
_SPECIAL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
_SPACES = " \t\n\r\f\v"


class Vocabulary:
    def __init__(self, handle: int) -> None:
        self._handle = handle
        self.size: int = llama.llama_vocab_n_tokens(handle)
        self._bos: int = llama.llama_vocab_bos(handle)
        self._adds_bos = bool(llama.llama_vocab_get_add_bos(handle)) and self._bos >= 0
        self.bos_text = self._special_text(self._bos)
        self.eos_text = self._special_text(llama.llama_vocab_eos(handle))
        markers = (
            llama.llama_vocab_fim_pre(handle),
            llama.llama_vocab_fim_suf(handle),
            llama.llama_vocab_fim_mid(handle),
        )
        self.fill_in_markers: tuple[int, int, int] | None = markers if min(markers) >= 0 else None
        self.repository_markers: tuple[int, int] = llama.llama_vocab_fim_rep(handle), llama.llama_vocab_fim_sep(handle)
        self._spelled_out: set[int] = set()
        self._splits_words = llama.llama_vocab_type(handle) == llama.LLAMA_VOCAB_TYPE_BPE
        ends = (
            token for token in (llama.llama_vocab_eos(handle), llama.llama_vocab_eot(handle)) if 0 <= token < self.size
        )
        self._ends_of_turns = [self._special_text(end) for end in ends if llama.llama_vocab_is_control(handle, end)]
        count = ctypes.c_int32()
        suppressed = llama.llama_vocab_get_suppress_tokens(handle, ctypes.byref(count))
        self.suppressed: Sequence[int] = [suppressed[at] for at in range(count.value)]

    @functools.cached_property
    def controls(self) -> Mapping[str, int]:
        return self._tokens_with(llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN)

    @functools.cached_property
    def added(self) -> Mapping[str, int]:
        tokens = self._tokens_with(llama.LLAMA_TOKEN_ATTR_USER_DEFINED)
        return {text: token for text, token in tokens.items() if text not in self.controls}

    @functools.cached_property
    def _attributes(self) -> NDArray[np.int32]:
        return np.fromiter(map(llama.llama_vocab_get_attr, itertools.repeat(self._handle), range(self.size)), np.int32)

    def _tokens_with(self, attributes: int) -> dict[str, int]:
        tokens = np.flatnonzero(self._attributes & attributes).tolist()
        return {text: token for token in tokens if (text := self._special_text(token))}

    def spell_out(self, texts: Sequence[str]) -> None:
        self._spelled_out.update(self.controls[text] for text in texts)

    def tokenize(self, text: str, *, is_prompt: bool = True) -> list[int]:
        """A prompt starts with one BOS if the model wants it, whether or not the text has its own."""
        tokens = [token for part in self._parts(text) for token in self._tokenize(part)]
        return self._as_prompt(tokens) if is_prompt else tokens

    def framing(self) -> tuple[list[int], list[int]]:
        """The tokens that the file asks for before and after a text."""
        bare = self._tokenize("a")
        framed = self._tokenize("a", is_framed=True)
        start = framed.index(bare[0]) if bare else int(self._adds_bos)
        return framed[:start], framed[start + len(bare) :]

    @property
    def separator(self) -> list[int]:
        """What it asks for between two texts."""
        token = llama.llama_vocab_sep(self._handle)
        return [token] if llama.llama_vocab_get_add_sep(self._handle) and token >= 0 else []

    def as_plain_parts(self, text: str) -> list[str]:
        """Cut inside each control token's spelling, for `tokenize_parts`."""
        return _cut(text, [found.start() + 1 for found in self._control_pattern.finditer(text)])

    def tokenize_parts(self, parts: Sequence[str], *, is_prompt: bool = True) -> list[int]:
        """From a part's first control token to its last, it is read as usual. The text between those is plain."""
        tokens: list[int] = []
        plain: list[str] = []
        for part in parts:
            found = list(self._control_pattern.finditer(part))
            if not found:
                plain.append(part)
                continue
            plain.append(part[: found[0].start()])
            if self._strips(found[0][0], llama.LLAMA_TOKEN_ATTR_LSTRIP):
                plain[-1] = plain[-1].rstrip(_SPACES)
            tokens += self._tokenize_plain(plain)
            tokens += self.tokenize(part[found[0].start() : found[-1].end()], is_prompt=False)
            rest = part[found[-1].end() :]
            plain = [rest.lstrip(_SPACES) if self._strips(found[-1][0], llama.LLAMA_TOKEN_ATTR_RSTRIP) else rest]
        tokens += self._tokenize_plain(plain)
        return self._as_prompt(tokens) if is_prompt else tokens

    def _tokenize_plain(self, parts: list[str]) -> list[int]:
        """llama.cpp finds added tokens in any text, so one that spans two parts needs them tokenized apart."""
        text = "".join(parts)
        if self._added_pattern.findall(text) != [
            found for part in parts for found in self._added_pattern.findall(part)
        ]:
            rest = (token for part in parts[1:] for token in continuation(self, part))
            return [*self.tokenize(parts[0], is_prompt=False), *rest]
        pieces = _cut(text, self._cuts_in_long_runs(text))
        return [token for piece in pieces for token in self._tokenize(piece, parses_controls=False)]

    @functools.cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return pattern_for(self.controls)

    @functools.cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return pattern_for(self.added)

    def _strips(self, control: str, side: int) -> bool:
        return bool(self._attributes[self.controls[control]] & side)

    def _as_prompt(self, tokens: list[int]) -> list[int]:
        return [self._bos, *tokens] if self._adds_bos and tokens[:1] != [self._bos] else tokens

    def _parts(self, text: str) -> list[str]:
        return _cut(text, [*self._cuts_between_turns(text), *self._cuts_in_long_runs(text)])

    def _cuts_between_turns(self, text: str) -> list[int]:
        """llama.cpp's time grows with the square of a text's control tokens. A cut before one changes no token."""
        marker = max(self._ends_of_turns, key=text.count, default="")
        starts = [found.start() for found in re.finditer(re.escape(marker), text)] if marker else []
        return starts[_TURNS_AT_ONCE::_TURNS_AT_ONCE]

    def _cuts_in_long_runs(self, text: str) -> list[int]:
        """Some splitters recurse once for each character of a word, and a very long one overflows the stack."""
        places = range(_HALF_A_RUN, len(text) - _HALF_A_RUN, _HALF_A_RUN) if self._splits_words else ()
        return [at for at in places if _RUN.fullmatch(text, at - _HALF_A_RUN, at + _HALF_A_RUN)]

    def _tokenize(self, text: str, *, parses_controls: bool = True, is_framed: bool = False) -> list[int]:
        raw = text.encode(errors="replace")
        room = len(raw) + 8
        while True:
            out = (llama.llama_token * room)()
            count = llama.llama_tokenize(self._handle, raw, len(raw), out, room, is_framed, parses_controls)
            if count >= 0:
                return list(out[:count])
            room = -count

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """The token's bytes, which may be part of a character. Control tokens have none, unless `special`."""
        room = 64
        while True:
            out = ctypes.create_string_buffer(room)
            length = llama.llama_token_to_piece(
                self._handle, token, out, room, 0, special or token in self._spelled_out
            )
            if length >= 0:
                return out.raw[:length]
            room = -length

    def text_of(self, tokens: Sequence[int]) -> str:
        """With control tokens spelled out, and without the spaces that this tokenizer puts before texts."""
        adds_a_space = b"".join(map(self.piece, self._tokenize("a"))).startswith(b" ")
        is_at_a_start = True
        pieces = []
        for token in tokens:
            piece = self.piece(token, special=True)
            pieces.append(piece.removeprefix(b" ") if adds_a_space and is_at_a_start else piece)
            is_at_a_start = bool(self._attributes[token] & _SPECIAL)
        return b"".join(pieces).decode(errors="replace")

    def is_end(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self._handle, token))

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """Every token's `piece`, with control tokens spelled out."""
        return [self.piece(token, special=True) for token in range(self.size)]

    def _special_text(self, token: int) -> str:
        return self.piece(token, special=True).decode(errors="replace") if 0 <= token < self.size else ""


def _cut(text: str, places: Sequence[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise(sorted({0, len(text), *places}))]


@contextmanager
def vocabulary_of(path: Path) -> Iterator[Vocabulary]:
    """Loads a file's tokenizer without its weights."""
    params = llama.llama_model_default_params()
    params.vocab_only = True
    logged_errors()
    with interrupts_deferred():
        handle = llama.llama_model_load_from_file(os.fsencode(path), params)
    if not handle:
        raise ModelError(f"llama.cpp cannot load the tokenizer ({logged_errors()})")
    try:
        yield Vocabulary(llama.llama_model_get_vocab(handle))
    finally:
        llama.llama_model_free(handle)
