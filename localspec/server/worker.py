"""The server's side of the engine's process."""

import asyncio
import itertools
import logging
import multiprocessing
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from localspec.errors import LocalspecError, ModelError
from localspec.events import Event, ModelInfo
from localspec.hub.pair import ModelFiles
from localspec.options import LoadOptions
from localspec.request import Request
from localspec.server import child

log = logging.getLogger("localspec")

MOST_OPEN_REQUESTS = 128
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 60


class UnavailableError(LocalspecError):
    """The engine is not running just now."""


class BusyError(LocalspecError):
    """Too many requests are open."""


class Exchange:
    """One request's answers from the engine."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._answers: asyncio.Queue[Any] = asyncio.Queue()

    def deliver(self, answer: object) -> None:
        """Safe from any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._answers.put_nowait, answer)

    async def accepted(self) -> None:
        await self._next()

    async def rounds(self) -> AsyncIterator[list[Event]]:
        """The events of each round, up to the one with the reply."""
        while True:
            events = await self._next()
            yield events
            if events[-1].reply:
                return

    async def _next(self) -> Any:
        answer = await self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer


class Worker:
    """Starts the engine's process, and starts it again if it dies."""

    def __init__(self, options: LoadOptions, models: ModelFiles) -> None:
        self._options, self._models = options, models
        self._exchanges: dict[int, Exchange] = {}
        self._numbers = itertools.count()
        self._sender = ThreadPoolExecutor(1)  # a long prompt can fill the pipe, which must not block the loop
        self._closed = self.ready = False
        self._launch()

    def wait_until_loaded(self) -> ModelInfo:
        self.info = self._loaded()
        threading.Thread(target=self._supervise, daemon=True).start()
        return self.info

    @contextmanager
    def exchange(self, request: Request) -> Iterator[Exchange]:
        """Sends the request. Leaving the block cancels whatever is left of it."""
        if len(self._exchanges) >= MOST_OPEN_REQUESTS:
            raise BusyError(f"{MOST_OPEN_REQUESTS} requests are already waiting. Try again shortly.")
        number = next(self._numbers)
        self._exchanges[number] = Exchange()
        pipe = self._pipe
        try:
            if not self.ready:
                raise UnavailableError("The model is being loaded again. Try again shortly.")
            self._sender.submit(pipe.send, (number, request))
            yield self._exchanges[number]
        finally:
            del self._exchanges[number]
            with suppress(RuntimeError):  # Python is exiting
                self._sender.submit(pipe.send, (number, None))

    def close(self) -> None:
        self._closed = True
        self._process.kill()
        self._process.join()

    def _launch(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=child.main, args=(theirs, self._options, self._models), daemon=True)
        self._process.start()
        theirs.close()

    def _loaded(self) -> ModelInfo:
        try:
            info: ModelInfo | LocalspecError = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise ModelError(
                f"The engine died ({self._ending()}) while loading {self._models.target}. "
                "If memory ran out, lower --ctx-size; otherwise download the file again."
            ) from error
        if isinstance(info, LocalspecError):
            raise info
        self.ready = True
        return info

    def _supervise(self) -> None:
        while True:
            with suppress(EOFError, OSError):
                while True:
                    number, answer = self._pipe.recv()
                    if exchange := self._exchanges.get(number):
                        exchange.deliver(answer)
            self.ready = False
            for exchange in list(self._exchanges.values()):
                exchange.deliver(UnavailableError("The engine stopped during this request. Try again shortly."))
            if self._closed:
                return
            log.warning("The engine died (%s). Loading the model again.", self._ending())
            self._restart()

    def _restart(self) -> None:
        wait = _FIRST_RETRY_SECONDS
        while not self.ready:
            time.sleep(wait)
            if self._closed:
                return
            try:
                self._launch()
                self._loaded()
            except LocalspecError as error:
                log.warning("%s", error)
                wait = min(2 * wait, _LONGEST_RETRY_SECONDS)

    def _ending(self) -> str:
        self._process.join(5)
        code = self._process.exitcode
        return f"signal {-code}" if code and code < 0 else f"exit code {code}"
