"""`load` and `Model`. Import them from `localspec`."""

import inspect
import threading
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from typing_extensions import Self, Unpack

from localspec.data.checks import check_text
from localspec.data.declarations import options_of
from localspec.data.events import Event, ModelInfo, Reply
from localspec.data.keywords import LoadKeywords, RequestOptions
from localspec.data.messages import Message, as_messages
from localspec.data.options import LoadOptions, PathOrName
from localspec.data.request import Request, Settings
from localspec.errors import LocalspecError

if TYPE_CHECKING:
    from localspec.engine.engine import Engine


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
        from localspec.api.loading import load_engine

        with ExitStack() as resources:
            self._engine, self.info = load_engine(options, resources)
            self._free = weakref.finalize(self, resources.pop_all().close)
        self._free.atexit = False  # a daemon thread may still be evaluating
        self._defaults = defaults
        self._lock = threading.Lock()

    def chat(self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]) -> Reply:
        """The assistant's next turn. A string is one user message."""
        return _reply_of(self.stream(messages, **options))

    def stream(
        self, messages: str | Sequence[Message], **options: Unpack[RequestOptions]
    ) -> Generator[Event, None, None]:
        """`chat`, as it is written. Closing the generator stops the work."""
        return self._run(Request(as_messages(messages), self._defaults.updated(options)))

    def complete(self, prompt: str, **options: Unpack[RequestOptions]) -> Reply:
        """Continues raw text, without the chat template."""
        check_text("prompt", prompt)
        return _reply_of(self._run(Request(prompt, self._defaults.updated(options))))

    def count_tokens(self, messages: str | Sequence[Message]) -> int:
        """How much of the context these messages take, with the template's own text."""
        with self._lock:
            return len(self._open_engine().prompter.tokens(Request(as_messages(messages), self._defaults)))

    def close(self) -> None:
        """Frees the models. Closing twice is harmless."""
        with self._lock:
            self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_engine(self) -> "Engine":
        if not self._free.alive:
            raise LocalspecError("The model is closed. Load it again.")
        return self._engine

    def _run(self, request: Request) -> Generator[Event, None, None]:
        events = self._events(request)
        next(events)  # so that a bad request raises here, and a dropped generator still cancels
        return events

    def _events(self, request: Request) -> Generator[Event, None, None]:
        with self._lock:
            ticket = self._open_engine().submit(request)
        try:
            event = Event()
            yield event
            while not event.reply:
                # Whoever waits drives the engine, through the requests that are ahead of it too.
                while not ticket.events:
                    if ticket.error:
                        raise ticket.error
                    with self._lock:
                        if not ticket.events:
                            self._open_engine().step()
                event = ticket.events.popleft()
                yield event
        finally:
            ticket.cancelled = True


def _reply_of(events: Generator[Event, None, None]) -> Reply:
    return next(event.reply for event in events if event.reply)
