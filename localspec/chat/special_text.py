"""Keeps text that spells a special token from becoming that token.

A mark goes into each such spelling before the template sees it, and the prompt is later cut into parts at the marks. A
mark is made of digits, so that no filter of a template's changes it.
"""

import re
import secrets
from collections.abc import Collection
from typing import Any

from localspec.chat.template import Turn
from localspec.contracts.spelling import pattern_for

# One spelling can hold another.
_PASSES = 3


def new_mark() -> str:
    return str(10**23 + secrets.randbelow(9 * 10**23))


class SpecialText:
    def __init__(
        self, everywhere: Collection[str], in_results: Collection[str], thinking_tags: Collection[str]
    ) -> None:
        """The assistant's own thinking tags are left alone, since templates look for them."""
        self._mark = new_mark()
        self._pattern = _pattern(everywhere)
        self._patterns_by_role = {
            "assistant": _pattern(set(everywhere) - set(thinking_tags)),
            "tool": _pattern({*everywhere, *in_results}),
        }

    def marked_turn(self, turn: Turn) -> Turn:
        marked: Turn = self._marked(turn, self._patterns_by_role.get(turn["role"], self._pattern))
        return marked

    def marked(self, value: Any) -> Any:
        """A copy."""
        return self._marked(value, self._pattern)

    def parts(self, prompt: str) -> list[str]:
        return prompt.split(self._mark)

    def _marked(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, dict):
            return {self._marked(key, pattern): self._marked(member, pattern) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self._marked(member, pattern) for member in value]
        for _ in range(_PASSES if isinstance(value, str) else 0):
            value, count = pattern.subn(lambda found: found[0][0] + self._mark + found[0][1:], value)
            if not count:
                break
        return value


def _pattern(spellings: Collection[str]) -> re.Pattern[str]:
    # A digit next to the mark would blur where the mark is.
    return pattern_for(text for text in spellings if len(text) > 1 and not text[0].isdigit())
