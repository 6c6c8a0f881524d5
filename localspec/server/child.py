"""The engine's process. A native abort ends only this, and it ends with its parent."""

import logging
import os
import queue
import signal
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from localspec.errors import LocalspecError
from localspec.hub.pair import ModelFiles
from localspec.options import LoadOptions
from localspec.request import Request

if TYPE_CHECKING:
    from localspec.engine import Engine, Ticket


class Pipe(Protocol):
    """The parent sends (id, Request), or (id, None) to cancel.

    The child first sends its `ModelInfo` or an error. Then come (id, answer) pairs: `Accepted` and lists of events,
    or an error.
    """

    def send(self, message: object, /) -> None: ...

    def recv(self) -> Any: ...


@dataclass(frozen=True)
class Accepted:
    pass


Inbox = queue.SimpleQueue[tuple[int, Request | None]]


def main(pipe: Pipe, options: LoadOptions, models: ModelFiles) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    logging.basicConfig(format="%(message)s")
    inbox: Inbox = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, inbox), daemon=True).start()
    with ExitStack() as resources, suppress(BrokenPipeError):
        try:
            from localspec.loading import load_engine

            engine, info = load_engine(options, resources, models)
        except LocalspecError as error:
            pipe.send(error)
            return
        pipe.send(info)
        _serve(engine, pipe, inbox)


def _listen(pipe: Pipe, inbox: Inbox) -> None:
    try:
        while True:
            inbox.put(pipe.recv())
    except (EOFError, OSError):
        os._exit(0)  # the parent is gone, and the main thread may be deep in native code


def _serve(engine: "Engine", pipe: Pipe, inbox: Inbox) -> None:
    tickets: dict[int, Ticket] = {}
    while True:
        while not inbox.empty() or not engine.busy:
            number, request = inbox.get()
            if request:
                try:
                    tickets[number] = engine.submit(request)
                    pipe.send((number, Accepted()))
                except LocalspecError as error:
                    pipe.send((number, error))
            elif number in tickets:
                tickets.pop(number).cancelled = True
        engine.step()
        for number, ticket in list(tickets.items()):
            if ticket.error or (ticket.events and ticket.events[-1].reply):
                del tickets[number]
            if ticket.events:
                pipe.send((number, list(ticket.events)))
                ticket.events.clear()
            if ticket.error:
                pipe.send((number, ticket.error))
