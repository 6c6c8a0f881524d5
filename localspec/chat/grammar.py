"""Holds a reply to a JSON Schema or a grammar, through llguidance."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from localspec.contracts.spelling import Spelling
from localspec.contracts.text import Tokenizer
from localspec.errors import InvalidInputError

# JSON goes on one line, spaced as models usually write it. With free white space, a weak model can fill the context
# with it, and fewer tokens are forced.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
# Text is tokenized after this, so that a tokenizer which starts texts with a space adds none.
_SENTINEL = "\x02"


def json_rule(schema: Mapping[str, Any], *, lenient: bool = False) -> str:
    """A Lark expression. `lenient` ignores keywords that cannot be enforced, where otherwise they are an error."""
    options = schema.get("x-guidance")
    layout = {**_JSON_LAYOUT, "lenient": lenient, **(options if isinstance(options, dict) else {})}
    return f"%json {json.dumps({**schema, 'x-guidance': layout})}"


def from_gbnf(text: str) -> str:
    try:
        return any_to_lark(text.removeprefix("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # the converter raises plain Exceptions
        raise InvalidInputError(f"The grammar is not valid GBNF: {str(error)[:300]}") from error


class _Tokens:
    """What llguidance's TokenizerWrapper reads. Its table holds on to this where the garbage collector cannot see, so
    this must not refer to the table."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.ends = ends = [token for token in range(tokenizer.size) if tokenizer.is_end(token)]
        if not ends:
            raise InvalidInputError("This model has no end-of-text token, so it cannot be held to a grammar.")
        visible = [b"" if token in ends else tokenizer.piece(token) for token in range(tokenizer.size)]
        self._spelling = Spelling(visible)
        self._sentinel_length = len(tokenizer.tokenize(_SENTINEL, is_prompt=False))
        # No text of a grammar can match a special token.
        self.tokens = [piece or b"<%d>" % token for token, piece in enumerate(visible)]
        self.special_token_ids = [token for token, piece in enumerate(visible) if not piece]
        self.eos_token_id = ends[0]
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text."""
        tokens = self._tokenizer.tokenize(_SENTINEL + text.decode(errors="replace"), is_prompt=False)
        tokens = tokens[self._sentinel_length :]
        return tokens if self._spelling.text(tokens) == text else self._spelling.cut(text)


class GrammarCompiler:
    """Making one takes up to a second, for the table of tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokens = _Tokens(tokenizer)
        self._size = tokenizer.size
        self._table = llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokens), eos_token=tokens.ends)

    def compile(self, grammars: Mapping[str, str]) -> "Grammar":
        """Lark grammars by name, the outermost first. One refers to another as @name."""
        listed = [{"name": name, "lark_grammar": source} for name, source in grammars.items()]
        matcher = llguidance.LLMatcher(self._table, json.dumps({"grammars": listed}), log_level=0)
        grammar = Grammar(matcher, self._size)
        grammar.allowed(())  # some faults show only now
        return grammar


class Grammar:
    """One reply's place in a grammar: a `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._size = vocabulary_size

    def commit(self, token: int) -> None:
        self._matcher.consume_token(token)

    def allowed(self, ahead: Sequence[int]) -> NDArray[np.bool_] | None:
        with self._after(ahead) as is_valid:
            bits = self._matcher.compute_bitmask() if is_valid else None
        if self._matcher.is_error():
            # Its messages go on to quote the grammar and the text.
            cause = re.split(r"\n(?!  )|\n +\d+ \|", self._matcher.get_error())[0]
            cause = re.sub(r"^at \d+\(\d+\): ", "", cause).replace("NoExtensionBias", "no text can satisfy it")
            raise InvalidInputError(f"The schema or grammar cannot be followed: {' '.join(cause.split())[:400]}")
        if bits is None:
            return None
        return np.unpackbits(np.frombuffer(bits, np.uint8), count=self._size, bitorder="little").view(np.bool_)

    def allows(self, tokens: Sequence[int]) -> bool:
        return self._matcher.validate_tokens(list(tokens)) == len(tokens)

    def forced(self, ahead: Sequence[int]) -> int | None:
        with self._after(ahead) as is_valid:
            return next(iter(self._matcher.compute_ff_tokens()), None) if is_valid else None

    @contextmanager
    def _after(self, ahead: Sequence[int]) -> Iterator[bool]:
        consumed = self._matcher.try_consume_tokens(list(ahead)) if ahead else 0
        try:
            yield consumed == len(ahead)
        finally:
            if consumed:
                self._matcher.rollback(consumed)
