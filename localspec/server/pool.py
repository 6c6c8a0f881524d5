"""The engines of the models that are in use. It loads them on demand, and unloads them when idle or in the way.

Each model's stay has a thread, which waits for room, loads it, and waits until it is to leave. One lock guards all.
"""

import asyncio
import itertools
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent import futures
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localspec.data.events import ModelInfo
from localspec.data.options import MAX_CONTEXT
from localspec.data.request import Settings
from localspec.errors import BusyError, LocalspecError, ModelError, UnavailableError
from localspec.server import ipc, room
from localspec.server.engine_client import MAX_OPEN_REQUESTS, EngineClient
from localspec.server.offers import Offer, Terms
from localspec.server.options import ServerOptions

log = logging.getLogger("localspec")

# Some clients ask for a little more context with each request, and each growth is a reload.
_MIN_GROWTH = 1.5
_MAX_WAIT_SECONDS = 86_400
_TICK_SECONDS = 1


class Running(NamedTuple):
    offer: Offer
    loaded: ipc.Loaded
    held: room.Bytes
    open_requests: int
    seconds_left: float  # infinite if it stays until its room is needed


def _promise() -> futures.Future[Any]:
    """One that a waiter who hangs up does not cancel."""
    future: futures.Future[Any] = futures.Future()
    future.set_running_or_notify_cancel()
    return future


@dataclass(kw_only=True, eq=False)
class _Stay(room.Tenant):
    offer: Offer
    asked_context: int
    keep_alive: float
    changed: threading.Condition
    engine: EngineClient | None = None
    idle_since: float = 0
    ended: futures.Future[None] = field(default_factory=_promise)

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.requests else time.monotonic() - self.idle_since)


@dataclass(eq=False)
class _Ticket:
    number: int
    offer: Offer
    terms: Terms
    admitted: futures.Future[_Stay] = field(default_factory=_promise)


