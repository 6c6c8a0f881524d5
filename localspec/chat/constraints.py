"""Constraints that are not grammars: a thinking budget, and the tokens that a file suppresses. Each may have a grammar
inside it."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from localspec.chat.formats.description import Span
from localspec.chat.formats.markup import NAME, tags
from localspec.chat.formats.parser import Expectation
from localspec.contracts.text import Constraint, Mask, Tokenizer, continuation

_MAX_CHARACTER_BYTES = 4


class Unconstrained:
    def __init__(self, vocabulary_size: int) -> None:
        self._mask = np.ones(vocabulary_size, np.bool_)

    def commit(self, token: int) -> None:
        pass

    def allowed(self, ahead: Sequence[int]) -> Mask | None:
        return self._mask

    def allows(self, tokens: Sequence[int]) -> bool:
        return all(0 <= token < len(self._mask) for token in tokens)

    def forced(self, ahead: Sequence[int]) -> int | None:
        return None


class Suppression:
    def __init__(self, inner: Constraint, tokenizer: Tokenizer) -> None:
        self._inner = inner
        self._suppressed = frozenset(tokenizer.suppressed)
        self._mask = np.ones(tokenizer.size, np.bool_)
        self._mask[list(self._suppressed)] = False

    def commit(self, token: int) -> None:
        self._inner.commit(token)

    def allowed(self, ahead: Sequence[int]) -> Mask | None:
        mask = self._inner.allowed(ahead) if self._suppressed.isdisjoint(ahead) else None
        return None if mask is None else mask & self._mask

    def allows(self, tokens: Sequence[int]) -> bool:
        return self._suppressed.isdisjoint(tokens) and self._inner.allows(tokens)

    def forced(self, ahead: Sequence[int]) -> int | None:
        token = self._inner.forced(ahead)
        return None if token in self._suppressed else token


class _Place(NamedTuple):
    """It never changes, so a look along a draft leaves no trace."""

    stage: Literal["before", "thinking", "closing", "after"]
    thought: Span = Span()
    recent: bytes = b""  # the end of this stage's text
    spent: int = 0
    closing: tuple[int, ...] = ()  # the tokens that must come next
    times_closed: int = 0


class ThinkingBudget:
    """After so many tokens of thinking, only the thought's closer can come."""

    def __init__(self, inner: Constraint, tokenizer: Tokenizer, expected: Expectation, budget: int) -> None:
        self._inner = inner
        self._tokenizer = tokenizer
        self._budget = budget
        self._has_grammar = not isinstance(inner, Unconstrained)
        self._may_call = bool(expected.tools)
        self._answer_opener = expected.format.answer.opener
        self._thoughts = {
            span.opener.strip().encode(): span for span in reversed(expected.thoughts) if NAME not in span.opener
        }
        calls = expected.format.calls[0]
        # A call can start inside the thought, and a closer in the middle of it would spoil it.
        is_free = expected.tools and not self._has_grammar and not self._answer_opener
        self._call_openers = [tag.encode() for tag in tags(calls.opener + calls.head)[:1] if is_free]
        self._spell = functools.cache(lambda text: tuple(continuation(tokenizer, text)))
        self._place = _Place("after" if expected.is_continued else "before")
        if expected.open_thought:
            self._place = self._checked(_Place("thinking", expected.open_thought))

    def commit(self, token: int) -> None:
        self._inner.commit(token)
        self._place = self._after(self._place, token)

    def allowed(self, ahead: Sequence[int]) -> Mask | None:
        place = self._along(ahead)
        mask = self._inner.allowed(ahead) if place else None
        if mask is None or not place or not place.closing or not mask[place.closing[0]]:
            return mask
        only = np.zeros_like(mask)
        only[place.closing[0]] = True
        return only

    def allows(self, tokens: Sequence[int]) -> bool:
        return self._along(tokens) is not None and self._inner.allows(tokens)

    def forced(self, ahead: Sequence[int]) -> int | None:
        place = self._along(ahead)
        return None if not place else place.closing[0] if place.closing else self._inner.forced(ahead)

    def _along(self, ahead: Sequence[int]) -> _Place | None:
        place = self._place
        for token in ahead:
            if not 0 <= token < self._tokenizer.size or place.closing[:1] not in ((), (token,)):
                return None
            place = self._after(place, token)
        return place

    def _after(self, place: _Place, token: int) -> _Place:
        if place.stage == "after":
            return place
        if place.closing[:1] == (token,):
            return place._replace(closing=place.closing[1:], stage="closing" if place.closing[1:] else "before")
        text = place.recent + self._tokenizer.piece(token)
        if place.stage == "before":
            return self._opened(place, text.lstrip())
        closer = place.thought.closer.strip().encode()
        if closer in text:
            return self._opened(place._replace(closing=()), text.partition(closer)[2].lstrip())
        if any(opener in text for opener in self._call_openers):
            return _Place("after")
        kept = max(map(len, [closer, *self._call_openers])) + _MAX_CHARACTER_BYTES
        return self._checked(place._replace(stage="thinking", recent=text[-kept:], spent=place.spent + 1, closing=()))

    def _opened(self, place: _Place, text: bytes) -> _Place:
        """A model may open another thought, which has only what is left of the budget."""
        for opener, thought in self._thoughts.items():
            if text.startswith(opener):
                return self._checked(place._replace(stage="thinking", thought=thought, recent=text[len(opener) :]))
        is_undecided = any(opener.startswith(text) for opener in self._thoughts)
        return place._replace(stage="before", recent=text) if is_undecided else _Place("after")

    def _checked(self, place: _Place) -> _Place:
        """Starts the closer once the budget is spent and the last character is whole."""
        text = place.recent.decode(errors="replace")
        if place.spent < self._budget or (
            text.endswith("\ufffd") and place.spent < self._budget + _MAX_CHARACTER_BYTES
        ):
            return place
        closer = place.thought.closer
        bare = closer.strip()
        begun = next((length for length in range(len(bare) - 1, 1, -1) if text.endswith(bare[:length])), 0)
        closer = closer.lstrip()[begun:] if begun else closer
        if self._has_grammar:  # which leads on to the answer by itself
            closer = closer.rstrip()
        elif not self._may_call or place.times_closed:
            closer += self._answer_opener
        return place._replace(
            stage="closing", recent=b"", closing=self._spell(closer), times_closed=place.times_closed + 1
        )
