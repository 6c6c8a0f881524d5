"""One model's engine, as the routes see it."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Literal, TypeVar

from localspec.errors import FileChangedError, LocalspecError, UnavailableError
from localspec.server import ipc
from localspec.server.engine_link import CrashError, EngineLink

log = logging.getLogger("localspec")

MAX_OPEN_REQUESTS = 128  # over all models
_FIRST_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 30
_HEALTH_SECONDS = 5

Answer = TypeVar("Answer", bound=ipc.FromEngine)


class Exchange:
    """One request's answers from the engine."""

    def __init__(self) -> None:
        self.is_finished = False  # if so, the engine holds nothing of it
        self._loop = asyncio.get_running_loop()
        self._answers: asyncio.Queue[ipc.FromEngine] = asyncio.Queue()

    def deliver(self, answer: ipc.FromEngine) -> None:
        """Safe from any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._answers.put_nowait, answer)

    async def answer(self, expected: type[Answer]) -> Answer:
        answer = await self._answers.get()
        if isinstance(answer, ipc.Failed):
            raise answer.error
        assert isinstance(answer, expected)
        return answer


class EngineClient:
    """Making it starts the process, whose imports then overlap with finding the model."""

    def __init__(self) -> None:
        self._exchanges: dict[int, Exchange] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()  # guards the state, the link and the exchanges
        self._complaint = ""  # why it is loading again
        self._others_are_busy = False
        self.files_changed = False  # since it last loaded them
        self.state: Literal["loading", "ready", "closed"] = "loading"
        self._link = EngineLink(self._deliver)

    def size_up(self, question: ipc.Size) -> ipc.Sized:
        return self._link.ask(question, ipc.Sized)

    def load(self, order: ipc.Load, on_failure: Callable[[Exception], None] | None) -> ipc.Loaded:
        """If it fails later on, it tells `on_failure` and ends. Without that it starts again by itself."""
        self._order = order
        self.files_changed = order.files_changed
        try:
            self._load(with_trial=False)
        except CrashError:
            self._relaunch(with_trial=True)
        if on_failure:
            threading.Thread(target=self._report_failure, args=(on_failure,), daemon=True).start()
        else:
            threading.Thread(target=self._supervise, daemon=True).start()
        return self.loaded

    def note_others(self, are_busy: bool) -> None:
        with self._lock:
            if self.state == "ready" and are_busy != self._others_are_busy:
                self._others_are_busy = are_busy
                self._link.send(ipc.NO_EXCHANGE, ipc.Others(are_busy))

    async def check_health(self) -> None:
        with self.exchange(ipc.Ping()) as exchange:
            try:
                await asyncio.wait_for(exchange.answer(ipc.Pong), _HEALTH_SECONDS)
            except asyncio.TimeoutError:
                raise UnavailableError(f"The engine has not answered for {_HEALTH_SECONDS} s.") from None

    @contextmanager
    def exchange(self, message: ipc.Question | ipc.Ping) -> Iterator[Exchange]:
        """Sends the message. Leaving the block cancels whatever is left of it."""
        with self._lock:
            if self.state != "ready":
                raise UnavailableError(self._complaint)
            number = next(self._numbers)
            exchange = self._exchanges[number] = Exchange()
            self._link.send(number, message)
        try:
            yield exchange
        finally:
            with self._lock:
                is_open = self._exchanges.pop(number, None)
                if is_open and exchange.is_finished:
                    self._link.forget(number)
                elif is_open:
                    self._link.send(number, ipc.Cancel())

    def close(self, why: LocalspecError) -> None:
        """Returns once the process has ended, and its memory is free."""
        with self._lock:
            self.state = "closed"
            self._complaint = str(why)
            self._fail_all(why)
        self._link.end(why)

    def _deliver(self, number: int, answer: ipc.FromEngine) -> None:
        if exchange := self._exchanges.get(number):
            exchange.deliver(answer)

    def _relaunch(self, *, with_trial: bool) -> None:
        with self._lock:
            if self.state == "closed":
                raise UnavailableError(self._complaint)
            self._link = EngineLink(self._deliver)
        self._load(with_trial=with_trial)

    def _load(self, *, with_trial: bool) -> None:
        order = replace(self._order, with_trial=with_trial, files_changed=self.files_changed)
        self.loaded = self._link.ask(order, ipc.Loaded)
        with self._lock:
            if self.state != "closed":
                self.state = "ready"
            self.files_changed = False

    def _report_failure(self, on_failure: Callable[[Exception], None]) -> None:
        error = self._link.wait_for_failure()
        with self._lock:
            if self.state == "closed":
                return
            self.state = "loading"
            self._complaint = f"{error} The model will be loaded again; try again."
            self.files_changed = isinstance(error, FileChangedError)
            exchanges = list(self._exchanges.values())
            self._exchanges.clear()
            failed = ipc.Failed(UnavailableError(self._complaint))
        # First, so that a client that tries again at once does not meet this engine.
        on_failure(error)
        for exchange in exchanges:
            exchange.deliver(failed)

    def _supervise(self) -> None:
        wait = 0.0
        has_crashed = False
        while True:
            ready_at = None
            try:
                if self.state != "ready":
                    self._relaunch(with_trial=has_crashed)
                ready_at = time.monotonic()
                raise self._link.wait_for_failure()
            except (LocalspecError, OSError) as error:
                has_crashed = isinstance(error, CrashError) and ready_at is None
                if not self._note_failure(error):
                    return
                # The wait grows while failures come one after another.
                has_run_well = ready_at is not None and time.monotonic() - ready_at > 2 * _MAX_RETRY_SECONDS
                wait = min(max(0 if has_run_well else 2 * wait, _FIRST_RETRY_SECONDS), _MAX_RETRY_SECONDS)
                log.warning("%s Loading the model again in %g s.", error, wait)
            time.sleep(wait)

    def _note_failure(self, error: Exception) -> bool:
        """Returns whether the engine is still wanted."""
        with self._lock:
            if self.state == "closed":
                return False
            self.state = "loading"
            self._complaint = f"{error} The model is being loaded again; try again shortly."
            self.files_changed |= isinstance(error, FileChangedError)
            self._fail_all(UnavailableError(f"{error} The model will be loaded again; try again shortly."))
        return True

    def _fail_all(self, error: LocalspecError) -> None:
        while self._exchanges:
            self._exchanges.popitem()[1].deliver(ipc.Failed(error))
