"""`load` and `Model`. Import them from `localspec`."""

import inspect
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from typing_extensions import Self, Unpack

from localspec.api.shared_engine import SharedEngine
from localspec.data.checks import check_text
from localspec.data.declarations import options_of
from localspec.data.events import Event, ModelInfo, Reply
from localspec.data.keywords import LoadKeywords, RequestOptions
from localspec.data.messages import Message, as_messages
from localspec.data.options import LoadOptions, PathOrName
from localspec.data.request import Request, Settings
from localspec.system import forks


def load(model: PathOrName | None = None, **options: Unpack[LoadKeywords]) -> "Model":
    """Loads a model by its path or name, downloading it if need be. `RequestOptions` apply to every request."""
    given: dict[str, Any] = dict(options)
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

        from localspec.api.loading import load_model

        with ExitStack() as resources:
            loaded = load_model(options, resources)
            self._shared = SharedEngine(loaded.engine, resources.pop_all())
        if options.prime_after and loaded.primer:
            self._shared.prime_when_idle(loaded.primer)
        self.info = loaded.info
        self._defaults = defaults.over(loaded.defaults)

    def chat(self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]) -> Reply:
        """The assistant's next turn. A string is one user message."""
        return _reply_of(self.stream(messages, **options))

    def stream(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]
    ) -> Generator[Event, None, None]:
        """`chat`, as it is generated. Closing the generator stops the work."""
        return self._shared.stream(Request(as_messages(messages), self._defaults.updated(options)))

    def complete(self, prompt: str, **options: Unpack[RequestOptions]) -> Reply:
        """Continues raw text, without the chat template."""
        check_text("prompt", prompt)
        return _reply_of(self._shared.stream(Request(prompt, self._defaults.updated(options))))

    def count_tokens(self, messages: str | Sequence[Message]) -> int:
        """How much of the context these messages take, with the template's own text."""
        with self._shared.in_use() as engine:
            return len(engine.prompter.tokens(Request(as_messages(messages), self._defaults)))

    def close(self) -> None:
        """Frees the models. Closing twice is harmless."""
        self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _reply_of(events: Generator[Event, None, None]) -> Reply:
    with closing(events):
        return next(event.reply for event in events if event.reply)
