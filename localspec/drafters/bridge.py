"""Drafts with a small model that has another tokenizer, bridged through text.

The target's tokens are spelled out and tokenized again for the draft model. Its next bytes are then cut into the
target's tokens, longest first. A wrong cut is only a rejected draft, so the reply stays exact.
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from localspec.contracts.backend import Backend, Logits
from localspec.contracts.spelling import Spelling
from localspec.contracts.text import Tokenizer
from localspec.drafters import correction
from localspec.drafters.candidates import likeliest_tokens, rated, sibling
from localspec.drafters.gate import Gate
from localspec.drafters.runner import Query, Runner
from localspec.speculation.drafter import Drafter, Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate

# Only the last tokens are tokenized again for each draft token. Text without spaces is cut anywhere, but less often.
_OPEN_TOKENS = 32
_MAX_OPEN_TOKENS = 128
_MAX_PASSES = 8


@dataclass
class _Translation:
    gate: Gate = field(default_factory=Gate)
    own_logits: correction.OwnLogits = field(default_factory=correction.OwnLogits)
    closed: int = 0  # how many of the request's tokens `tokens` stands for, for good
    tokens: list[int] = field(default_factory=list)
    # Bytes that the model wrote past its last candidate, which hold if that one is the last of this many tokens.
    surplus: bytes = b""
    surplus_after: tuple[int, int] = (0, 0)
    # Roughly how many of the request's tokens the model has read, for as long as its cache keeps this length.
    read: int = 0
    cache_length: int | None = None


@dataclass
class _Continuation:
    """The draft model's likeliest next bytes, up to a place where any tokenizer may cut."""

    tip: Tip
    text: bytes = b""
    confidence: float = 1
    tokens: list[int] = field(default_factory=list)  # the model's own, while it is still writing
    committed: int = 0
    others: list[tuple[int, float]] = field(default_factory=list)  # the model's own that could have come first


