"""Lets threads share an engine, which has no thread of its own: whoever waits for an event runs the next step."""

import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from localspec.api.lifetime import Lifetime
from localspec.data.events import Event
from localspec.data.request import Request
from localspec.errors import LocalspecError
from localspec.system.interrupts import interrupts_deferred

if TYPE_CHECKING:
    from concurrent.futures import Future

    from localspec.api.priming import Primer
    from localspec.engine.engine import Engine, Output
    from localspec.speculation.request_state import RequestState

_Inbox = deque[Event | LocalspecError]


class SharedEngine:
    def __init__(self, engine: "Engine", lifetime: Lifetime) -> None:
        self._engine = engine
        self._lifetime = lifetime
        self._stepping = threading.Lock()
        self._inboxes: dict[RequestState, _Inbox] = {}
        self._primer: Primer | None = None

    @contextmanager
    def in_use(self) -> Iterator["Engine"]:
        """Keeps the models from being freed."""
        with self._lifetime.in_use():
            yield self._engine

    def stream(self, request: Request, wanted: "Future[None] | None" = None) -> Generator[Event, None, None]:
        """Another thread may cancel `wanted`, which stops the work after the current step."""
        events = self._events(request, wanted)
        next(events)  # so that a bad request raises here, and a dropped generator still cancels
        return events

    def prime_when_idle(self, primer: "Primer") -> None:
        """Starts a thread, which lasts until the priming is done or the model is closed."""
        self._primer = primer
        threading.Thread(target=self._prime, args=[primer], daemon=True).start()

    def _prime(self, primer: "Primer") -> None:
        with suppress(LocalspecError):  # the model is closed
            while (seconds := primer.seconds_until_idle()) is not None:
                self._lifetime.sleep(seconds)
                with self.in_use(), self._stepping:
                    if self._inboxes:
                        primer.note_use()
                    primer.fill_if_idle()

    def _note_use(self) -> None:
        if self._primer:
            self._primer.note_use()

    def _events(self, request: Request, wanted: "Future[None] | None") -> Generator[Event, None, None]:
        self._note_use()
        with self.in_use() as engine:
            state = engine.prepare(request)
        inbox = self._inboxes[state] = deque()

        def cancel(_: object) -> None:
            engine.cancel(state)
            inbox.append(LocalspecError("The request was cancelled."))

        try:
            if wanted:
                wanted.add_done_callback(cancel)
            with self._stepping:
                engine.submit(state)
            event = Event()
            yield event
            while not event.reply:
                while not inbox:
                    self._step_for(inbox)
                if isinstance(received := inbox.popleft(), LocalspecError):
                    raise received
                event = received
                yield event
        finally:
            self._note_use()
            engine.cancel(state)
            del self._inboxes[state]

    def _step_for(self, inbox: _Inbox) -> None:
        with self.in_use() as engine, self._stepping:
            if inbox:
                return
            # Ctrl-C waits for the step's end, since other threads' requests may be in its batch.
            with interrupts_deferred():
                try:
                    self._deliver(engine.step())
                except BaseException as error:
                    self._deliver(engine.fail_running(LocalspecError(f"The step was broken off by {error!r}.")))
                    raise

    def _deliver(self, outputs: Sequence["Output"]) -> None:
        for output in outputs:
            if (inbox := self._inboxes.get(output.request)) is not None:
                inbox.extend(output.events)
                if output.error:
                    inbox.append(output.error)
