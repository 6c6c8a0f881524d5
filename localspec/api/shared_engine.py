"""Lets threads share an engine, which has no thread of its own: whoever waits for an event runs the next step."""

import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from localspec.data.events import Event
from localspec.data.request import Request
from localspec.errors import LocalspecError
from localspec.system import forks
from localspec.system.interrupts import interrupts_deferred

if TYPE_CHECKING:
    from localspec.api.priming import Primer
    from localspec.engine.engine import Engine, Output
    from localspec.speculation.request_state import RequestState

_Inbox = deque[Event | LocalspecError]


class SharedEngine:
    def __init__(self, engine: "Engine", resources: ExitStack) -> None:
        self._engine = engine
        self._free = weakref.finalize(self, _free, resources)
        self._free.atexit = False  # a daemon thread may still be in a step
        self._stepping = threading.Lock()
        self._changed = threading.Condition()  # guards the next two
        self._users = 0
        self._is_closed = False
        self._inboxes: dict[RequestState, _Inbox] = {}
        self._primer: Primer | None = None

    @contextmanager
    def in_use(self) -> Iterator["Engine"]:
        """Keeps the models from being freed."""
        forks.check()
        with self._changed:
            if self._is_closed:
                raise LocalspecError("The model is closed. Load it again.")
            self._users += 1
        try:
            yield self._engine
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def stream(self, request: Request) -> Generator[Event, None, None]:
        events = self._events(request)
        next(events)  # so that a bad request raises here, and a dropped generator still cancels
        return events

    def close(self) -> None:
        if forks.is_forked():
            return
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._users)
            self._free()

    def prime_when_idle(self, primer: "Primer") -> None:
        """Starts a thread, which lasts until the priming is done or `close` is called."""
        self._primer = primer
        threading.Thread(target=self._prime, args=[primer], daemon=True).start()

    def _prime(self, primer: "Primer") -> None:
        with suppress(LocalspecError):  # the model is closed
            while (seconds := primer.seconds_until_idle()) is not None:
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, seconds)
                with self.in_use(), self._stepping:
                    if self._inboxes:
                        primer.note_use()
                    primer.fill_if_idle()

    def _note_use(self) -> None:
        if self._primer:
            self._primer.note_use()

    def _events(self, request: Request) -> Generator[Event, None, None]:
        self._note_use()
        with self.in_use() as engine:
            state = engine.prepare(request)
        inbox = self._inboxes[state] = deque()
        try:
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


def _free(resources: ExitStack) -> None:
    if not forks.is_forked():  # freeing would wait for threads that are not there
        resources.close()
