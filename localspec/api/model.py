"""`load` and `Model`. Import them from `localspec`."""

import functools
import inspect
import operator
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, aclosing, closing, suppress
from typing import TYPE_CHECKING, Any, Literal, NoReturn, cast, overload

from typing_extensions import Self, Unpack

from localspec.api.lifetime import Lifetime
from localspec.api.other_names import MEMBERS, check_names
from localspec.api.shared_engine import SharedEngine
from localspec.data.checks import check_text, invalid
from localspec.data.declarations import options_of
from localspec.data.embeddings import EmbeddingRequest, RerankRequest
from localspec.data.events import Event, ModelInfo, Reply
from localspec.data.keywords import LoadKeywords, RequestOptions
from localspec.data.messages import Message, as_messages
from localspec.data.options import LoadOptions, PathOrName
from localspec.data.request import Request, Settings
from localspec.errors import InvalidInputError
from localspec.system import forks
from localspec.system.interrupts import interrupts_deferred

if TYPE_CHECKING:
    from localspec.api.async_streams import AsyncStreams

Conversation = str | Sequence[Message | Reply]


def load(model: PathOrName | None = None, **options: Unpack[LoadKeywords]) -> "Model":
    """Loads a model by its path or name, downloading it if need be. `RequestOptions` apply to every request."""
    given: dict[str, Any] = dict(options)
    check_names(given, [*options_of(LoadOptions), *options_of(Settings)])
    loading = {name: given.pop(name) for name in options_of(LoadOptions) if name in given}
    return Model(LoadOptions(model=model, **loading), Settings().updated(given))


def _spelled_out(function: Callable[..., Any]) -> inspect.Signature:
    """With a parameter for each option for loading, as `help` and editors show it."""
    signature = inspect.signature(function)
    model, rest = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, rest.KEYWORD_ONLY, default=option.default, annotation=LoadOptions.__annotations__[name])
        for name, option in options_of(LoadOptions).items()
    ]
    defaults = rest.replace(name="defaults", annotation=Unpack[RequestOptions])
    return signature.replace(parameters=[model, *keywords, defaults])


vars(load)["__signature__"] = _spelled_out(load)


