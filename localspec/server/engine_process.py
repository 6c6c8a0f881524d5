"""The engine process. A native abort ends only this, and it ends with the server.

The main thread runs the decode loop. Others listen to the server and prepare requests, so that neither waits for it.
"""

import logging
import os
import queue
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from localspec.data.events import Event
from localspec.data.options import LoadOptions
from localspec.errors import FileChangedError, LocalspecError, PassError, UnavailableError
from localspec.server import ipc
from localspec.server.progress import Progress
from localspec.system.terminal import show_notices

if TYPE_CHECKING:
    from localspec.api.loading import LoadedModel
    from localspec.engine.engine import Output
    from localspec.speculation.request_state import RequestState

log = logging.getLogger("localspec")

_PREPARING_THREADS = 3
# A step takes the interpreter's lock back after every native call, and waits this long for a thread that is preparing.
_SWITCH_SECONDS = 0.0005
_MAX_FAILED_STEPS = 2


@dataclass(frozen=True)
class _Prepared:
    requests: "list[RequestState]"


def main(pipe: ipc.Pipe[ipc.FromEngine, ipc.ToEngine], options: LoadOptions) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the server's to handle
    show_notices()
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or llama.cpp starts a debugger before it aborts
    sys.setswitchinterval(_SWITCH_SECONDS)
    _EngineProcess(pipe).run(options)


