"""Pulls a model in a child process, which a hang-up can end at once, and whose conversions slow no stream."""

import asyncio
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, NamedTuple

from localspec.errors import LocalspecError
from localspec.system.terminal import show_notices

_SECONDS_BETWEEN_REPORTS = 0.1


class FileProgress(NamedTuple):
    name: str
    completed: int
    total: int


async def pull(name: str) -> AsyncGenerator[FileProgress, None]:
    """Closing it ends the process. What has arrived is kept for the next try."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_main, args=(theirs, name), daemon=True)
    process.start()
    theirs.close()
    loop = asyncio.get_running_loop()
    reports: asyncio.Queue[FileProgress | LocalspecError | None] = asyncio.Queue()

    def read() -> None:
        with suppress(RuntimeError), ours:  # the loop has closed
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(reports.put_nowait, ours.recv())
            process.join()
            stopped = LocalspecError(f"The pull stopped (exit code {process.exitcode}). Try again; it resumes.")
            loop.call_soon_threadsafe(reports.put_nowait, stopped)

    threading.Thread(target=read, daemon=True).start()
    try:
        while report := await reports.get():
            if isinstance(report, LocalspecError):
                raise report
            yield report
    finally:
        process.kill()


def _main(pipe: Any, name: str) -> None:
    """Sends its progress, and then None or an error."""
    from localspec.hub.pair import pull_by_name

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle
    show_notices()
    threading.Thread(target=_end_with_the_server, args=(pipe,), daemon=True).start()
    reported_at = 0.0

    def report(file_name: str, completed: int, total: int) -> None:
        nonlocal reported_at
        if completed == total or time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            pipe.send(FileProgress(file_name, completed, total))

    try:
        pull_by_name(name, report)
        outcome = None
    except LocalspecError as error:
        outcome = error
    except (OSError, MemoryError) as error:
        outcome = LocalspecError(f"The pull failed with {error!r}. Check the free disk space and memory.")
    with suppress(OSError):
        pipe.send(outcome)


def _end_with_the_server(pipe: Any) -> None:
    with suppress(EOFError, OSError):
        pipe.recv()
    os._exit(1)
