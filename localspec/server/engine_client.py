"""The engine as the routes see it. It is started again if it fails, and ended while it is not needed."""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal, TypeVar

from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions
from localspec.errors import BusyError, FileChangedError, LocalspecError, UnavailableError
from localspec.server import ipc
from localspec.server.engine_link import CrashError, EngineLink

if TYPE_CHECKING:
    from localspec.hub.pair import ModelFiles

log = logging.getLogger("localspec")

MAX_OPEN_REQUESTS = 128
_FIRST_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 30
_MAX_WAIT_SECONDS = 86_400
_HEALTH_SECONDS = 5

Answer = TypeVar("Answer", bound=ipc.FromEngine)
Opening = ipc.Generate | ipc.Tokenize | ipc.Ping


class Exchange:
    """One request's answers from the engine."""

    def __init__(self, message: Opening) -> None:
        self.message = message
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
    def __init__(self, options: LoadOptions, idle_seconds: float | None = None) -> None:
        self._options = options
        self._idle_seconds = idle_seconds
        self._exchanges: dict[int, Exchange] = {}
        self._numbers = itertools.count()
        self._changed = threading.Condition()  # guards the state and the exchanges
        self._last_used = time.monotonic()
        self._complaint = ""  # why it is loading again
        self._files_changed = False
        self.state: Literal["loading", "ready", "unloaded", "closed"] = "loading"
        self._link = EngineLink(options, self._deliver)

    @property
    def parallel(self) -> int:
        return self._options.parallel

    @property
    def open_requests(self) -> int:
        return sum(not isinstance(exchange.message, ipc.Ping) for exchange in list(self._exchanges.values()))

    def load(self, models: "ModelFiles") -> None:
        self._models = models
        self._link.send(ipc.NO_EXCHANGE, ipc.Load(models))

    def wait_until_loaded(self) -> ModelInfo:
        try:
            self._await_loading()
        except CrashError:
            self._relaunch(with_trial=True)
        threading.Thread(target=self._supervise, daemon=True).start()
        return self.loaded.info

    async def check_health(self) -> None:
        """Raises unless the engine answers, or has been unloaded on purpose."""
        if self.state == "unloaded":
            return
        with self.exchange(ipc.Ping()) as exchange:
            try:
                await asyncio.wait_for(exchange.answer(ipc.Pong), _HEALTH_SECONDS)
            except asyncio.TimeoutError:
                raise UnavailableError(f"The engine has not answered for {_HEALTH_SECONDS} s.") from None

    @contextmanager
    def exchange(self, message: Opening) -> Iterator[Exchange]:
        """Sends the message, once the model is loaded. Leaving the block cancels whatever is left of it."""
        is_a_use = not isinstance(message, ipc.Ping)
        with self._changed:
            if is_a_use and self.open_requests >= MAX_OPEN_REQUESTS:
                raise BusyError(f"{MAX_OPEN_REQUESTS} requests are already waiting. Try again shortly.")
            if self.state not in ("ready", "unloaded"):
                raise UnavailableError(f"{self._complaint} The model is being loaded again; try again shortly.".strip())
            number = next(self._numbers)
            exchange = self._exchanges[number] = Exchange(message)
            self._send(number, message)
            self._changed.notify()
        try:
            yield exchange
        finally:
            with self._changed:
                self._exchanges.pop(number, None)
                if is_a_use:
                    self._last_used = time.monotonic()
                self._send(number, ipc.Cancel())

    def close(self) -> None:
        error = UnavailableError("The server is shutting down.")
        with self._changed:
            self.state = "closed"
            self._fail_all(error)
            self._changed.notify()
            self._link.end(error)

    def _send(self, number: int, message: ipc.ToEngine) -> None:
        if self.state == "ready":
            self._link.send(number, message)

    def _deliver(self, number: int, answer: ipc.FromEngine) -> None:
        if exchange := self._exchanges.get(number):
            exchange.deliver(answer)

    def _relaunch(self, *, with_trial: bool) -> None:
        with self._changed:
            if self.state == "closed":
                return
            self._link = EngineLink(self._options, self._deliver)
        self._link.send(ipc.NO_EXCHANGE, ipc.Load(self._models, with_trial, self._files_changed))
        self._await_loading()

    def _await_loading(self) -> None:
        loaded = self._link.wait_until_loaded()
        with self._changed:
            if self.state != "closed":
                self.loaded = loaded
                self.state = "ready"
                self._last_used = time.monotonic()
                self._files_changed = False
            for number, exchange in self._exchanges.items():
                self._send(number, exchange.message)

    def _supervise(self) -> None:
        wait = 0.0
        has_crashed = False
        while self.state != "closed":
            ready_at = None
            try:
                if self.state != "ready":
                    self._relaunch(with_trial=has_crashed)
                ready_at = time.monotonic()
                self._run_until_unloaded()
                continue
            except (LocalspecError, OSError) as error:
                has_crashed = isinstance(error, CrashError) and ready_at is None
                if not self._note_failure(error):
                    return
            # The wait grows while failures come one after another.
            has_run_well = ready_at is not None and time.monotonic() - ready_at > 2 * _MAX_RETRY_SECONDS
            wait = min(max(0 if has_run_well else 2 * wait, _FIRST_RETRY_SECONDS), _MAX_RETRY_SECONDS)
            log.warning("%s Loading the model again in %g s.", self._complaint, wait)
            time.sleep(wait)

    def _run_until_unloaded(self) -> None:
        """Returns once the model has been unloaded and is wanted again."""
        while True:
            if failure := self._link.wait_for_failure(self._seconds_to_unloading()):
                raise failure
            with self._changed:
                if self.state == "ready" and self._seconds_to_unloading() == 0 and not self._exchanges:
                    self._link.end(UnavailableError("The model was unloaded."))
                    self.state = "unloaded"
                    self._changed.wait_for(lambda: self._exchanges or self.state == "closed")
                    return

    def _seconds_to_unloading(self) -> float | None:
        if self._idle_seconds is None:
            return None
        idle_for = 0 if self.open_requests else time.monotonic() - self._last_used
        floor = _FIRST_RETRY_SECONDS if self._exchanges else 0  # a health check holds it up, but is no use
        return min(max(self._idle_seconds - idle_for, floor), _MAX_WAIT_SECONDS)

    def _note_failure(self, error: Exception) -> bool:
        """Returns whether the server is still running."""
        with self._changed:
            if self.state == "closed":
                return False
            self.state = "loading"
            self._complaint = str(error)
            self._files_changed |= isinstance(error, FileChangedError)
            self._fail_all(UnavailableError(f"{error} The model will be loaded again; try again shortly."))
        return True

    def _fail_all(self, error: LocalspecError) -> None:
        while self._exchanges:
            self._exchanges.popitem()[1].deliver(ipc.Failed(error))