class _EngineProcess:
    def __init__(self, pipe: ipc.Pipe[ipc.FromEngine, ipc.ToEngine]) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()
        self._progress = Progress()
        self._inbox: queue.SimpleQueue[tuple[int, ipc.Load | ipc.Cancel | _Prepared]] = queue.SimpleQueue()
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS)
        # A grammar can take seconds to compile, so requests without one do not queue behind those.
        self._compiling = ThreadPoolExecutor(_PREPARING_THREADS)
        self._model: LoadedModel | None = None
        self._open: set[int] = set()  # the exchanges that are not cancelled
        self._requests: dict[int, list[RequestState]] = {}
        self._places: dict[RequestState, tuple[int, int]] = {}  # each one's exchange, and its index there
        self._failed_steps = 0

    def run(self, options: LoadOptions) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        with ExitStack() as resources:
            try:
                self._serve(self._load(options, resources))
            except (LocalspecError, MemoryError) as error:
                self._quit(error)

    def _load(self, options: LoadOptions, resources: ExitStack) -> "LoadedModel":
        from localspec.api.loading import load_model
        from localspec.backend.file_watch import check_is_filled

        _, order = self._inbox.get()
        assert isinstance(order, ipc.Load)
        paths = order.models.paths
        with self._progress.loading(paths):
            for path in paths if order.files_changed else ():
                check_is_filled(path)
            self._model = load_model(options, resources, order.models, may_crash=not order.with_trial)
        tokenizer = self._model.engine.tokenizer
        prompter = self._model.engine.prompter
        loaded = ipc.Loaded(
            info=self._model.info,
            chat_template=prompter.template.source,
            bos_token=tokenizer.bos_text,
            eos_token=tokenizer.eos_text,
            can_think=prompter.can_think,
            can_fill_in=bool(tokenizer.fill_in_markers),
            defaults=self._model.defaults,
        )
        self._send(ipc.NO_EXCHANGE, loaded)
        return self._model

    def _serve(self, model: "LoadedModel") -> NoReturn:
        engine = model.engine
        while True:
            while not (self._inbox.empty() and engine.is_busy):
                number, message = self._next_message(model)
                if isinstance(message, _Prepared) and number in self._open:
                    self._requests[number] = message.requests
                    for index, request in enumerate(message.requests):
                        self._places[request] = number, index
                        engine.submit(request)
                elif isinstance(message, ipc.Cancel):
                    for request in self._requests.pop(number, ()):
                        del self._places[request]
                        engine.cancel(request)
            self._progress.note_step(engine)
            self._report(engine.step())

    def _next_message(self, model: "LoadedModel") -> "tuple[int, ipc.Load | ipc.Cancel | _Prepared]":
        """Primes while it waits."""
        primer = model.primer
        if primer:
            primer.note_use()
        self._progress.note_idle()
        while primer and (seconds := primer.seconds_until_idle()) is not None:
            with suppress(queue.Empty):
                return self._inbox.get(timeout=seconds)
            if self._open:
                primer.note_use()
            self._progress.note_step(model.engine)
            primer.fill_if_idle()
            self._progress.note_idle()
        return self._inbox.get()

    def _report(self, outputs: "list[Output]") -> None:
        events: dict[int, list[tuple[int, Event]]] = {}
        errors: dict[int, LocalspecError] = {}
        for request, its_events, _, error in outputs:
            number, index = self._places[request]
            if its_events:
                events.setdefault(number, []).extend([(index, event) for event in its_events])
            if error:
                errors[number] = error
        for number, indexed in events.items():
            self._send(number, ipc.Events(indexed))
        self._check_the_engine(next(iter(errors.values()), None))
        for number, error in errors.items():
            self._send(number, ipc.Failed(error))

    def _check_the_engine(self, error: LocalspecError | None) -> None:
        """Raises if the error shows that only a new process will serve."""
        self._failed_steps = self._failed_steps + 1 if isinstance(error, PassError) else 0
        if error and (isinstance(error, FileChangedError) or self._failed_steps == _MAX_FAILED_STEPS):
            raise error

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
            if self._model:
                self._model.check_files()
            self._send(number, ipc.Pong(self._progress.activities()))
        elif isinstance(message, ipc.Generate | ipc.Tokenize):
            self._open.add(number)
            threads = self._compiling if _may_need_a_grammar(message) else self._preparing
            threads.submit(self._prepare, number, message)
        else:
            self._open.discard(number)
            self._inbox.put((number, message))

    def _prepare(self, number: int, message: ipc.Generate | ipc.Tokenize) -> None:
        assert self._model
        try:
            if isinstance(message, ipc.Tokenize):
                with self._progress.preparing(number):
                    self._send(number, self._tokens(message))
                return
            requests = []
            for request in message.requests:
                if number not in self._open:
                    return
                with self._progress.preparing(number):
                    requests.append(self._model.engine.prepare(request))
            self._send(number, ipc.Accepted([request.prompt_length for request in requests]))
            self._inbox.put((number, _Prepared(requests)))
        except LocalspecError as error:
            self._send(number, ipc.Failed(error))
        except BaseException as error:  # the pool would swallow it, and the request would wait for ever
            self._send(number, ipc.Failed(_as_failure(error)))

    def _tokens(self, message: ipc.Tokenize) -> ipc.Tokens:
        assert self._model
        engine = self._model.engine
        prompt = message.request.prompt
        if isinstance(prompt, str) and not message.as_prompt:
            tokens = engine.prompter.tokenize(prompt, is_prompt=False)
        else:
            tokens = engine.prompter.tokens(message.request)
        return ipc.Tokens([(token, engine.tokenizer.pieces[token]) for token in tokens])

    def _send(self, number: int, message: ipc.FromEngine) -> None:
        with self._sending, suppress(OSError):  # the listener notices that the server is gone
            self._pipe.send((number, message))

    def _quit(self, error: BaseException) -> NoReturn:
        try:
            self._send(ipc.NO_EXCHANGE, ipc.Failed(_as_failure(error)))
        finally:
            os._exit(1)


def _may_need_a_grammar(message: ipc.Generate | ipc.Tokenize) -> bool:
    requests = message.requests if isinstance(message, ipc.Generate) else ()
    return any(request.settings.holds_the_answer or request.settings.tools for request in requests)


def _as_failure(error: BaseException) -> LocalspecError:
    if isinstance(error, LocalspecError):
        return error
    if isinstance(error, MemoryError):
        return UnavailableError("The engine ran out of memory. Free some, or lower --ctx-size.")
    if isinstance(error, RuntimeError) and "start new thread" in str(error):  # Python has no class for this
        return UnavailableError("The engine ran out of memory or threads. Free some, or lower --ctx-size.")
    log.error("Unexpected %r", error)
    return LocalspecError(f"The engine failed with {error!r}, which is a fault in localspec.")
