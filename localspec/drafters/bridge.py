"""Guesses from a small model with another tokenizer, bridged through text.

The target's tokens are spelled out and tokenized again for the draft. The draft's next bytes are then cut into the
target's tokens, longest first. A wrong cut is only a wrong guess, so the reply stays exact.
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field

from localspec.contracts.spelling import Spelling
from localspec.contracts.text import Tokenizer
from localspec.drafters.correction import Correction
from localspec.drafters.model import DraftModel, likeliest_chance, rated
from localspec.speculation.job import Job
from localspec.speculation.types import Backend, Guess

# Only the last tokens are tokenized again for each guess. Text without spaces is cut anywhere, but less often.
_OPEN_TOKENS = 32
_MAX_OPEN_TOKENS = 128
_MAX_STEPS = 8


@dataclass
class _Translation:
    job: Job
    closed: int = 0  # how many of the job's tokens `tokens` stands for, for good
    tokens: list[int] = field(default_factory=list)
    # Bytes that the draft wrote past its last guess, which hold if that guess is the last of this many tokens.
    surplus: bytes = b""
    surplus_after: tuple[int, int] = (0, 0)


class BridgedModel(DraftModel):
    def __init__(self, backend: Backend, tokenizer: Tokenizer, target_tokenizer: Tokenizer) -> None:
        super().__init__(backend, backend.vocabulary_size)
        self._tokenizer = tokenizer
        self._own = Spelling(tokenizer.pieces)
        self._target = Spelling(target_tokenizer.pieces)
        self._adds_space = self._own.text(tokenizer.tokenize("a", is_prompt=False)).startswith(b" ")
        self._translations: dict[int, _Translation] = {}

    def has_room_for(self, job: Job, ahead: Sequence[int]) -> bool:
        return 0 < len(self._translated(job, ahead)) <= self._backend.room(job.sequence) - _MAX_STEPS

    def unread(self, job: Job, ahead: Sequence[int]) -> int:
        if self._surplus(job, ahead):
            return 1
        tokens = self._translated(job, ahead)
        return len(tokens) - self._backend.rewind(job.sequence, tokens)

    def guess(
        self, job: Job, ahead: Sequence[int], rival: Guess | None, correction: Correction, least: float = 1
    ) -> Guess | None:
        text = self._surplus(job, ahead)
        confidence = 1.0
        if not _is_whole(text):
            text, confidence = self._continuation(job, ahead)
        if (token := self._target.longest(text)) is None:
            return None
        translation = self._translations[job.sequence]
        translation.surplus = text[len(self._target.pieces[token]) :]
        translation.surplus_after = len(job.tokens) + len(ahead) + 1, token
        return rated(job, token, confidence, rival)

    def _continuation(self, job: Job, ahead: Sequence[int]) -> tuple[bytes, float]:
        """The draft's likeliest next bytes, up to a place where any tokenizer may cut."""
        tokens = self._translated(job, ahead)
        settled = len(self._translated(job, ()))
        text = b""
        confidence = 1.0
        for _ in range(_MAX_STEPS):
            logits = self._evaluate(job, tokens, len(tokens), rows=1, guessed=max(len(tokens) - settled, 0))[0]
            tokens.append(token := int(logits.argmax()))
            if self._tokenizer.is_end(token):
                break
            # What ends a run of white space says only where to cut it.
            confidence *= 1 if text.isspace() else likeliest_chance(logits, token)
            text += self._own.pieces[token]
            if _is_whole(text):
                break
        return text, confidence

    def _surplus(self, job: Job, ahead: Sequence[int]) -> bytes:
        translation = self._translation(job)
        follows = translation.surplus_after == (len(job.tokens) + len(ahead), (ahead or job.tokens)[-1])
        return translation.surplus if follows else b""

    def _translation(self, job: Job) -> _Translation:
        translation = self._translations.get(job.sequence)
        if not translation or translation.job is not job:
            translation = self._translations[job.sequence] = _Translation(job)
        return translation

    def _translated(self, job: Job, ahead: Sequence[int]) -> list[int]:
        translation = self._translation(job)
        if cut := self._cut(job.tokens, translation.closed):
            translation.tokens += self._tokenized(job.tokens[translation.closed : cut], translation.closed == 0)
            translation.closed = cut
        return translation.tokens + self._tokenized(
            [*job.tokens[translation.closed :], *ahead], translation.closed == 0
        )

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
