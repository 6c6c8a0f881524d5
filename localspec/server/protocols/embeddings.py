"""The routes that embed and rerank: OpenAI's, Ollama's two, llama-server's, and the rerank API of Jina and Cohere."""

import base64
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import BaseModel, Field, StrictInt

from localspec.data.embeddings import EmbeddingRequest, RerankRequest
from localspec.errors import InvalidInputError
from localspec.server.offers import Terms
from localspec.server.protocols import base
from localspec.server.protocols.base import Json, Many
from localspec.server.protocols.ollama import NANOSECONDS, ModelBody

_Input = str | Many[StrictInt] | Many[str | Many[StrictInt]]


class Pooling(ABC):
    """One HTTP request. Each vector is encoded as it arrives, while the engine works on the next batch."""

    request: EmbeddingRequest | RerankRequest
    terms = Terms()

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._items: list[bytes] = []

    @property
    def count(self) -> int:
        request = self.request
        return len(request.inputs if isinstance(request, EmbeddingRequest) else request.documents)

    def add(self, vectors: Sequence[list[float]]) -> None:
        self._items += [pydantic_core.to_json(self._item(*pair)) for pair in enumerate(vectors, len(self._items))]

    def _item(self, index: int, vector: list[float]) -> object:
        return vector

    @abstractmethod
    def whole(self, prompt_tokens: int, load_seconds: float, total_seconds: float) -> bytes: ...

    def _object(self, name: str, others: Json) -> bytes:
        """With the items as a list under that name."""
        return b'%s,"%s":[%s]}' % (pydantic_core.to_json(others)[:-1], name.encode(), b",".join(self._items))


class _OpenAiBody(BaseModel):
    input: _Input | None = None
    content: _Input | None = None  # llama-server's name for it
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    truncate: bool | None = None
    embd_normalize: Literal[-1, 2] = 2


class OpenAi(Pooling):
    def __init__(self, raw: Any, model_name: str) -> None:
        super().__init__(model_name)
        body = base.parse(_OpenAiBody, raw)
        given = body.content if body.input is None else body.input
        if given is None or given == []:
            raise InvalidInputError("input is missing or empty. Give a text, or a list of texts.")
        self.request = EmbeddingRequest(_inputs(given), bool(body.truncate), body.dimensions, body.embd_normalize == 2)
        self._is_base64 = body.encoding_format == "base64"

    def _item(self, index: int, vector: list[float]) -> object:
        packed = self._is_base64 and base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return {"object": "embedding", "index": index, "embedding": packed or vector}

    def whole(self, prompt_tokens: int, load_seconds: float, total_seconds: float) -> bytes:
        return self._object("data", {"object": "list", "model": self._model_name, "usage": _usage(prompt_tokens)})


class LlamaServer(OpenAi):
    def _item(self, index: int, vector: list[float]) -> object:
        return {"index": index, "embedding": [vector]}

    def whole(self, prompt_tokens: int, load_seconds: float, total_seconds: float) -> bytes:
        return b"[%s]" % b",".join(self._items)


class _OllamaBody(ModelBody):
    input: str | Many[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = None


class Ollama(Pooling):
    """With no input, a request only asks that the model be loaded."""

    def __init__(self, raw: Any, model_name: str) -> None:
        super().__init__(model_name)
        body = base.parse(_OllamaBody, raw)
        inputs = _inputs(body.input) if body.input else []
        self.request = EmbeddingRequest(inputs, body.truncate is not False, body.dimensions or None)
        self.terms = body.terms()

    def whole(self, prompt_tokens: int, load_seconds: float, total_seconds: float) -> bytes:
        fields = {
            "model": self._model_name,
            "total_duration": int(NANOSECONDS * total_seconds),
            "load_duration": int(NANOSECONDS * load_seconds),
            "prompt_eval_count": prompt_tokens,
        }
        return self._object("embeddings", fields)


class _OldOllamaBody(ModelBody):
    prompt: str | None = None


class OldOllama(Pooling):
    """One text, whose vector is not normalised."""

    def __init__(self, raw: Any, model_name: str) -> None:
        super().__init__(model_name)
        body = base.parse(_OldOllamaBody, raw)
        self.request = EmbeddingRequest([body.prompt] if body.prompt else [], truncate=True, normalize=False)
        self.terms = body.terms()

    def whole(self, prompt_tokens: int, load_seconds: float, total_seconds: float) -> bytes:
        return b'{"embedding":%s}' % (self._items[0] if self._items else b"[]")


class _Document(BaseModel):
    text: str


class _RerankBody(BaseModel):
    query: str
    documents: Many[str | _Document] | None = None
    texts: Many[str] | None = None  # as Text Embeddings Inference has it, whose answer is a bare list
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None
    return_text: bool | None = None
    truncate: bool | None = None


class Rerank(Pooling):
    def __init__(self, raw: Any, model_name: str) -> None:
        super().__init__(model_name)
        self._body = body = base.parse(_RerankBody, raw)
        self._texts = [each if isinstance(each, str) else each.text for each in body.documents or body.texts or ()]
        if not self._texts:
            raise InvalidInputError("documents is missing or empty. Give a list of texts.")
        self.request = RerankRequest(body.query, self._texts, bool(body.truncate))
        self._scores: list[float] = []

    def add(self, vectors: Sequence[list[float]]) -> None:
        self._scores += [vector[0] for vector in vectors]

    def whole(self, prompt_tokens: int, load_seconds: float, total_seconds: float) -> bytes:
        body = self._body
        best = sorted(range(len(self._scores)), key=lambda index: -self._scores[index])[: body.top_n]
        results = list(map(self._result, best))
        if not body.documents:
            return pydantic_core.to_json(results)
        fields = {"model": self._model_name, "object": "list", "usage": _usage(prompt_tokens), "results": results}
        return pydantic_core.to_json(fields)

    def _result(self, index: int) -> Json:
        text = {"text": self._texts[index]}
        if not self._body.documents:
            return {"index": index, "score": self._scores[index], **(text if self._body.return_text else {})}
        document = {"document": text} if self._body.return_documents else {}
        return {"index": index, "relevance_score": self._scores[index], **document}


def _inputs(given: Any) -> list[str | tuple[int, ...]]:
    listed = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    return [each if isinstance(each, str) else tuple(each) for each in listed]


def _usage(prompt_tokens: int) -> Json:
    return {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
