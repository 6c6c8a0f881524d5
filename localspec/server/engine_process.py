"""The engine process. A native abort ends only this, and it ends with the server.

The main thread runs the model. Others listen to the server and prepare requests, so that neither waits for it.
"""

import os
import queue
import signal
import sys
import threading
from contextlib import ExitStack
from typing import NoReturn

from localspec.errors import LocalspecError
from localspec.server import ipc
from localspec.server.decode_loop import DecodeLoop
from localspec.server.outbox import Outbox, as_failure
from localspec.server.pooling_loop import PoolingLoop
from localspec.server.progress import Progress
from localspec.system.terminal import show_notices

# A step takes the interpreter's lock back after every native call, and waits this long for a thread that is preparing.
_SWITCH_SECONDS = 0.0005


def main(pipe: ipc.Pipe[ipc.FromEngine, ipc.ToEngine]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle
    show_notices()
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or llama.cpp starts a debugger before it aborts
    sys.setswitchinterval(_SWITCH_SECONDS)
    _EngineProcess(pipe).run()


class _EngineProcess:
    def __init__(self, pipe: ipc.Pipe[ipc.FromEngine, ipc.ToEngine]) -> None:
        self._pipe = pipe
        self._outbox = Outbox(pipe)
        self._progress = Progress()
        self._orders: queue.SimpleQueue[ipc.Size | ipc.Load] = queue.SimpleQueue()
        self._loop: DecodeLoop | PoolingLoop | None = None

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        with ExitStack() as resources:
            try:
                self._loop = self._load(resources)
                self._outbox.send(ipc.NO_EXCHANGE, self._loop.loaded())
                self._loop.run()
            except (LocalspecError, MemoryError) as error:
                self._quit(error)

    def _load(self, resources: ExitStack) -> DecodeLoop | PoolingLoop:
        from localspec.api.embedding import load_embedder
        from localspec.api.loading import load_model
        from localspec.backend.file_watch import check_is_filled
        from localspec.backend.header import read_header
        from localspec.server.sizing import size_up

        while isinstance(order := self._orders.get(), ipc.Size):
            with self._progress.loading(()):
                self._outbox.send(ipc.NO_EXCHANGE, size_up(order))
        models = order.models
        may_crash = not order.with_trial
        with self._progress.loading(models.paths):
            for path in models.paths if order.files_changed else ():
                check_is_filled(path)
            if read_header(models.target, skim=True, any_task=True).task == "generate":
                model = load_model(order.options, resources, models, may_crash=may_crash)
                return DecodeLoop(model, self._outbox, self._progress)
            embedder = load_embedder(order.options, resources, models, may_crash=may_crash)
            return PoolingLoop(embedder, self._outbox, self._progress)

    def _listen(self) -> None:
        try:
            while True:
                self._receive(*self._pipe.recv())
        except (EOFError, OSError):
            os._exit(0)  # the server is gone, and the main thread may be deep in native code
        except BaseException as error:
            self._quit(error)

    def _receive(self, number: int, message: ipc.ToEngine) -> None:
        if isinstance(message, ipc.Ping):
            if self._loop:
                self._loop.check_files()
            self._outbox.send(number, ipc.Pong(self._progress.activities()))
        elif isinstance(message, ipc.Size | ipc.Load):
            self._orders.put(message)
        else:
            assert self._loop
            self._loop.receive(number, message)

    def _quit(self, error: BaseException) -> NoReturn:
        try:
            self._outbox.send(ipc.NO_EXCHANGE, ipc.Failed(as_failure(error)))
        finally:
            os._exit(1)
