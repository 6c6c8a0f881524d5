"""Compiles Lark for a tokenizer, and keeps the latest results. Threads may share it."""

import json
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import llguidance

from localspec.chat.grammars import trial
from localspec.chat.grammars.limits import MAX_UNTRIED_SIZE, Source
from localspec.chat.grammars.matcher import Matcher, complaint_as_error
from localspec.contracts.spelling import Spelling
from localspec.contracts.text import Tokenizer, continuation
from localspec.errors import InvalidInputError

_CACHED_GRAMMARS = 8
# llguidance tokenizes all the forced text at each step, and uses only the first token.
_MAX_FORCED_CHARACTERS = 2048
# Its limits on a step suit small grammars. A row has up to four items for each optional property or choice.
_ROW_ITEMS_PER_PART = 6
_MAX_MORE_ROW_ITEMS = 14_000
_STEP_WORK_PER_PART = 200
_MAX_STEP_WORK = 2_000_000


class _Tokens:
    """What llguidance's TokenizerWrapper reads. Its table holds on to this where the garbage collector cannot see, so
    this must not refer to the table."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.ends = [token for token in range(tokenizer.size) if tokenizer.is_end(token)]
        if not self.ends:
            raise InvalidInputError("This model has no end-of-text token, so it cannot be held to a grammar.")
        visible = [b"" if token in self.ends else tokenizer.piece(token) for token in range(tokenizer.size)]
        self._spelling = Spelling(visible)
        # No text of a grammar can match a special token.
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate(visible)]
        self.special_token_ids = [token for token, piece in enumerate(visible) if not piece]
        self.eos_token_id = self.ends[0]
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text, or its start if it is long."""
        start = text.decode(errors="replace")[:_MAX_FORCED_CHARACTERS]
        tokens = continuation(self._tokenizer, start)
        wanted = text[: len(start.encode())]
        return tokens if self._spelling.text(tokens) == wanted else self._spelling.cut(wanted)


@dataclass
class _Entry:
    lock: threading.Lock = field(default_factory=threading.Lock)
    matcher: llguidance.LLMatcher | None = None
    refusal: str = ""


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._table: llguidance.LLTokenizer | None = None
        self._table_lock = threading.Lock()
        self._entries: dict[Hashable, _Entry] = {}  # the last used is last
        self._entries_lock = threading.Lock()

    def matcher(self, key: Hashable, build: Callable[[], llguidance.LLMatcher]) -> Matcher:
        """A fresh one. `build` runs once for all the requests that share a key, and so once for all of n choices."""
        with self._entries_lock:
            entry = self._entries.pop(key, None) or _Entry()
            self._entries[key] = entry
            if len(self._entries) > _CACHED_GRAMMARS:
                del self._entries[next(iter(self._entries))]
        with entry.lock:
            if entry.refusal:
                raise InvalidInputError(entry.refusal)
            try:
                entry.matcher = entry.matcher or build()
            except InvalidInputError as error:
                entry.refusal = str(error)
                raise
            return Matcher(entry.matcher.deep_copy(), self._tokenizer.size)

    def compile(self, sources: Mapping[str, Source]) -> llguidance.LLMatcher:
        """Grammars by name, the outermost first. One refers to another as @name."""
        table = self._token_table()
        size = sum(source.size for source in sources.values())
        listed = [{"name": name, "lark_grammar": source.text} for name, source in sources.items()]
        grammar = json.dumps({"grammars": listed})
        if size > MAX_UNTRIED_SIZE and not trial.ends_in_time(grammar, _limits(size), self._tokenizer.size):
            limit = f"{trial.MAX_CPU_SECONDS} seconds and {trial.MAX_BYTES >> 20} MiB"
            raise InvalidInputError(f"The schema or grammar does not compile within the limit of {limit}. Simplify it.")
        matcher = trial.compiled(table, grammar, _limits(size))
        if matcher.is_error():
            raise complaint_as_error(matcher.get_error())
        return matcher

    def _token_table(self) -> llguidance.LLTokenizer:
        """Making it takes up to a second, which a model that is never held to a grammar is spared."""
        with self._table_lock:
            if self._table is None:
                tokens = _Tokens(self._tokenizer)
                self._table = llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens), eos_token=tokens.ends)
            return self._table


def is_valid(source: Source) -> bool:
    """A quick check, which a grammar too large for one fails."""
    if source.size > MAX_UNTRIED_SIZE:
        return False
    return not trial.on_a_deep_stack(lambda: llguidance.LLMatcher.validate_grammar(source.text))


def _limits(size: int) -> dict[str, Any]:
    usual = llguidance.LLParserLimits()
    more_work = min(_STEP_WORK_PER_PART * size, _MAX_STEP_WORK)
    return {
        "max_items_in_row": usual.max_items_in_row + min(_ROW_ITEMS_PER_PART * size, _MAX_MORE_ROW_ITEMS),
        "step_max_items": usual.step_max_items + more_work,
        "step_lexer_fuel": usual.step_lexer_fuel + more_work,
        "verbose_errors": False,
    }
