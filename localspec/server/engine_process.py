"""The engine's process. A native abort ends only this, and it ends with its parent."""

import os
import queue
import signal
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions
from localspec.data.request import Request
from localspec.errors import LocalspecError
from localspec.system.terminal import show_notices

if TYPE_CHECKING:
    from localspec.engine.engine import Engine, Ticket


class Pipe(Protocol):
    """The parent first sends `ModelFiles`. Then come (id, a list of `Request`s), (id, `Question`), or (id, None) to
    cancel.

    The child first sends `Loaded` or an error. Then come (id, answer) pairs, where any answer may be an error.
    Requests are answered by their prompts' lengths, and then by lists of (a request's index, an event).
    """

    def send(self, message: object, /) -> None: ...

    def recv(self) -> Any: ...


@dataclass(frozen=True)
class Loaded:
    info: ModelInfo
    chat_template: str
    bos_token: str
    eos_token: str
    can_think: bool
    can_fill_in: bool


@dataclass(frozen=True)
class Question:
    """For a prompt's tokens, with their bytes. It needs no turn."""

    request: Request
    as_prompt: bool = True


Inbox = queue.SimpleQueue[Any]


def main(pipe: Pipe, options: LoadOptions) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    show_notices()
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or llama.cpp starts a debugger before it aborts
    inbox: Inbox = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    with ExitStack() as resources, suppress(BrokenPipeError):
        try:
            from localspec.api.loading import load_engine

            engine, info = load_engine(options, resources, inbox.get(), may_crash=True)
        except LocalspecError as error:
            pipe.send(error)
            return
        tokenizer = engine.tokenizer
        prompter = engine.prompter
        special = tokenizer.bos_text, tokenizer.eos_text
        pipe.send(
            Loaded(info, prompter.template.source, *special, bool(prompter.thinking), bool(tokenizer.fill_in_markers))
        )
        _serve(engine, pipe, inbox)


def _listen(pipe: Pipe, inbox: Inbox) -> None:
    try:
        while True:
            inbox.put(pipe.recv())
    except (EOFError, OSError):
        os._exit(0)  # the parent is gone, and the main thread may be deep in native code


def _serve(engine: "Engine", pipe: Pipe, inbox: Inbox) -> None:
    unfinished: dict[int, dict[int, Ticket]] = {}
    while True:
        while not inbox.empty() or not engine.busy:
            number, message = inbox.get()
            try:
                if isinstance(message, Question):
                    pipe.send((number, _answer(engine, message)))
                elif message:
                    tickets = unfinished[number] = {}
                    for index, request in enumerate(message):
                        tickets[index] = engine.submit(request)
                    pipe.send((number, [len(ticket.tokens) for ticket in tickets.values()]))
                else:
                    _cancel(unfinished.pop(number, {}))
            except LocalspecError as error:
                _cancel(unfinished.pop(number, {}))
                pipe.send((number, error))
        engine.step()
        for number, tickets in unfinished.items():  # the parent always cancels in the end, which removes them
            _report(pipe, number, tickets)


def _answer(engine: "Engine", question: Question) -> list[tuple[int, bytes]]:
    prompt = question.request.prompt
    if isinstance(prompt, str) and not question.as_prompt:
        tokens = engine.prompter.tokenize(prompt, is_prompt=False)
    else:
        tokens = engine.prompter.tokens(question.request)
    return [(token, engine.tokenizer.pieces[token]) for token in tokens]


def _report(pipe: Pipe, number: int, tickets: "dict[int, Ticket]") -> None:
    if events := [(index, event) for index, ticket in tickets.items() for event in ticket.events]:
        pipe.send((number, events))
    for ticket in tickets.values():
        ticket.events.clear()
    if error := next((ticket.error for ticket in tickets.values() if ticket.error), None):
        pipe.send((number, error))
        _cancel(tickets)


def _cancel(tickets: "dict[int, Ticket]") -> None:
    while tickets:
        tickets.popitem()[1].cancelled = True
