"""How the engine process answers the server, and reports what goes wrong."""

import logging
import threading
from contextlib import suppress

from localspec.errors import FileChangedError, InvalidInputError, LocalspecError, PassError, UnavailableError
from localspec.server import ipc

log = logging.getLogger("localspec")

_MAX_FAILED_STEPS = 2


class Outbox:
    def __init__(self, pipe: ipc.Pipe[ipc.FromEngine, ipc.ToEngine]) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()
        self._failed_steps = 0

    def send(self, number: int, message: ipc.FromEngine) -> None:
        with self._sending, suppress(OSError):  # the listener notices that the server is gone
            self._pipe.send((number, message))

    def end_step(self, errors: dict[int, LocalspecError]) -> None:
        """Reports each exchange's error, or raises one that shows that only a new process will serve."""
        first = next(iter(errors.values()), None)
        self._failed_steps = self._failed_steps + 1 if isinstance(first, PassError) else 0
        if first and (isinstance(first, FileChangedError) or self._failed_steps == _MAX_FAILED_STEPS):
            raise first
        for number, error in errors.items():
            self.send(number, ipc.Failed(error))


def changed_kind() -> LocalspecError:
    return InvalidInputError("The model's file was replaced by one of another kind. Restart the server.")


def as_failure(error: BaseException) -> LocalspecError:
    if isinstance(error, LocalspecError):
        return error
    if isinstance(error, MemoryError):
        return UnavailableError("The engine ran out of memory. Free some, or lower --ctx-size.")
    if isinstance(error, RuntimeError) and "start new thread" in str(error):  # Python has no class for this
        return UnavailableError("The engine ran out of memory or threads. Free some, or lower --ctx-size.")
    log.error("Unexpected %r", error)
    return LocalspecError(f"The engine failed with {error!r}, which is a fault in localspec.")
