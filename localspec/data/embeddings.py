"""Requests to a model that embeds or reranks, and its answers."""

from collections.abc import Sequence
from dataclasses import dataclass

from localspec.data.checks import check_integer, check_text, invalid

MAX_INPUTS = 16_384


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: Sequence[str | tuple[int, ...]]  # texts, or tokens
    truncate: bool = False  # whether an input that is too long is cut, and not refused
    dimensions: int | None = None  # the first this many are kept
    normalize: bool = True

    def __post_init__(self) -> None:
        _check_count("input", self.inputs)
        for index, each in enumerate(self.inputs):
            if not isinstance(each, tuple):
                check_text(f"input[{index}]", each)
        if self.dimensions is not None:
            check_integer("dimensions", self.dimensions, 1)


@dataclass(frozen=True)
class RerankRequest:
    query: str
    documents: Sequence[str]
    truncate: bool = False

    def __post_init__(self) -> None:
        check_text("query", self.query)
        _check_count("documents", self.documents)
        for index, document in enumerate(self.documents):
            check_text(f"documents[{index}]", document)


@dataclass(frozen=True)
class Pooled:
    """A vector for each input, in their order. A reranker's score is its vector's first number."""

    vectors: list[list[float]]
    prompt_tokens: int


def _check_count(name: str, inputs: object) -> None:
    if not isinstance(inputs, list | tuple) or len(inputs) > MAX_INPUTS:
        raise invalid(name, f"a list of at most {MAX_INPUTS:,} texts", inputs)
