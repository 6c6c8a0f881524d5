"""The tokens that a model which embeds or reranks is given for a text, framed as llama-server frames them."""

import re
from collections.abc import Sequence

from localspec.backend.model import Weights
from localspec.errors import ContextOverflowError, InvalidInputError

# No more of a text is tokenized than this for each token that could fit.
_MAX_CHARACTERS_PER_TOKEN = 64
_SLOT = re.compile(r"(\{query\}|\{document\})")


class PoolingInputs:
    def __init__(self, weights: Weights, max_tokens: int) -> None:
        self._vocabulary = weights.vocabulary
        self._max_tokens = max_tokens
        self._max_characters = _MAX_CHARACTERS_PER_TOKEN * max_tokens
        self._opening, self._closing = weights.vocabulary.framing()
        template = weights.header.metadata.get("tokenizer.chat_template.rerank")
        self._template = _SLOT.split(template) if isinstance(template, str) and "{document}" in template else None

    def to_embed(self, name: str, given: str | tuple[int, ...], truncate: bool) -> list[int]:
        if isinstance(given, str):
            text = self._vocabulary.tokenize(self._start_of(name, given, truncate), is_prompt=False)
            return self._fitted(name, [*self._opening, *text, *self._closing], len(self._closing), truncate)
        if not all(type(token) is int and 0 <= token < self._vocabulary.size for token in given):
            raise InvalidInputError(f"The token ids in {name} must be from 0 to {self._vocabulary.size - 1}.")
        return self._fitted(name, list(given), 0, truncate)

    def to_rerank(self, query: str, documents: Sequence[str], truncate: bool) -> list[list[int]]:
        """It is the document that is cut, never the query."""
        query = self._start_of("The query", query, False)
        self._fitted("The query", self._pair(query, "a"), 0, False)
        tail = len(self._closing)
        if self._template:
            after = self._template[self._template.index("{document}") + 1 :]
            tail = len(self._filled(after, query, ""))
        pairs = []
        for index, document in enumerate(documents):
            name = f"documents[{index}], with the query,"
            pairs.append(
                self._fitted(name, self._pair(query, self._start_of(name, document, truncate)), tail, truncate)
            )
        return pairs

    def _pair(self, query: str, document: str) -> list[int]:
        if self._template:
            return self._filled(self._template, query, document)
        first, second = (self._filled(["{query}"], text, "") for text in (query, document))
        return [*self._opening, *first, *self._closing, *self._vocabulary.separator, *second, *self._closing]

    def _filled(self, template: Sequence[str], query: str, document: str) -> list[int]:
        texts = {"{query}": query, "{document}": document}
        parts = []
        for piece in template:
            parts += self._vocabulary.as_plain_parts(texts[piece]) if piece in texts else [piece]
        return self._vocabulary.tokenize_parts(parts, is_prompt=False)

    def _start_of(self, name: str, text: str, truncate: bool) -> str:
        if len(text) > self._max_characters and not truncate:
            raise self._overflow(name, f"{len(text):,} characters")
        return text[: self._max_characters]

    def _fitted(self, name: str, tokens: list[int], tail: int, truncate: bool) -> list[int]:
        """A cut keeps the last `tail` tokens."""
        if not tokens:
            raise InvalidInputError(f"{name} is empty. Give the model some text.")
        if len(tokens) <= self._max_tokens:
            return tokens
        if not truncate:
            raise self._overflow(name, f"{len(tokens):,} tokens")
        return tokens[: self._max_tokens - tail] + tokens[len(tokens) - tail :]

    def _overflow(self, name: str, size: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"This model's maximum context length is {self._max_tokens} tokens. {name} has {size}. "
            "Split it, or shorten it."
        )
