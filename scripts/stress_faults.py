"""The faults that the stress test injects into a server of its own, while clients use it."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from stress_client import CHAT, Client, StressError, chat

_SCRIPTS = Path(__file__).parent
_BLANK = range(3_000_000, 23_000_000)
_IDLE_CONNECTIONS = 100
_MAX_FILES = 64
_FAULT_SECONDS = 3


class Server(NamedTuple):
    client: Client
    process: psutil.Process
    original: Path  # the model's file, which is never written to
    model: Path  # the copy that is served
    log: Path
    draft_switch: Path

    @property
    def engine(self) -> psutil.Process:
        (engine,) = (child for child in self.process.children() if "spawn_main" in " ".join(child.cmdline()))
        return engine

    def said(self) -> str:
        return self.log.read_text(errors="replace")


@contextmanager
def serving(original: Path, arguments: Sequence[str], folder: Path) -> Iterator[Server]:
    model = Path(shutil.copyfile(original, folder / original.name))
    log = folder / "server.log"
    switch = folder / "draft-fails"
    command = [sys.executable, _SCRIPTS / "stress_server.py", "serve", model, *arguments, "--port", "0"]
    environment = os.environ | {"STRESS_DRAFT_FAILS": str(switch)}
    with log.open("wb") as output, subprocess.Popen(command, stderr=output, env=environment) as process:
        try:
            while not (found := re.search(rb":(\d+)/v1", log.read_bytes())):
                if process.poll() is not None:
                    raise StressError(f"The server did not start:\n{log.read_text(errors='replace')[-1000:]}")
                time.sleep(0.1)
            yield Server(Client(int(found[1])), psutil.Process(process.pid), original, model, log, switch)
        finally:
            process.terminate()


def _stop_the_engine(server: Server) -> None:
    server.engine.suspend()
    server.client.wait_for("/health", b"no sign of life")


def _starve_the_engine(server: Server) -> None:
    engine = server.engine
    usual = engine.rlimit(psutil.RLIMIT_DATA)
    engine.rlimit(psutil.RLIMIT_DATA, (engine.memory_info().data + 4 * 2**20, usual[1]))
    time.sleep(1)
    prediction = {"type": "content", "content": "a" * 15_000_000 + "🦜"}
    answer = server.client.ask(CHAT, {**chat("hi"), "max_tokens": 1, "prediction": prediction})
    with suppress(psutil.NoSuchProcess):
        engine.rlimit(psutil.RLIMIT_DATA, usual)
    if answer.status not in (200, 503):
        raise StressError(f"Short of memory, the server answered {answer}")


def _use_up_the_files(server: Server) -> None:
    usual = server.process.rlimit(psutil.RLIMIT_NOFILE)
    server.process.rlimit(psutil.RLIMIT_NOFILE, (_MAX_FILES, usual[1]))
    with ExitStack() as connections:
        for _ in range(_IDLE_CONNECTIONS):
            connections.enter_context(socket.create_connection(("127.0.0.1", server.client.port)))
        before = sum(server.process.cpu_times()[:2])
        time.sleep(_FAULT_SECONDS)
        busy_seconds = sum(server.process.cpu_times()[:2]) - before
    server.process.rlimit(psutil.RLIMIT_NOFILE, usual)
    notices = server.said().count("New connections must wait")
    if busy_seconds > _FAULT_SECONDS / 3 or notices != 1:
        raise StressError(f"Out of files, the server used {busy_seconds:.1f} s of CPU and gave {notices} notices")


def _shorten_the_model(server: Server) -> None:
    """As a copy over it does, halfway through."""
    os.truncate(server.model, server.model.stat().st_size // 2)
    server.client.wait_for("/health", b"loaded again")
    shutil.copyfile(server.original, server.model)


def _blank_the_model(server: Server) -> None:
    with server.model.open("r+b") as file:
        file.seek(_BLANK.start)
        file.write(bytes(len(_BLANK)))
    server.client.wait_for("/health", b"not whole")
    shutil.copyfile(server.original, server.model)


def _fail_the_draft_model(server: Server) -> None:
    server.draft_switch.touch()
    server.client.ask(CHAT, {**chat("hi"), "max_tokens": 8, "draft_tokens": 4})
    time.sleep(_FAULT_SECONDS)
    server.draft_switch.unlink()
    notices = server.said().count("Drafting by the draft model failed")
    if notices != (b'"draft_model": null' not in server.client.raw("/props")[1]):
        raise StressError(f"A failing draft model gave {notices} notices")


def _harm_other_programs(_: Server) -> None:
    """A fork, Ctrl-C, a seed on stock kernels and a failed trial load cannot reach this server, so tests make them."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_isolation.py"]
    result = subprocess.run(command, cwd=_SCRIPTS.parent, capture_output=True, text=True, check=False)
    if result.returncode:
        raise StressError(f"Beside the server, tests failed:\n{result.stdout[-2000:]}{result.stderr[-500:]}")


class Fault(NamedTuple):
    inject: Callable[[Server], None]  # and take away
    true_errors: str = ""  # a pattern for the 503s that it may cause
    is_possible: Callable[[Server], bool] = lambda _: True


FAULTS = {
    "draft": Fault(_fail_the_draft_model),
    "files": Fault(_use_up_the_files, is_possible=lambda _: psutil.LINUX),
    "beside": Fault(_harm_other_programs),
    "stopped": Fault(_stop_the_engine, "no sign of life|has not answered"),
    "memory": Fault(_starve_the_engine, "out of memory|engine stopped", lambda _: psutil.LINUX),
    "shortened": Fault(_shorten_the_model, "changed|is truncated|is empty", lambda _: psutil.POSIX),
    "blanked": Fault(
        _blank_the_model,
        "changed|is truncated|is empty",
        lambda server: psutil.POSIX and server.original.stat().st_size > _BLANK.stop,
    ),
}
