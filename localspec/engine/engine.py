"""The queue of requests, and which of them each round advances. Private, and not safe for threads by itself."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from localspec.chat.prompter import Prepared, Prompter
from localspec.contracts.text import Tokenizer
from localspec.data.events import Event, Reply
from localspec.data.request import MAX_DRAFT_TOKENS, Request, Settings
from localspec.drafters.bridge import BridgedModel
from localspec.drafters.combined import CombinedDrafter
from localspec.drafters.lookup import History, Lookup
from localspec.drafters.model import DraftModel
from localspec.engine.output import ReplyWriter
from localspec.engine.prompt_cache import Slots
from localspec.errors import InvalidInputError, LocalspecError
from localspec.speculation.accept import RULES
from localspec.speculation.job import Job, Observer
from localspec.speculation.planner import Planner
from localspec.speculation.relaxed import Relaxation
from localspec.speculation.round import run_round
from localspec.speculation.sampling import Sampler
from localspec.speculation.types import Backend, shared_prefix

_PREDICTED_CHARACTERS_PER_TOKEN = 16
# A request joins others only if each could then write this share of the context, so that it is not put back at once.
_HEADROOM_SHARE = 1 / 64


@dataclass(eq=False)
class Ticket:
    """An accepted request. Its events gather here, ending in one with the reply, unless it gets an `error`."""

    request: Request
    prepared: Prepared
    observer: Observer | None = None
    events: deque[Event] = field(default_factory=deque)
    error: LocalspecError | None = None
    cancelled: bool = False
    started: tuple[Job, ReplyWriter] | None = None

    @property
    def tokens(self) -> list[int]:
        return self.started[0].tokens if self.started else self.prepared.tokens


@dataclass(kw_only=True)
class Engine:
    target: Backend
    tokenizer: Tokenizer
    prompter: Prompter
    planner: Planner
    # Where logits depend on the batch, this gives a seeded request a planner that no timing or history affects.
    frozen_planner: Callable[[], Planner] | None = None
    draft: Backend | None = None
    draft_tokenizer: Tokenizer | None = None  # only if its ids are not the target's
    lookup: bool = True
    parallel: int = 1
    sequences: int = 1

    def __post_init__(self) -> None:
        self._model: DraftModel | None = None
        if self.draft and self.draft_tokenizer:
            self._model = BridgedModel(self.draft, self.draft_tokenizer, self.tokenizer)
        elif self.draft:
            self._model = DraftModel(self.draft, self.target.vocabulary_size)
        self._history = History()
        self._slots = Slots(self.target, self.draft, self.sequences)
        self._waiting: deque[Ticket] = deque()
        self._running: dict[Ticket, Job] = {}  # the oldest first

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def submit(self, request: Request, observer: Observer | None = None) -> Ticket:
        """Accepts the request or raises, before any work is done on it."""
        if (largest := max(request.settings.logit_bias, default=0)) >= self.target.vocabulary_size:
            raise InvalidInputError(
                f"logit_bias names token {largest}, but this model's ids end at {self.target.vocabulary_size - 1}."
            )
        self._waiting.append(Ticket(request, self.prompter.prepare(request), observer))
        return self._waiting[-1]

    def run(self, request: Request, observer: Observer | None = None) -> Reply:
        """Submits the request and steps until it is answered."""
        ticket = self.submit(request, observer)
        while self.busy:
            self.step()
        if ticket.error:
            raise ticket.error
        return next(event.reply for event in ticket.events if event.reply)

    def with_fresh_planner(self) -> "Engine":
        """Another engine on the same models, which keeps the measured costs. The two must take turns."""
        return replace(self, planner=Planner(self.planner.target, self.planner.model))

    def forget(self) -> None:
        """Empties the prompt cache."""
        self._slots.clear_idle()

    def step(self) -> None:
        """Runs one round of every request that has its turn."""
        try:
            self._schedule()
            if self._running:
                run_round(self.target, list(self._running.values()))
        except BaseException as error:
            # Half a round cannot be resumed. The next request rewinds the caches for itself.
            for ticket in list(self._running):
                ticket.error = error if isinstance(error, LocalspecError) else LocalspecError("Interrupted.")
                self._stop(ticket)
            if not isinstance(error, LocalspecError):
                raise
        for ticket in [ticket for ticket, job in self._running.items() if job.finished]:
            self._finish(ticket)

    def _schedule(self) -> None:
        for ticket in [ticket for ticket in self._running if ticket.cancelled]:
            self._stop(ticket)
        # The newest gives way when the cache is full. It keeps its text, and reads again what it loses.
        while self._cells_in_use() > self.target.context_size:
            self._waiting.appendleft(next(reversed(self._running)))
            self._stop(self._waiting[0])
        while self._waiting and (self._waiting[0].cancelled or self._may_start(self._waiting[0])):
            if not (ticket := self._waiting.popleft()).cancelled:
                self._start(ticket)
        if self._running:
            self._slots.make_room(self._cells_in_use() + MAX_DRAFT_TOKENS * len(self._running))

    def _cells_in_use(self) -> int:
        return sum(len(job.tokens) for job in self._running.values())

    def _may_start(self, ticket: Ticket) -> bool:
        if not self._running:
            return True
        size = self.target.context_size
        count = len(self._running) + 1
        fits = self._cells_in_use() + len(ticket.tokens) + count * _HEADROOM_SHARE * size <= size
        if not fits or count > min(self.parallel, self.target.batch_size // 2):
            return False
        # If another is reading the same long start, it is quicker to wait and copy that.
        unread = (shared_prefix(job.tokens, ticket.tokens) - job.cached for job in self._running.values())
        return max(unread) <= self.target.batch_size // 4 and not any(map(self._runs_alone, (ticket, *self._running)))

    def _runs_alone(self, ticket: Ticket) -> bool:
        """To repeat, such a request must be cut into the same batches each time, its prompt too."""
        return bool(self.frozen_planner) and ticket.request.settings.seed is not None

    def _start(self, ticket: Ticket) -> None:
        if self._runs_alone(ticket):
            self.forget()
        job, writer = ticket.started or self._new_job(ticket)
        job.sequence = self._slots.take(job.tokens)
        self._running[ticket] = job
        job.cached = self.target.rewind(job.sequence, job.tokens)
        if self._model:
            self._model.unread(job, ())  # which drops what its cache holds of another text
        if not ticket.started:
            ticket.started = (job, writer)
            writer.cached_tokens = job.cached

    def _stop(self, ticket: Ticket) -> None:
        self._slots.release(self._running.pop(ticket).sequence)

    def _finish(self, ticket: Ticket) -> None:
        assert ticket.started
        job, writer = ticket.started
        self._stop(ticket)
        if job.error:
            ticket.error = job.error
            return
        writer.finish(job)
        if self.lookup and ticket.request.settings.lookup_history:
            self._history.add(job.tokens[len(ticket.prepared.tokens) :])

    def _new_job(self, ticket: Ticket) -> tuple[Job, ReplyWriter]:
        settings = ticket.request.settings
        prompt = ticket.prepared.tokens
        planner = self.frozen_planner() if self.frozen_planner and self._runs_alone(ticket) else self.planner
        # A lossy rule could let another request's text into this one's.
        uses_history = settings.lookup_history and not settings.is_lossy and planner is self.planner
        forced = None if settings.draft_tokens == "auto" else settings.draft_tokens
        lookup = self._lookup(settings, self._history if uses_history else None)
        room = self.target.context_size - len(prompt)
        writer = ReplyWriter(self.tokenizer, ticket.prepared, settings, ticket.events)
        job = Job(
            sequence=0,
            tokens=list(prompt),
            cached=0,
            remaining=min(settings.max_tokens or room, room),
            sampler=Sampler(settings, prompt, ticket.prepared.constraint, ticket.request.choice),
            rule=RULES["exact" if settings.is_lossy else settings.accept],
            relaxation=Relaxation(settings, self.tokenizer.is_end) if settings.is_lossy else None,
            drafter=CombinedDrafter(lookup, self._model, forced, self.tokenizer.is_end),
            planner=planner,
            write=writer.write,
            observer=ticket.observer,
        )
        return job, writer

    def _lookup(self, settings: Settings, history: History | None) -> Lookup | None:
        if not (self.lookup or settings.prediction):
            return None
        # What no reply could reach is left out, which can only cost speed.
        text = settings.prediction[: _PREDICTED_CHARACTERS_PER_TOKEN * self.target.context_size]
        return Lookup(history, self.tokenizer.tokenize(text, is_prompt=False) if text else (), self.lookup)