class Model:
    """A loaded model, made by `load`. Threads may share it: up to `parallel` requests are verified together."""

    info: ModelInfo

    def __init__(self, options: LoadOptions, defaults: Settings) -> None:
        forks.check()

        from localspec.api.embedding import Embedder
        from localspec.api.loading import load_any_model

        with ExitStack() as resources:
            loaded = load_any_model(options, resources)
            self._lifetime = Lifetime(resources.pop_all())
        self.info = loaded.info
        self._defaults = defaults
        self._parallel = options.parallel
        self._pooling = threading.Lock()
        self._tokenizer = loaded.tokenizer
        self._runner: SharedEngine | Embedder
        if isinstance(loaded, Embedder):
            self._runner = loaded
            return
        self._runner = SharedEngine(loaded.engine, self._lifetime)
        self._defaults = defaults.over(loaded.defaults)
        if options.prime_after and loaded.primer:
            self._runner.prime_when_idle(loaded.primer)

    def chat(self, messages: Conversation, **options: Unpack[RequestOptions]) -> Reply:
        """The assistant's next turn. A string is one user message, and a `Reply` stands for its own turn."""
        return _reply_of(self.stream(messages, **options))

    def stream(self, messages: Conversation, **options: Unpack[RequestOptions]) -> Generator[Event, None, None]:
        """`chat`, as it is generated. Closing the generator stops the work."""
        return self._shared.stream(Request(as_messages(messages), self._settings(options)))

    async def achat(self, messages: Conversation, **options: Unpack[RequestOptions]) -> Reply:
        """`chat`, for asyncio. Cancelling it stops the work."""
        async with aclosing(self.astream(messages, **options)) as events:
            (reply,) = [event.reply async for event in events if event.reply]
        return reply

    def astream(self, messages: Conversation, **options: Unpack[RequestOptions]) -> AsyncGenerator[Event, None]:
        """`stream`, for asyncio. Cancelling its reader, or closing it, stops the work."""
        return self._async_streams.stream(self._shared, Request(as_messages(messages), self._settings(options)))

    @overload
    def complete(
        self, prompt: str | Sequence[int], *, stream: Literal[False] = False, **options: Unpack[RequestOptions]
    ) -> Reply: ...

    @overload
    def complete(
        self, prompt: str | Sequence[int], *, stream: Literal[True], **options: Unpack[RequestOptions]
    ) -> Generator[Event, None, None]: ...

    def complete(
        self, prompt: str | Sequence[int], *, stream: bool = False, **options: Unpack[RequestOptions]
    ) -> Reply | Generator[Event, None, None]:
        """Continues raw text or tokens, without the chat template. With `stream` it gives events, as `stream` does."""
        raw = prompt if isinstance(prompt, str) else self._checked_tokens("prompt", prompt, "a string or ")
        events = self._shared.stream(Request(raw, self._settings(options)))
        return events if stream else _reply_of(events)

    @overload
    def embed(self, texts: str, *, dimensions: int | None = None, truncate: bool = False) -> list[float]: ...  # type: ignore[overload-overlap]

    @overload
    def embed(
        self, texts: Sequence[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> list[list[float]]: ...

    def embed(
        self, texts: str | Sequence[str], *, dimensions: int | None = None, truncate: bool = False
    ) -> list[float] | list[list[float]]:
        """A vector of length 1 for a text, or one for each of several. `truncate` cuts a text that is too long."""
        vectors = self._pool(EmbeddingRequest([texts] if isinstance(texts, str) else texts, truncate, dimensions))
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[float]:
        """Each document's score, in their order. The higher, the more relevant."""
        return [vector[0] for vector in self._pool(RerankRequest(query, documents, truncate))]

    def tokenize(self, text: str) -> list[int]:
        """With no BOS. Text that spells a special token becomes that token."""
        check_text("text", text)
        with self._lifetime.in_use():
            return self._tokenizer.tokenize(text, is_prompt=False)

    def detokenize(self, tokens: Sequence[int]) -> str:
        """The reverse of `tokenize`. A character that the tokens hold only part of becomes U+FFFD."""
        with self._lifetime.in_use():
            return self._tokenizer.text_of(self._checked_tokens("tokens", tokens))

    def count_tokens(self, messages: Conversation) -> int:
        """How much of the context these messages take, with the template's own text."""
        with self._shared.in_use() as engine:
            return len(engine.prompter.tokens(Request(as_messages(messages), self._defaults)))

    def close(self) -> None:
        """Frees the models. Closing twice is harmless."""
        self._lifetime.close()

    @property
    def _shared(self) -> SharedEngine:
        if not isinstance(self._runner, SharedEngine):
            raise InvalidInputError(f"{self.info.name} writes no text. Use its {self.info.task}, or load a chat model.")
        return self._runner

    @functools.cached_property
    def _async_streams(self) -> "AsyncStreams":
        from localspec.api.async_streams import AsyncStreams

        return AsyncStreams(self._parallel)

    def _settings(self, options: Mapping[str, Any]) -> Settings:
        check_names(options, options_of(Settings), options_of(LoadOptions))
        return self._defaults.updated(options)

    def _checked_tokens(self, name: str, tokens: object, alternative: str = "") -> tuple[int, ...]:
        size = self._tokenizer.size
        with suppress(TypeError):
            checked = tuple(map(operator.index, cast(Sequence[int], tokens)))
            if not isinstance(tokens, str | bytes) and all(0 <= token < size for token in checked):
                return checked
        raise invalid(name, f"{alternative}a list of token ids from 0 to {size - 1}", tokens)

    def _pool(self, request: EmbeddingRequest | RerankRequest) -> list[list[float]]:
        if isinstance(self._runner, SharedEngine):
            raise InvalidInputError(
                f"{self.info.name} is a chat model. Load an embedding or a reranking model for this."
            )
        batches = self._runner.pool(request)
        vectors: list[list[float]] = []
        while True:
            with self._lifetime.in_use(), self._pooling, interrupts_deferred():
                batch = next(batches, None)
            if not batch:
                return vectors
            vectors += batch.vectors

    if not TYPE_CHECKING:  # or a type checker would take any name for a member

        def __getattr__(self, name: str) -> NoReturn:
            hint = f" Use {MEMBERS[name]}." if name in MEMBERS else ""
            raise AttributeError(f"A localspec Model has no {name}.{hint}", name=name, obj=self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _reply_of(events: Generator[Event, None, None]) -> Reply:
    with closing(events):
        return next(event.reply for event in events if event.reply)
