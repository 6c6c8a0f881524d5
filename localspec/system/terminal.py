"""The terminal: notices, waits, and keeping text from a model or a file from controlling it."""

import logging
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TICK_SECONDS = 1
_line = threading.Lock()
_shown_width = 0  # of a wait's line, which the cursor stands at the start of


def printable(text: str) -> str:
    return _CONTROLS.sub("", text)


def show_notices() -> None:
    log = logging.getLogger("localspec")
    log.addHandler(_NoticeHandler())
    log.setLevel(logging.INFO)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _show("")
        if sys.stderr:
            print(printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def waiting(label: str) -> Iterator[None]:
    """For work that cannot say how far it has got: a line counts the seconds until it ends."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    is_over = threading.Event()
    start = time.monotonic()

    def tick() -> None:
        while not is_over.wait(_TICK_SECONDS):
            _show(f"{label}... {time.monotonic() - start:.0f} s")

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        is_over.set()
        ticker.join()
        _show("")


def _show(text: str) -> None:
    global _shown_width
    with _line:
        if text or _shown_width:
            print(f"{text:{_shown_width}}", end="\r", file=sys.stderr, flush=True)
        _shown_width = len(text)
