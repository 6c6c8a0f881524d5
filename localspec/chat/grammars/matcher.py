"""One reply's place in a grammar."""

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

import llguidance
import numpy as np

from localspec.contracts.text import Mask
from localspec.errors import InvalidInputError

# A look-ahead that fails has used up a whole step's allowance, so after this many the reply goes on undrafted.
_MAX_FAILURES = 4
_Answer = TypeVar("_Answer")


class Matcher:
    """A `Constraint`. The reply's own matcher gets exactly the calls that plain decoding makes: one mask and one token
    for each position. llguidance's errors are for good, so every look along a draft goes to a copy."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._size = vocabulary_size
        self._bits: bytes | None = None  # the mask at this position
        self._copy: llguidance.LLMatcher | None = None
        self._behind: list[int] = []  # committed tokens that the copy has yet to take
        self._ahead: list[int] = []  # drafted tokens that it has taken
        self._failures = 0

    def commit(self, token: int) -> None:
        self._own_bits()
        self._matcher.consume_token(token)
        self._bits = None
        if not self._behind and self._ahead[:1] == [token]:
            del self._ahead[0]
        else:
            self._behind.append(token)

    def allowed(self, ahead: Sequence[int]) -> Mask | None:
        if ahead:
            bits = self._looking(ahead, lambda copy: copy.compute_bitmask())
        else:
            bits = self._own_bits()
            if self._matcher.is_error():
                raise complaint_as_error(self._matcher.get_error())
        if bits is None:
            return None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=self._size, bitorder="little").view(np.bool_)

    def allows(self, tokens: Sequence[int]) -> bool:
        def takes_the_last(copy: llguidance.LLMatcher) -> bool:
            if copy.is_stopped():  # only an end can follow, which validate_tokens no longer counts
                return bool(int.from_bytes(copy.compute_bitmask(), "little") >> tokens[-1] & 1)
            return copy.validate_tokens([tokens[-1]]) == 1

        return not tokens or bool(self._looking(tokens[:-1], takes_the_last))

    def forced(self, ahead: Sequence[int]) -> int | None:
        return self._looking(ahead, lambda copy: next(iter(copy.compute_ff_tokens()), None))

    def _own_bits(self) -> bytes:
        if self._bits is None:
            self._bits = self._matcher.compute_bitmask()
        return self._bits

    def _looking(self, ahead: Sequence[int], ask: Callable[[llguidance.LLMatcher], _Answer]) -> _Answer | None:
        """None if the tokens are not allowed, or if anything goes wrong."""
        if self._failures >= _MAX_FAILURES:
            return None
        if self._copy is None:
            self._copy = self._matcher.deep_copy()
            self._behind = []
            self._ahead = []
        try:
            answer = ask(self._copy) if self._move(self._copy, ahead) else None
            if not self._copy.is_error():
                return answer
        except (OverflowError, ValueError):  # not a token id
            pass
        self._copy = None
        self._failures += 1
        return None

    def _move(self, copy: llguidance.LLMatcher, ahead: Sequence[int]) -> bool:
        shared = 0
        while not self._behind and shared < min(len(ahead), len(self._ahead)) and ahead[shared] == self._ahead[shared]:
            shared += 1
        if shared < len(self._ahead):
            copy.rollback(len(self._ahead) - shared)
            del self._ahead[shared:]
        if self._behind:
            copy.consume_tokens(self._behind)
            self._behind = []
        taken = copy.try_consume_tokens(list(ahead[shared:]))
        self._ahead += ahead[shared : shared + taken]
        return len(self._ahead) == len(ahead)


def complaint_as_error(complaint: str) -> InvalidInputError:
    # llguidance's messages go on to quote the grammar.
    cause = re.split(r"\n(?!  )|\n +\d+ \||<non-verbose/>", complaint)[0]
    cause = re.sub(r"^at \d+\(\d+\): ", "", cause).replace("NoExtensionBias", "no text can satisfy it")
    cause = "it has too many parts" if "symbols.len()" in cause else cause
    return InvalidInputError(f"The schema or grammar cannot be followed: {' '.join(cause.split())[:400]}")
