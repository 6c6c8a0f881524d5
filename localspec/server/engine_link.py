"""One life of the engine process, as the server sees it: starting it, talking to it, and noticing its end."""

import multiprocessing
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from localspec.errors import FileChangedError, LocalspecError, UnavailableError
from localspec.server import engine_process, ipc
from localspec.server.progress import Watchdog

_TICK_SECONDS = 1
_EXIT_SECONDS = 5
_Answer = TypeVar("_Answer", ipc.Sized, ipc.Loaded)


class CrashError(UnavailableError):
    """The process ended without a word."""


class EngineLink:
    """The pipe has a thread for each direction, since a stopped process can block either in mid-message."""

    def __init__(self, on_message: Callable[[int, ipc.FromEngine], None]) -> None:
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        self._pipe: ipc.Pipe[ipc.ToEngine, ipc.FromEngine] = ours
        self._process = spawn.Process(target=engine_process.main, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._on_message = on_message
        self._outbox: queue.SimpleQueue[tuple[int, ipc.ToEngine] | None] = queue.SimpleQueue()
        self._changed = threading.Condition()  # guards the rest
        self._watchdog = Watchdog()
        self._open: set[int] = set()  # exchanges, and the loading
        self._has_work = False  # or is yet to confirm that it has none
        self._answer: ipc.Sized | ipc.Loaded | None = None
        self.failure: LocalspecError | None = None
        for loop in self._write, self._read, self._watch:
            threading.Thread(target=loop, daemon=True).start()

    def send(self, number: int, message: ipc.ToEngine) -> None:
        with self._changed:
            if isinstance(message, ipc.Cancel):
                self._open.discard(number)
            elif not isinstance(message, ipc.Others):
                self._open.add(number)
                if not self._has_work:
                    self._has_work = True
                    self._changed.notify_all()
        self._outbox.put((number, message))

    def forget(self, number: int) -> None:
        """An exchange that needs no `Cancel`."""
        with self._changed:
            self._open.discard(number)

    def ask(self, message: ipc.Size | ipc.Load, expected: type[_Answer]) -> _Answer:
        self.send(ipc.NO_EXCHANGE, message)
        with self._changed:
            self._changed.wait_for(lambda: isinstance(self._answer, expected) or self.failure)
            if self.failure:
                raise self.failure
            assert isinstance(self._answer, expected)
            return self._answer

    def wait_for_failure(self) -> LocalspecError:
        with self._changed:
            self._changed.wait_for(lambda: self.failure)
            assert self.failure
            return self.failure

    def end(self, why: LocalspecError) -> None:
        with self._changed:
            self.failure = self.failure or why
            self._process.kill()
            self._changed.notify_all()
        self._outbox.put(None)
        self._process.join(_EXIT_SECONDS)

    def _write(self) -> None:
        with suppress(OSError):  # the reader reports the process's end
            while envelope := self._outbox.get():
                self._pipe.send(envelope)

    def _read(self) -> None:
        try:
            while True:
                self._receive(*self._pipe.recv())
        except (EOFError, OSError):
            self._process.join(_EXIT_SECONDS)
            self.end(_ending(self._process.exitcode))
        except Exception as error:
            self.end(UnavailableError(f"The engine's answer could not be read: {error!r}."))

    def _receive(self, number: int, message: ipc.FromEngine) -> None:
        with self._changed:
            self._watchdog.note_message()
            if isinstance(message, ipc.Pong):
                self._watchdog.note_activities(message.activities)
                self._has_work = bool(self._open or message.activities)
            elif isinstance(message, ipc.Sized | ipc.Loaded):
                self._answer = message
                self._open.discard(number)
                self._changed.notify_all()
        if number != ipc.NO_EXCHANGE:
            self._on_message(number, message)
        elif isinstance(message, ipc.Failed):
            self.end(message.error)

    def _watch(self) -> None:
        """Pings only while there is work, so that an idle laptop stays idle."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._has_work or self.failure)
                if self.failure:
                    return
            time.sleep(_TICK_SECONDS)
            with self._changed:
                complaint = self._watchdog.tick(_TICK_SECONDS) if self._has_work else None
            if complaint:
                self.end(UnavailableError(complaint))
            self._outbox.put((ipc.NO_EXCHANGE, ipc.Ping()))


def _ending(exit_code: int | None) -> LocalspecError:
    if exit_code == -getattr(signal, "SIGBUS", 0):
        return FileChangedError("The engine stopped: a model's file changed while it was in use, or its disk failed.")
    if exit_code == -getattr(signal, "SIGKILL", 0):
        return UnavailableError("The engine stopped (signal 9), as it does when the system runs out of memory.")
    how = f"signal {-exit_code}" if exit_code and exit_code < 0 else f"exit code {exit_code}"
    return CrashError(f"The engine stopped ({how}).")
