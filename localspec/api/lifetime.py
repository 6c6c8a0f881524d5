"""Keeps what a `Model` has loaded for as long as any thread is using it, and no longer."""

import atexit
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from localspec.errors import LocalspecError
from localspec.system import forks

# On macOS, llama.cpp aborts at exit if a Metal buffer is left. Elsewhere freeing would only make the exit slower.
FREES_AT_EXIT = sys.platform == "darwin"
_MAX_EXIT_SECONDS = 10

_all: "weakref.WeakSet[Lifetime]" = weakref.WeakSet()


class Lifetime:
    def __init__(self, resources: ExitStack) -> None:
        self._free = weakref.finalize(self, _free, resources)
        self._free.atexit = False  # a daemon thread may still be in a step
        self._resources = resources
        self._changed = threading.Condition()  # guards the next three
        self._users = 0
        self._is_closed = False
        self._is_exiting = False
        _all.add(self)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        forks.check()
        with self._changed:
            # A daemon thread is about to be ended, and an error would only print a traceback.
            self._changed.wait_for(lambda: not (self._is_exiting and threading.current_thread().daemon))
            if self._is_closed:
                raise LocalspecError("The model is closed. Load it again.")
            self._users += 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def sleep(self, seconds: float) -> None:
        """Or less, if it is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed, seconds)

    def close(self) -> None:
        if forks.is_forked():
            return
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._users)
            self._free()

    def close_at_exit(self) -> None:
        with self._changed:
            self._is_closed = self._is_exiting = True
            # Finalizers no longer run by now.
            if self._changed.wait_for(lambda: not self._users, _MAX_EXIT_SECONDS):
                self._resources.close()


def _free(resources: ExitStack) -> None:
    if not forks.is_forked():  # freeing would wait for threads that are not there
        resources.close()


@atexit.register
def _close_all() -> None:
    for lifetime in list(_all) if FREES_AT_EXIT and not forks.is_forked() else ():
        lifetime.close_at_exit()
