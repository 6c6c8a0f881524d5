"""What the engine process does with its model: it decodes, or it embeds. `receive` runs in the listener's thread."""

import logging
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING, NoReturn

from localspec.data.embeddings import Pooled
from localspec.data.events import Event
from localspec.data.request import Request
from localspec.errors import FileChangedError, InvalidInputError, LocalspecError, PassError, UnavailableError
from localspec.server import infill, ipc
from localspec.server.progress import Progress

if TYPE_CHECKING:
    from localspec.api.embedding import Embedder
    from localspec.api.loading import LoadedModel
    from localspec.contracts.text import Tokenizer
    from localspec.engine.engine import Output
    from localspec.speculation.request_state import RequestState

log = logging.getLogger("localspec")

_PREPARING_THREADS = 3
_MAX_FAILED_STEPS = 2
_MAX_TOKENIZED_LENGTH = 2**20  # for a model that embeds, whose other requests wait meanwhile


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


@dataclass(frozen=True)
class _Prepared:
    requests: "list[RequestState]"


class DecodeLoop:
    def __init__(self, model: "LoadedModel", outbox: Outbox, progress: Progress) -> None:
        self.check_files = model.check_files
        self._model = model
        self._outbox = outbox
        self._progress = progress
        self._inbox: queue.SimpleQueue[tuple[int, ipc.Cancel | _Prepared]] = queue.SimpleQueue()
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS)
        # A grammar can take seconds to compile, so requests without one do not queue behind those.
        self._compiling = ThreadPoolExecutor(_PREPARING_THREADS)
        self._open: set[int] = set()  # the exchanges that are not cancelled
        self._others_are_busy = False
        self._requests: dict[int, list[RequestState]] = {}
        self._places: dict[RequestState, tuple[int, int]] = {}  # each one's exchange, and its index there

    def loaded(self) -> ipc.Loaded:
        tokenizer = self._model.engine.tokenizer
        prompter = self._model.engine.prompter
        return ipc.Loaded(
            info=self._model.info,
            chat_template=prompter.template.source,
            bos_token=tokenizer.bos_text,
            eos_token=tokenizer.eos_text,
            can_think=prompter.can_think,
            can_fill_in=bool(tokenizer.fill_in_markers),
            defaults=self._model.defaults,
        )

    def receive(self, number: int, message: ipc.Question | ipc.Cancel | ipc.Others) -> None:
        if isinstance(message, ipc.Others):
            self._others_are_busy = message.are_busy
            if self._model.primer:
                self._model.primer.note_use()
        elif isinstance(message, ipc.Cancel):
            self._open.discard(number)
            self._inbox.put((number, message))
        else:
            self._open.add(number)
            threads = self._compiling if _may_need_a_grammar(message) else self._preparing
            threads.submit(self._answer, number, message)

    def run(self) -> NoReturn:
        engine = self._model.engine
        while True:
            while not (self._inbox.empty() and engine.is_busy):
                number, message = self._next_message()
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

    def _next_message(self) -> tuple[int, ipc.Cancel | _Prepared]:
        """Primes while it waits."""
        primer = self._model.primer
        if primer:
            primer.note_use()
        self._progress.note_idle()
        while primer and (seconds := primer.seconds_until_idle()) is not None:
            with suppress(queue.Empty):
                return self._inbox.get(timeout=seconds)
            if self._open or self._others_are_busy:
                primer.note_use()
            self._progress.note_step(self._model.engine)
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
            self._outbox.send(number, ipc.Events(indexed))
        self._outbox.end_step(errors)

    def _answer(self, number: int, message: ipc.Question) -> None:
        try:
            if isinstance(message, ipc.Generate):
                self._prepare(number, message)
                return
            with self._progress.preparing(number):
                if isinstance(message, ipc.Embed):
                    raise _changed_kind()
                if isinstance(message, ipc.Tokenize):
                    self._outbox.send(number, self._tokens(message))
                else:
                    self._outbox.send(number, ipc.Rendered(self._rendered(message.request)))
        except BaseException as error:  # the pool would swallow it, and the request would wait for ever
            self._outbox.send(number, ipc.Failed(as_failure(error)))

    def _prepare(self, number: int, message: ipc.Generate) -> None:
        engine = self._model.engine
        states = []
        prompts = []
        for request in message.requests:
            if number not in self._open:
                return
            with self._progress.preparing(number):
                request = replace(request, settings=request.settings.over(self._model.defaults))
                if message.files is not None:
                    request = infill.with_files(engine, request, message.files)
                states.append(engine.prepare(request))
                if message.logs_prompt and request.choice == 0:
                    prompts.append(self._rendered(request))
        self._outbox.send(number, ipc.Accepted([state.prompt_length for state in states], prompts))
        self._inbox.put((number, _Prepared(states)))

    def _tokens(self, message: ipc.Tokenize) -> ipc.Tokens:
        engine = self._model.engine
        prompt = message.request.prompt
        if isinstance(prompt, str) and not message.as_prompt:
            tokens = engine.prompter.tokenize(prompt, is_prompt=False)
        else:
            tokens = engine.prompter.tokens(message.request)
        return ipc.Tokens(tokens, _pieces(engine.tokenizer, tokens) if message.with_pieces else [])

    def _rendered(self, request: Request) -> str:
        engine = self._model.engine
        if isinstance(request.prompt, list):
            return engine.prompter.rendered(request)
        return b"".join(_pieces(engine.tokenizer, engine.prompter.tokens(request))).decode(errors="replace")