class BridgedDrafter(Drafter[_Translation]):
    name = "the draft model"
    runs_a_model = True

    def __init__(self, backend: Backend, tokenizer: Tokenizer, target_tokenizer: Tokenizer) -> None:
        self.cache = backend
        self._runner = Runner(backend)
        self._tokenizer = tokenizer
        self._own = Spelling(tokenizer.pieces)
        self._target = Spelling(target_tokenizer.pieces)
        self._target_ids = np.array([self._target.longest(piece) or 0 for piece in tokenizer.pieces], np.intp)
        self.correction_weight = correction.WEIGHT
        self._adds_space = self._own.text(tokenizer.tokenize("a", is_prompt=False)).startswith(b" ")

    def prepare(self, request: RequestState) -> _Translation:
        return _Translation()

    def propose(self, tips: Sequence[Tip]) -> list[list[Candidate]]:
        continuations = [self._begin(tip, len(tips)) for tip in tips]
        for _ in range(_MAX_PASSES):
            if unfinished := [continuation for continuation in continuations if continuation.tokens]:
                self._extend(unfinished)
        return [self._candidates(continuation) for continuation in continuations]

    def _begin(self, tip: Tip, sharers: int) -> _Continuation:
        request = tip.request
        translation = self.state_of(request)
        place = len(request.tokens) + len(tip.path), (tip.path or request.tokens)[-1]
        if translation.surplus_after == place and _is_whole(translation.surplus):
            return _Continuation(tip, translation.surplus)
        if not translation.gate.admit(tip, self._unread(tip), sharers):
            return _Continuation(tip)
        tokens = self._translated(request, tip.path)
        if not 0 < len(tokens) <= self._runner.backend.context_size:
            return _Continuation(tip)
        if not self._runner.catch_up(tip, tokens, self._runner.uncached(request, tokens), translation.gate):
            return _Continuation(tip)
        committed = len(self._translated(request, ())) if tip.path else len(tokens)
        return _Continuation(tip, tokens=tokens, committed=committed)

    def _unread(self, tip: Tip) -> int:
        """An estimate, since translating at every step would slow a reply that the model cannot help."""
        request = tip.request
        translation = self.state_of(request)
        if len(self._runner.backend.cached(request.sequence)) != translation.cache_length:
            self._note_read(tip, self._runner.uncached(request, self._translated(request, tip.path)))
        return max(len(request.tokens) + len(tip.path) - translation.read, 1)

    def _note_read(self, tip: Tip, unread: int) -> None:
        request = tip.request
        translation = self.state_of(request)
        translation.read = len(request.tokens) + len(tip.path) - unread
        translation.cache_length = len(self._runner.backend.cached(request.sequence))

    def _extend(self, continuations: Sequence[_Continuation]) -> None:
        queries = [self._query(continuation) for continuation in continuations]
        for continuation, rows in zip(continuations, self._runner.run(queries), strict=True):
            ranked = [] if rows is None else self._ranked(continuation, rows)
            if not ranked or self._tokenizer.is_end(ranked[0][0]):
                continuation.tokens = []
                continue
            (token, probability), *others = ranked
            if not continuation.text:
                continuation.others = others
            # What ends a run of white space says only where to cut it.
            if not continuation.text.isspace():
                continuation.confidence *= probability
            continuation.text += self._own.pieces[token]
            continuation.tokens = [] if _is_whole(continuation.text) else [*continuation.tokens, token]

    def _query(self, continuation: _Continuation) -> Query:
        request = continuation.tip.request
        tokens = continuation.tokens
        is_first = not (continuation.text or continuation.tip.path)
        # The row before the last stands at the target's last place only if both models end in the same piece.
        wants_last_logits = (
            is_first
            and self.state_of(request).own_logits.for_last(request.tokens) is None
            and self._own.pieces[tokens[-1]] == self._target.pieces[request.text_tokens[-1]]
        )
        return Query(request, tokens, 2 if wants_last_logits else 1, max(len(tokens) - continuation.committed, 0))

    def _ranked(self, continuation: _Continuation, rows: Logits) -> list[tuple[int, float]]:
        tip = continuation.tip
        request = tip.request
        self._note_read(tip, 0)
        if continuation.text:
            return likeliest_tokens(tip, rows[-1])
        own_logits = self.state_of(request).own_logits
        shift = None
        if not tip.path and request.last_logits is not None:
            own = rows[0] if len(rows) == 2 else own_logits.for_last(request.tokens)
            if own is not None:
                weight = self.correction_weight
                shift = partial(correction.shift, weight, request.last_logits, own, target_ids=self._target_ids)
        ranked = likeliest_tokens(tip, rows[-1], shift)
        own_logits.note(request.tokens, tip.path, rows[-1])
        return ranked

    def _candidates(self, continuation: _Continuation) -> list[Candidate]:
        tip = continuation.tip
        token = self._target.longest(continuation.text)
        if token is None:
            return []
        translation = self.state_of(tip.request)
        translation.surplus = continuation.text[len(self._target.pieces[token]) :]
        translation.surplus_after = len(tip.request.tokens) + len(tip.path) + 1, token
        candidate = rated(tip, token, continuation.confidence)
        tip.request.planner.note_model_candidate(candidate)
        candidates = {token: candidate}
        for own_token, probability in continuation.others:
            if (other := self._target.longest(self._own.pieces[own_token])) is not None:
                candidates.setdefault(other, sibling(tip, other, probability))
        return list(candidates.values())

    def _translated(self, request: RequestState, path: Sequence[int]) -> list[int]:
        translation = self.state_of(request)
        text = request.text_tokens
        if cut := self._cut(text, translation.closed):
            translation.tokens += self._tokenized(text[translation.closed : cut], translation.closed == 0)
            translation.closed = cut
        open_tokens = [*text[translation.closed :], *path]
        return translation.tokens + self._tokenized(open_tokens, translation.closed == 0)

    def _cut(self, tokens: Sequence[int], closed: int) -> int | None:
        """A late place before a word, where tokenizing in two parts gives what tokenizing the whole would."""
        if len(tokens) - closed <= _OPEN_TOKENS:
            return None
        places = range(len(tokens) - 1, max(closed, len(tokens) - _MAX_OPEN_TOKENS), -1)
        pieces = [(at, self._target.pieces[tokens[at]]) for at in places]
        words = (at for at, piece in pieces if piece[:1] == b" " and piece[1:2].isalpha())
        characters = (at for at, piece in pieces if piece and piece[0] >> 6 != 0b10)
        return next(words, None) or (next(characters, None) if len(tokens) - closed > _MAX_OPEN_TOKENS else None)

    def _tokenized(self, target_tokens: Sequence[int], is_start: bool) -> list[int]:
        text, unfinished = _decoded(self._target.text(target_tokens))
        tokens = self._tokenizer.tokenize(text.removeprefix(" ") if self._adds_space else text, is_prompt=is_start)
        return tokens + self._own.cut(unfinished)


def _decoded(text: bytes) -> tuple[str, bytes]:
    """The characters, and the bytes of an unfinished last one."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return decoder.decode(text), decoder.getstate()[0]


def _is_whole(text: bytes) -> bool:
    """Tokenizers differ most in how they join white space and the bytes of a character."""
    return bool(text.strip()) and not _decoded(text)[1]
