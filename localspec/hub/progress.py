"""Tells how far a download has got: by a bar in the terminal, or to a caller's function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from localspec.system.terminal import printable

# Takes the file's name, the bytes of it that are here, and its size.
Progress = Callable[[str, int, int], object]

_listener: ContextVar[Progress | None] = ContextVar("progress", default=None)


class _Cancelled(BaseException):
    """Carries the listener's error past the handlers that would retry, or take it for the hub's."""


@contextmanager
def reported_to(listener: Progress) -> Iterator[None]:
    """For this thread's downloads. What the listener raises ends them, and is raised here."""
    token = _listener.set(listener)
    try:
        yield
    except _Cancelled as cancelled:
        raise cancelled.args[0] from None
    finally:
        _listener.reset(token)


@contextmanager
def downloading(name: str, start: int, size: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the bytes so far."""
    with _bar(desc=printable(name), initial=start, total=size) as bar:

        def report(completed: int) -> None:
            bar.update(completed - bar.n)
            _tell(name, completed, size)

        report(start)
        yield report


@contextmanager
def checking(name: str, size: int) -> Iterator[Callable[[int], None]]:
    """The same. A listener hears that the file is all here, and so can still cancel."""
    with _bar(desc="Checking", total=size, delay=1, leave=False) as bar:

        def report(completed: int) -> None:
            bar.update(completed - bar.n)
            _tell(name, size, size)

        yield report


def _bar(**looks: Any) -> Any:
    return tqdm(unit="B", unit_scale=True, disable=True if _listener.get() else None, **looks)


def _tell(name: str, completed: int, size: int) -> None:
    if listener := _listener.get():
        try:
            listener(name, completed, size)
        except Exception as error:
            raise _Cancelled(error) from None