class Pool:
    def __init__(self, options: ServerOptions, describe: Callable[[ModelInfo, Settings], str]) -> None:
        self._options = options
        self._describe = describe
        self._lock = threading.RLock()
        self._clock = itertools.count()
        self._stays: list[_Stay] = []
        self._waiting: list[_Ticket] = []
        self._capacity: room.Bytes = {}
        self._ceilings: room.Bytes = {}  # as in `ipc.Size`
        self._changed_files: set[str] = set()  # the models whose files must be checked before they load again
        self._is_closed = False

    @property
    def open_requests(self) -> int:
        with self._lock:
            return len(self._waiting) + sum(len(stay.requests) for stay in self._stays)

    def running(self) -> list[Running]:
        with self._lock:
            return [
                Running(stay.offer, stay.engine.loaded, stay.held, len(stay.requests), stay.seconds_left)
                for stay in self._stays
                if stay.state == "ready" and stay.engine and stay.engine.state == "ready"
            ]

    def preload(self, offer: Offer, engine: EngineClient) -> Callable[[], None]:
        """Into an engine that has been started. What it returns waits for the load, and raises what that does."""
        ticket = _Ticket(next(self._clock), offer, Terms())
        with self._lock:
            self._waiting.append(ticket)
            self._start(ticket, engine)

        def finish() -> None:
            # With a timeout, so that Ctrl-C gets through on Windows.
            while not futures.wait([ticket.admitted], _TICK_SECONDS).done:
                pass
            ticket.admitted.result()
            self._release(ticket)

        return finish

    @asynccontextmanager
    async def engine_for(self, offer: Offer, terms: Terms) -> AsyncIterator[EngineClient]:
        """Waits until the model is loaded. It stays so until the block is left."""
        context_size = min(terms.context_size, offer.trained_context or terms.context_size)
        with self._lock:
            if self._is_closed:
                raise _shutting_down()
            if self.open_requests >= MAX_OPEN_REQUESTS:
                raise BusyError(f"{MAX_OPEN_REQUESTS} requests are already waiting. Try again shortly.")
            ticket = _Ticket(next(self._clock), offer, terms._replace(context_size=context_size))
            self._waiting.append(ticket)
        try:
            with self._lock:
                self._settle()
            engine = (await _admission(ticket)).engine
            assert engine
            yield engine
        finally:
            self._release(ticket)

    async def unload(self, name: str) -> bool:
        """Returns whether the model is gone. One that is in use goes once it is idle."""
        with self._lock:
            stays = [stay for stay in self._stays if stay.name == name]
            for stay in stays:
                stay.keep_alive = 0
            self._settle()
            if any(stay.state != "leaving" for stay in stays):
                return False
        for stay in stays:
            await asyncio.wrap_future(stay.ended)
        return True

    def is_in_use(self, name: str) -> bool:
        with self._lock:
            return any(stay.name == name and not stay.is_idle and stay.state != "leaving" for stay in self._stays)

    async def check_health(self) -> None:
        """Raises unless the one model answers or is unloaded. Among several, a failed one simply loads again."""
        with self._lock:
            stays = [stay for stay in self._stays if stay.state == "ready" and not self._options.offers_all]
        for stay in stays:
            assert stay.engine
            try:
                await stay.engine.check_health()
            except UnavailableError:
                if stay.state == "ready":
                    raise

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._waiting:
                self._waiting.pop().admitted.set_exception(_shutting_down())
            stays = self._stays.copy()
            for stay in stays:
                self._dismiss(stay)
        for stay in stays:
            if stay.engine:
                stay.engine.close(_shutting_down())

    def _release(self, ticket: _Ticket) -> None:
        with self._lock:
            if ticket in self._waiting:
                self._waiting.remove(ticket)
            elif not ticket.admitted.exception():
                stay = ticket.admitted.result()
                stay.requests.remove(ticket.number)
                if not stay.requests:
                    stay.idle_since = time.monotonic()
                    stay.last_used = next(self._clock)
                    if stay.keep_alive < math.inf:
                        stay.changed.notify()
            self._settle()

    def _settle(self) -> None:
        """Acts on whatever has changed."""
        for stay in self._stays:
            if stay.state == "sizing" and not self._tickets_for(stay):
                self._dismiss(stay)
        while not self._is_closed:
            for ticket in self._waiting:
                if not any(_serves(stay, ticket) for stay in self._stays):
                    self._start(ticket)
            arrangement = room.arrange(self._stays, self._capacity)
            for stay in arrangement.granted:
                self._grant(stay)
            for stay in arrangement.evicted:
                self._dismiss(stay, "to make room")
            if arrangement.granted or arrangement.evicted:
                continue
            for stay in self._stays:
                if stay.state == "ready" and stay not in arrangement.draining:
                    self._admit(stay)
            expired = [stay for stay in self._stays if stay.is_idle and stay.seconds_left <= 0]
            if not expired:
                break
            for stay in expired:
                self._dismiss(stay, "which was idle")
        for stay in self._stays:
            if stay.engine and stay.state == "ready":
                stay.engine.note_others(any(not other.is_idle for other in self._stays if other is not stay))

    def _tickets_for(self, stay: _Stay) -> list[_Ticket]:
        return [ticket for ticket in self._waiting if _serves(stay, ticket)]

    def _start(self, ticket: _Ticket, engine: EngineClient | None = None) -> None:
        offer = ticket.offer
        earlier = next((stay for stay in reversed(self._stays) if stay.name == offer.name), None)
        present = _context_of(earlier) if earlier else offer.default_context
        asked = ticket.terms.context_size
        if earlier and asked > present:
            asked = min(max(asked, int(_MIN_GROWTH * present)), offer.trained_context or asked)
        keep_alive = self._options.idle_seconds or math.inf
        now = next(self._clock)
        stay = _Stay(
            name=offer.name,
            since=now,
            last_used=now,
            wanted=None if engine else {"RAM": ipc.PROCESS_BYTES},
            offer=offer,
            asked_context=asked,
            keep_alive=earlier.keep_alive if earlier and earlier.state != "leaving" else keep_alive,
            changed=threading.Condition(self._lock),
            engine=engine,
        )
        threading.Thread(target=self._run, args=(stay,), daemon=True).start()  # first, as it can fail
        self._stays.append(stay)

    def _grant(self, stay: _Stay) -> None:
        assert stay.wanted is not None
        stay.held = stay.wanted
        stay.wanted = None
        if stay.engine:  # it has been sized
            stay.state = "loading"
        stay.changed.notify()

    def _admit(self, stay: _Stay) -> None:
        for ticket in self._tickets_for(stay):
            self._waiting.remove(ticket)
            stay.requests.add(ticket.number)
            stay.last_used = next(self._clock)
            if ticket.terms.keep_alive is not None:
                stay.keep_alive = ticket.terms.keep_alive
            ticket.admitted.set_result(stay)

    def _dismiss(self, stay: _Stay, why: str = "") -> None:
        if why:
            log.info("Unloading %s, %s.", stay.name, why)
        stay.state = "leaving"
        stay.changed.notify()

    def _run(self, stay: _Stay) -> None:
        try:
            self._load(stay)
            with self._lock:
                while stay.state == "ready":
                    is_timed = not stay.requests and stay.keep_alive < math.inf
                    stay.changed.wait(min(stay.seconds_left, _MAX_WAIT_SECONDS) if is_timed else None)
                    self._settle()
        except Exception as error:
            with self._lock:
                for ticket in self._tickets_for(stay):
                    self._waiting.remove(ticket)
                    ticket.admitted.set_exception(error)
                self._dismiss(stay)
        if stay.engine:
            stay.engine.close(UnavailableError("The model was unloaded."))
        with self._lock:
            if stay.engine and stay.engine.files_changed:
                self._changed_files.add(stay.name)
            self._stays.remove(stay)
            self._settle()
        stay.ended.set_result(None)

    def _load(self, stay: _Stay) -> None:
        offer = stay.offer
        self._wait_for_room(stay)
        engine = stay.engine = stay.engine or EngineClient()
        order = ipc.Load(offer.options, offer.find_files(), files_changed=offer.name in self._changed_files)
        if self._options.offers_all or stay.asked_context:
            order = self._size_up(stay, engine, order)
        with self._lock:
            _check_is_wanted(stay)
            stay.state = "loading"
        on_failure = (lambda error: self._note_failure(stay, error)) if self._options.offers_all else None
        offer.loaded = engine.load(order, on_failure)
        log.info("%s", self._describe(offer.loaded.info, offer.settings))
        with self._lock:
            _check_is_wanted(stay)
            self._changed_files.discard(offer.name)
            stay.held = ipc.with_its_process(offer.loaded.info.estimated_bytes)
            if offer.loaded.info.context_size < stay.asked_context:
                stay.asked_context = MAX_CONTEXT  # memory allowed no more, so asking for more is no use
            stay.state = "ready"
            stay.idle_since = time.monotonic()
            # All who waited for it, so that no load is in vain.
            self._admit(stay)
            self._settle()

    def _size_up(self, stay: _Stay, engine: EngineClient, order: ipc.Load) -> ipc.Load:
        with self._lock:
            held = room.total([other.held for other in self._stays if other.state != "sizing"])
        context_size = stay.asked_context if stay.offer.task == "generate" else 0
        sized = engine.size_up(ipc.Size(order, held, self._ceilings if held else {}, context_size))
        with self._lock:
            _check_is_wanted(stay)
            self._capacity = sized.capacity
            if not held:
                self._ceilings = sized.capacity
            stay.wanted = sized.need
            self._settle()
        self._wait_for_room(stay)
        return sized.order

    def _wait_for_room(self, stay: _Stay) -> None:
        with self._lock:
            stay.changed.wait_for(lambda: stay.wanted is None or stay.state == "leaving")
            _check_is_wanted(stay)

    def _note_failure(self, stay: _Stay, error: Exception) -> None:
        with self._lock:
            log.warning("%s: %s The next request loads it again.", stay.name, error)
            self._dismiss(stay)
            self._settle()


async def _admission(ticket: _Ticket) -> _Stay:
    try:
        return ticket.admitted.result() if ticket.admitted.done() else await asyncio.wrap_future(ticket.admitted)
    except (LocalspecError, OSError) as error:
        # Whatever the cause, it is not the request's fault.
        kind = UnavailableError if getattr(error, "kind", "unavailable") == "unavailable" else ModelError
        raise kind(f"{ticket.offer.name} could not be loaded. {error}") from error


def _serves(stay: _Stay, ticket: _Ticket) -> bool:
    """Now, or once it is loaded."""
    if stay.state == "leaving" or not stay.offer.loads_like(ticket.offer):
        return False
    return stay.offer.task != "generate" or ticket.terms.context_size <= max(stay.asked_context, _context_of(stay))


def _context_of(stay: _Stay) -> int:
    return stay.engine.loaded.info.context_size if stay.engine and stay.state == "ready" else stay.offer.default_context


def _check_is_wanted(stay: _Stay) -> None:
    if stay.state == "leaving":
        raise UnavailableError("The model is no longer wanted.")


def _shutting_down() -> UnavailableError:
    return UnavailableError("The server is shutting down.")