class PoolingLoop:
    """Requests take turns, a batch each, so that a query does not wait for a whole library to be indexed."""

    def __init__(self, embedder: "Embedder", outbox: Outbox, progress: Progress) -> None:
        self.check_files = embedder.check_files
        self._embedder = embedder
        self._outbox = outbox
        self._progress = progress
        self._open: set[int] = set()
        self._turns: queue.SimpleQueue[tuple[int, Iterator[ipc.FromEngine]]] = queue.SimpleQueue()

    def loaded(self) -> ipc.Loaded:
        tokenizer = self._embedder.tokenizer
        return ipc.Loaded(self._embedder.info, tokenizer.bos_text, tokenizer.eos_text)

    def receive(self, number: int, message: ipc.Question | ipc.Cancel | ipc.Others) -> None:
        if isinstance(message, ipc.Cancel):
            self._open.discard(number)
        elif not isinstance(message, ipc.Others):
            self._open.add(number)
            self._turns.put((number, self._answers(message)))

    def run(self) -> NoReturn:
        batches = count()
        while True:
            number, answers = self._turns.get()
            if number not in self._open:
                continue
            try:
                with self._progress.pooling(next(batches)):
                    answer = next(answers, None)
            except Exception as error:
                self._outbox.end_step({number: as_failure(error)})
                continue
            if answer:
                self._outbox.send(number, answer)
                self._outbox.end_step({})
                self._turns.put((number, answers))

    def _answers(self, message: ipc.Question) -> Iterator[Pooled | ipc.Tokens]:
        if isinstance(message, ipc.Embed):
            yield from self._embedder.pool(message.request)
            return
        tokenizer = self._embedder.tokenizer
        prompt = message.request.prompt if isinstance(message, ipc.Tokenize) else None
        if isinstance(message, ipc.Tokenize) and isinstance(prompt, str):
            if len(prompt) > _MAX_TOKENIZED_LENGTH:
                raise InvalidInputError(
                    f"The text is over the limit of {_MAX_TOKENIZED_LENGTH:,} characters. Split it."
                )
            opening, closing = tokenizer.framing() if message.as_prompt else ([], [])
            tokens = [*opening, *tokenizer.tokenize(prompt, is_prompt=False), *closing]
        elif not isinstance(prompt, tuple):
            raise _changed_kind()
        elif all(0 <= token < tokenizer.size for token in prompt):
            tokens = list(prompt)
        else:
            raise InvalidInputError(f"The token ids must be from 0 to {tokenizer.size - 1}.")
        yield ipc.Tokens(tokens, _pieces(tokenizer, tokens))


def _pieces(tokenizer: "Tokenizer", tokens: list[int]) -> list[bytes]:
    return [tokenizer.pieces[token] for token in tokens]


def _may_need_a_grammar(message: ipc.Question) -> bool:
    requests = message.requests if isinstance(message, ipc.Generate) else ()
    return any(request.settings.holds_the_answer or request.settings.tools for request in requests)


def _changed_kind() -> LocalspecError:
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
