"""`load` and `Model`. Import them from `localspec`."""

import threading
import weakref
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from typing_extensions import Self, Unpack

from localspec.checks import check_text
from localspec.errors import LocalspecError
from localspec.events import Event, ModelInfo, Reply
from localspec.messages import Message, as_messages
from localspec.options import LoadOptions, PathOrName
from localspec.request import Request, RequestOptions, Settings

if TYPE_CHECKING:
    from localspec.engine import Engine


def load(
    model: PathOrName | None = None,
    *,
    draft: PathOrName | None = "auto",
    lookup: bool = True,
    kernel: str = "auto",
    threads: int | None = None,
    ctx_size: int | None = None,
    cache_type: str = "f16",
    gpu_layers: int | None = None,
    draft_gpu_layers: int | None = None,
    chat_template: PathOrName | None = None,
    rpc: str | Sequence[str] = (),
    max_ram: float | None = None,
    max_vram: float | None = None,
    parallel: int = 1,
    **defaults: Unpack[RequestOptions],
) -> "Model":
    """Loads a model by its path or name, downloading it if need be. `defaults` apply to every request."""
    options = LoadOptions(
        model=model,
        draft=draft,
        lookup=lookup,
        kernel=kernel,
        threads=threads,
        ctx_size=ctx_size,
        cache_type=cache_type,
        gpu_layers=gpu_layers,
        draft_gpu_layers=draft_gpu_layers,
        chat_template=chat_template,
        rpc=rpc,
        max_ram=max_ram,
        max_vram=max_vram,
        parallel=parallel,
    )
    return Model(options, Settings().updated(defaults))


class Model:
    """A loaded model, made by `load`. Threads may share it: up to `parallel` requests are verified together."""

    info: ModelInfo

    def __init__(self, options: LoadOptions, defaults: Settings) -> None:
        from localspec.loading import load_engine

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
