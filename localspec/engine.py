"""The queue of requests, and the prompt cache between them. Private, and not safe for threads by itself."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from localspec.core.accept import RULES
from localspec.core.job import Job
from localspec.core.planner import Planner
from localspec.core.round import run_round
from localspec.core.sampling import Sampler
from localspec.core.types import Backend, Tokenizer
from localspec.drafters.bridge import BridgedModel
from localspec.drafters.combined import CombinedDrafter
from localspec.drafters.lookup import History, Lookup
from localspec.drafters.model import DraftModel
from localspec.errors import ContextOverflowError, InvalidInputError, LocalspecError
from localspec.events import Event, Reply
from localspec.request import Message, Request, Settings
from localspec.writer import ReplyWriter

# Text with more characters than this for each token of context is refused without being tokenized.
_MOST_CHARACTERS_PER_TOKEN = 64
_PREDICTED_CHARACTERS_PER_TOKEN = 16
_SEQUENCE = 0


@dataclass(eq=False)
class Ticket:
    """An accepted request. Its events gather here, ending in one with the reply, unless it gets an `error`."""

    prompt: list[int]
    settings: Settings
    events: deque[Event] = field(default_factory=deque)
    error: LocalspecError | None = None
    cancelled: bool = False


@dataclass
class _Running:
    ticket: Ticket
    job: Job
    writer: ReplyWriter
    cached_tokens: int


@dataclass(kw_only=True)
class Engine:
    target: Backend
    tokenizer: Tokenizer
    render: Callable[[list[Message]], str]
    planner: Planner
    # Where logits depend on the batch, this gives a seeded request a planner that no timing or history affects.
    frozen_planner: Callable[[], Planner] | None = None
    draft: Backend | None = None
    draft_tokenizer: Tokenizer | None = None  # only if its ids are not the target's
    lookup: bool = True
    chat_stops: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._model: DraftModel | None = None
        if self.draft and self.draft_tokenizer:
            self._model = BridgedModel(self.draft, self.draft_tokenizer, self.tokenizer)
        elif self.draft:
            self._model = DraftModel(self.draft, self.target.vocabulary_size)
        self._history = History()
        self._waiting: deque[Ticket] = deque()
        self._running: _Running | None = None

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def tokenize(self, prompt: str | list[Message]) -> list[int]:
        text = prompt if isinstance(prompt, str) else self.render(prompt)
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self.target.context_size:
            raise self._overflow(f"{len(text):,} characters")
        return self.tokenizer.tokenize(text)

    def submit(self, request: Request) -> Ticket:
        """Accepts the request or raises, before any work is done on it."""
        prompt, settings = self.tokenize(request.prompt), request.settings
        if not prompt:
            raise InvalidInputError("The prompt is empty. Give the model some text.")
        if len(prompt) >= self.target.context_size:
            raise self._overflow(f"{len(prompt):,} tokens")
        if (largest := max(settings.logit_bias, default=0)) >= self.target.vocabulary_size:
            raise InvalidInputError(
                f"logit_bias names token {largest}, but this model's ids end at {self.target.vocabulary_size - 1}."
            )
        if self.chat_stops and not isinstance(request.prompt, str):
            settings = settings.updated({"stop": [*self.chat_stops, *settings.stop]})
        self._waiting.append(Ticket(prompt, settings))
        return self._waiting[-1]

    def run(self, request: Request) -> Reply:
        """Submits the request and steps until it is answered."""
        ticket = self.submit(request)
        while self.busy:
            self.step()
        if ticket.error:
            raise ticket.error
        return next(event.reply for event in ticket.events if event.reply)

    def step(self) -> None:
        """Runs one round of the request whose turn it is."""
        if self._running and self._running.ticket.cancelled:
            self._running = None
        while not self._running and self._waiting:
            ticket = self._waiting.popleft()
            self._running = None if ticket.cancelled else self._start(ticket)
        if not (running := self._running):
            return
        try:
            run_round(self.target, [running.job])
        except BaseException as error:
            # Half a round cannot be resumed. The next request rewinds the caches for itself.
            self._running = None
            if not isinstance(error, LocalspecError):
                running.ticket.error = LocalspecError("Interrupted.")
                raise
            running.ticket.error = error
            return
        if running.job.finished:
            self._running = None
            running.writer.finish(running.job, running.cached_tokens)
            if self.lookup and running.ticket.settings.lookup_history:
                self._history.add(running.job.tokens[len(running.ticket.prompt) :])

    def _start(self, ticket: Ticket) -> _Running:
        settings, prompt = ticket.settings, ticket.prompt
        planner, history = self.planner, self._history if settings.lookup_history else None
        if self.frozen_planner and settings.seed is not None:
            # To repeat, the request must be cut into the same batches each time, its prompt too.
            planner, history = self.frozen_planner(), None
            for backend in filter(None, (self.target, self.draft)):
                backend.rewind(_SEQUENCE, ())
        forced = None if settings.draft_tokens == "auto" else settings.draft_tokens
        room = self.target.context_size - len(prompt)
        writer = ReplyWriter(self.tokenizer, settings.stop, ticket.events)
        job = Job(
            sequence=_SEQUENCE,
            tokens=list(prompt),
            cached=self.target.rewind(_SEQUENCE, prompt),
            remaining=min(settings.max_tokens or room, room),
            sampler=Sampler(settings, prompt),
            rule=RULES[settings.accept],
            drafter=CombinedDrafter(self._lookup(settings, history), self._model, forced, self.tokenizer.is_end),
            planner=planner,
            write=writer.write,
        )
        return _Running(ticket, job, writer, job.cached)

    def _lookup(self, settings: Settings, history: History | None) -> Lookup | None:
        if not (self.lookup or settings.prediction):
            return None
        # What no reply could reach is left out, which can only cost speed.
        text = settings.prediction[: _PREDICTED_CHARACTERS_PER_TOKEN * self.target.context_size]
        return Lookup(history, self.tokenizer.tokenize(text, is_prompt=False) if text else (), self.lookup)

    def _overflow(self, size: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"The prompt has {size}, which leaves no room for a reply in a context of {self.target.context_size:,} "
            "tokens. Shorten it, or raise --ctx-size."
        )
