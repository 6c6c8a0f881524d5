"""The server's side of the engine's process."""

import asyncio
import itertools
import logging
import multiprocessing
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal

from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions
from localspec.data.request import Request
from localspec.errors import LocalspecError, ModelError
from localspec.server import engine_process

if TYPE_CHECKING:
    from localspec.hub.pair import ModelFiles

log = logging.getLogger("localspec")

MAX_OPEN_REQUESTS = 128
_FIRST_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 60
_MAX_POLL_SECONDS = 86_400


class UnavailableError(LocalspecError):
    """The engine is not running just now."""


class BusyError(LocalspecError):
    """Too many requests are open."""


class Exchange:
    """One request's answers from the engine."""

    def __init__(self, message: list[Request] | engine_process.Question) -> None:
        self.message = message
        self._loop = asyncio.get_running_loop()
        self._answers: asyncio.Queue[Any] = asyncio.Queue()

    def deliver(self, answer: object) -> None:
        """Safe from any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._answers.put_nowait, answer)

    async def answer(self) -> Any:
        answer = await self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer


class EngineClient:
    """Starts the engine's process, starts it again if it dies, and ends it while it is not needed."""

    def __init__(self, options: LoadOptions, idle_seconds: float | None = None) -> None:
        self._options = options
        self._idle_seconds = idle_seconds
        self._exchanges: dict[int, Exchange] = {}
        self._numbers = itertools.count()
        self._sender = ThreadPoolExecutor(1)  # a long prompt can fill the pipe, which must not block the loop
        self._changed = threading.Condition()  # guards the state and the exchanges
        self._last_used = time.monotonic()
        self.state: Literal["loading", "ready", "unloaded", "closed"] = "loading"
        self._launch()

    @property
    def parallel(self) -> int:
        return self._options.parallel

    @property
    def open_requests(self) -> int:
        return len(self._exchanges)

    def load(self, models: "ModelFiles") -> None:
        self._models = models
        with suppress(OSError):  # the process has died, which waiting for it will report
            self._pipe.send(models)

    def wait_until_loaded(self) -> ModelInfo:
        self._await_loading()
        threading.Thread(target=self._supervise, daemon=True).start()
        return self.loaded.info

    @contextmanager
    def exchange(self, message: list[Request] | engine_process.Question) -> Iterator[Exchange]:
        """Sends the message, once the model is loaded. Leaving the block cancels whatever is left of it."""
        with self._changed:
            if len(self._exchanges) >= MAX_OPEN_REQUESTS:
                raise BusyError(f"{MAX_OPEN_REQUESTS} requests are already waiting. Try again shortly.")
            if self.state not in ("ready", "unloaded"):
                raise UnavailableError("The model is being loaded again. Try again shortly.")
            number = next(self._numbers)
            exchange = self._exchanges[number] = Exchange(message)
            self._send(number, message)
            self._changed.notify()
        try:
            yield exchange
        finally:
            with self._changed:
                self._exchanges.pop(number, None)
                self._last_used = time.monotonic()
                self._send(number, None)

    def close(self) -> None:
        with self._changed:
            self.state = "closed"
            self._fail_all(UnavailableError("The server is shutting down."))
            self._changed.notify()
            self._end_process()

    def _send(self, number: int, message: object) -> None:
        if self.state == "ready":
            with suppress(RuntimeError):  # Python is exiting
                self._sender.submit(self._pipe.send, (number, message))

    def _launch(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=engine_process.main, args=(theirs, self._options), daemon=True)
        self._process.start()
        theirs.close()

    def _await_loading(self) -> None:
        try:
            loaded: engine_process.Loaded | LocalspecError = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise ModelError(
                f"The engine died ({self._ending()}) while loading {self._models.target}. "
                "If memory ran out, lower --ctx-size; otherwise download the file again."
            ) from error
        if isinstance(loaded, LocalspecError):
            raise loaded
        with self._changed:
            if self.state != "closed":
                self.loaded = loaded
                self.state = "ready"
                self._last_used = time.monotonic()
            for number, exchange in self._exchanges.items():
                self._send(number, exchange.message)

    def _supervise(self) -> None:
        wait = 0.0
        while True:
            started_at = time.monotonic()
            try:
                if self.state != "ready":
                    with self._changed:
                        if self.state == "closed":
                            return
                        self._launch()
                    self.load(self._models)
                    self._await_loading()
                    started_at = time.monotonic()
                self._relay()
                continue
            except LocalspecError as error:
                started_at = time.monotonic()
                complaint = str(error)
            except (EOFError, OSError):
                complaint = f"The engine stopped ({self._ending()})."
            with self._changed:
                if self.state == "closed":
                    return
                self.state = "loading"
                self._fail_all(UnavailableError(f"{complaint} The model will be loaded again; try again shortly."))
            # The wait grows while failures come one after another.
            has_run_well = time.monotonic() - started_at > _MAX_RETRY_SECONDS
            wait = min(max(0 if has_run_well else 2 * wait, _FIRST_RETRY_SECONDS), _MAX_RETRY_SECONDS)
            log.warning("%s Loading the model again in %g s.", complaint, wait)
            time.sleep(wait)

    def _relay(self) -> None:
        """Passes answers on. Returns once the model has been unloaded and is wanted again."""
        while True:
            if self._idle_seconds is None or self._pipe.poll(min(self._seconds_to_unloading(), _MAX_POLL_SECONDS)):
                number, answer = self._pipe.recv()
                if exchange := self._exchanges.get(number):
                    exchange.deliver(answer)
                continue
            with self._changed:
                if self.state == "ready" and self._seconds_to_unloading() == 0:
                    self._end_process()
                    self.state = "unloaded"
                    self._changed.wait_for(lambda: self._exchanges or self.state == "closed")
                    return

    def _seconds_to_unloading(self) -> float:
        assert self._idle_seconds
        return (
            self._idle_seconds if self._exchanges else max(self._last_used + self._idle_seconds - time.monotonic(), 0)
        )

    def _fail_all(self, error: LocalspecError) -> None:
        while self._exchanges:
            self._exchanges.popitem()[1].deliver(error)

    def _end_process(self) -> None:
        self._process.kill()
        self._process.join()

    def _ending(self) -> str:
        self._process.join(5)
        code = self._process.exitcode
        return f"signal {-code}" if code and code < 0 else f"exit code {code}"
