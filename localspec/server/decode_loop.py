"""What the engine process does with a model that writes text."""

import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NoReturn

from localspec.data.events import Event
from localspec.data.request import Request
from localspec.errors import LocalspecError
from localspec.server import infill, ipc
from localspec.server.outbox import Outbox, as_failure, changed_kind
from localspec.server.progress import Progress

if TYPE_CHECKING:
    from localspec.api.loading import LoadedModel
    from localspec.contracts.text import Tokenizer
    from localspec.engine.engine import Output
    from localspec.speculation.request_state import RequestState

_PREPARING_THREADS = 3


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
        """From the listener's thread."""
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
            self._open.discard(number)
            with self._progress.preparing(number):
                if isinstance(message, ipc.Embed):
                    raise changed_kind()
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


def _pieces(tokenizer: "Tokenizer", tokens: list[int]) -> list[bytes]:
    return [tokenizer.pieces[token] for token in tokens]


def _may_need_a_grammar(message: ipc.Question) -> bool:
    requests = message.requests if isinstance(message, ipc.Generate) else ()
    return any(request.settings.holds_the_answer or request.settings.tools for request in requests)
