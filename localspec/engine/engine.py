"""The engine, whose `step` is the one decode loop. Plain decoding is a step with empty drafts."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from localspec.chat.prompter import Prompter
from localspec.contracts.backend import Backend, Chunk, ChunkResult
from localspec.contracts.images import without_images
from localspec.contracts.text import Tokenizer
from localspec.data.events import Event, Reply
from localspec.data.request import Request
from localspec.engine.disk_cache import DiskCache
from localspec.engine.output import EventBuilder
from localspec.engine.scheduler import Scheduler
from localspec.errors import InvalidInputError, LocalspecError
from localspec.speculation.accept import RULES
from localspec.speculation.drafter import Drafter
from localspec.speculation.planner import Planner
from localspec.speculation.relaxed import Relaxation
from localspec.speculation.request_state import Batch, RequestState
from localspec.speculation.sampling import Sampler
from localspec.speculation.speculator import Speculator
from localspec.speculation.tree import DraftTree
from localspec.speculation.verify import AcceptedPath, VerifiedToken, verify

Observer = Callable[[VerifiedToken], None]


class Output(NamedTuple):
    """What a step gave one request. Its last output has an event with the reply, or an error."""

    request: RequestState
    events: Sequence[Event] = ()
    tokens: Sequence[VerifiedToken] = ()
    error: LocalspecError | None = None


@dataclass(kw_only=True)
class Engine:
    """`prepare` and `cancel` may be called from any thread, and the rest from one at a time."""

    target: Backend
    tokenizer: Tokenizer
    prompter: Prompter
    planner: Planner
    drafters: Sequence[Drafter[Any]] = ()
    # Where logits depend on the batch, this gives a seeded request a planner that no timing or history affects.
    frozen_planner: Callable[[], Planner] | None = None
    parallel: int = 1
    sequences: int = 1
    disk_cache: DiskCache | None = None
    clock: Callable[[], float] = time.perf_counter

    def __post_init__(self) -> None:
        draft_caches = [drafter.cache for drafter in self.drafters if drafter.cache]
        self.scheduler = Scheduler(self.target, draft_caches, self.parallel, self.sequences, self.disk_cache)
        self._is_end = functools.cache(self.tokenizer.is_end)
        self._speculator = Speculator(self.drafters, self.target.vocabulary_size)
        if taps := [layer for drafter in self.drafters for layer in drafter.taps]:
            self.target.tap(taps)

    def step(self) -> list[Output]:
        """Advances each running request in one pass of the target: by a chunk of its prefill, or by a token or more."""
        batch = self.scheduler.schedule()
        if not batch.requests:
            return []
        drafts = self._speculator.propose(batch)
        try:
            results, seconds = self._forward(batch, drafts)
        except LocalspecError as error:
            return self.fail_running(error)
        paths = list(map(verify, batch.requests, drafts, results))
        for path in paths:
            self.target.commit(path.request.sequence, path.nodes)
        self._speculator.observe(batch, drafts, paths, seconds)
        return [self._output(path) for path in paths]

    def _forward(self, batch: Batch, drafts: Sequence[DraftTree]) -> tuple[list[ChunkResult], float]:
        chunks = []
        for request, length, draft in zip(batch.requests, batch.lengths, drafts, strict=True):
            tokens = request.cells[request.cached : request.cached + length]
            rows = 1 if length == request.uncached else 0
            chunks.append(Chunk(request.sequence, tokens, rows, draft.tokens, draft.parents, 0, batch.image))
        start = self.clock()
        results = self.target.forward(chunks)
        return results, self.clock() - start

    def _output(self, path: AcceptedPath) -> Output:
        request = path.request
        if request.is_finished:
            self.scheduler.remove(request)
            if not request.error:
                path.events += request.reply.finish(request)
        return Output(request, path.events, path.tokens, request.error)

    def fail_running(self, error: LocalspecError) -> list[Output]:
        """For a step that broke off, which cannot be resumed. The next request rewinds the caches for itself."""
        outputs = [Output(request, error=error) for request in self.scheduler.running]
        for output in outputs:
            self.scheduler.remove(output.request)
        return outputs

    def prepare(self, request: Request) -> RequestState:
        """Templates, tokenizes and compiles the request, or refuses it. This can be slow, so keep it off the loop."""
        settings = request.settings
        if (largest := max(settings.logit_bias, default=0)) >= self.target.vocabulary_size:
            raise InvalidInputError(
                f"logit_bias names token {largest}, but this model's ids end at {self.target.vocabulary_size - 1}."
            )
        prepared = self.prompter.prepare(request)
        sampler = Sampler(
            settings, without_images(prepared.tokens, prepared.images), prepared.constraint, request.choice
        )
        room = self.target.context_size - len(prepared.tokens)
        state = RequestState(
            settings=settings,
            tokens=list(prepared.tokens),
            images=prepared.images,
            prompt_length=len(prepared.tokens),
            remaining=min(settings.max_tokens or room, room),
            sampler=sampler,
            rule=RULES["exact" if settings.is_lossy else settings.accept],
            relaxation=Relaxation(settings, self._is_end) if settings.is_lossy else None,
            planner=self.planner,
            reply=EventBuilder(self.tokenizer, prepared, settings),
            is_end=self._is_end,
        )
        if self.frozen_planner and settings.seed is not None and not sampler.is_greedy:
            state.planner = self.frozen_planner()
            state.runs_alone = True
        self._speculator.prepare(state)
        return state

    def submit(self, request: RequestState) -> None:
        self.scheduler.add(request)

    def cancel(self, request: RequestState) -> None:
        """It gets no output from later steps."""
        request.is_cancelled = True

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def run(self, request: Request, observer: Observer | None = None) -> Reply:
        """Answers one request on an engine that has no others."""
        self.submit(self.prepare(request))
        while True:
            (output,) = self.step()
            if observer:
                for token in output.tokens:
                    observer(token)
            if output.error:
                raise output.error
            if output.events and (reply := output.events[-1].reply):
                return reply

    def variant(self, drafters: Sequence[Drafter[Any]] | None = None) -> "Engine":
        """Another engine on the same models, whose planner keeps only the measured costs. The two must take turns."""
        planner = Planner(self.planner.target, self.planner.model)
        return replace(self, planner=planner, drafters=self.drafters if drafters is None else drafters, disk_cache=None)
