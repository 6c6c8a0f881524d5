"""Runs a draft model for several requests in each pass, and keeps its KV cache in step with their tokens."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from localspec.contracts.backend import Backend, Chunk, Logits, shared_prefix
from localspec.drafters.gate import Gate
from localspec.speculation.drafter import Tip
from localspec.speculation.request_state import RequestState

# Committed tokens beyond this many get a pass apart from the draft after them, so that a checkpoint falls between.
_MAX_COMMITTED_WITH_DRAFT = 8


class Query(NamedTuple):
    request: RequestState
    tokens: list[int]  # the whole text, in the draft model's own ids
    rows: int  # logits are wanted for up to this many of the last tokens
    speculative: int = 0  # how many of the last tokens are not committed


class Runner:
    def __init__(self, backend: Backend, clock: Callable[[], float] = time.perf_counter) -> None:
        self.backend = backend
        self._clock = clock

    def admit(self, tip: Tip, tokens: list[int], gate: Gate, sharers: int) -> bool:
        """Whether to draft after `tokens` now. If only a long prefill stands in the way, it runs a batch of that."""
        uncached = self.uncached(tip.request, tokens)
        if len(tokens) > self.backend.context_size or not gate.admit(tip, uncached, sharers):
            return False
        return self.catch_up(tip, tokens, uncached, gate)

    def uncached(self, request: RequestState, tokens: list[int]) -> int:
        """How many of the tokens a pass would evaluate."""
        return max(len(tokens) - shared_prefix(self.backend.cached(request.sequence), tokens), 1)

    def catch_up(self, tip: Tip, tokens: list[int], uncached: int, gate: Gate) -> bool:
        """What `admit` does once the gate has agreed."""
        if uncached <= self.backend.batch_size:
            gate.note_caught_up()
            return True
        # One batch a step, so that every stream keeps moving.
        if not tip.path:
            self.run([Query(tip.request, tokens[: len(tokens) - uncached + self.backend.batch_size], 0)])
        return False

    def run(self, queries: Sequence[Query]) -> list[Logits | None]:
        """None for a query that the cache has no room for. The logits last until the next call."""
        backend = self.backend
        starts = [backend.rewind(query.request.sequence, query.tokens) for query in queries]
        free_cells = backend.context_size - backend.used_cells()
        pending = {}
        for index, query in enumerate(queries):
            if len(query.tokens) - starts[index] <= free_cells:
                free_cells -= len(query.tokens) - starts[index]
                pending[index] = query
        answers: list[Logits | None] = [None] * len(queries)
        while pending:
            chunks = self._fill_a_batch(pending)
            rows = self._forward(list(chunks.values()), [pending[index].request for index in chunks])
            for index, chunk in chunks.items():
                if len(backend.cached(chunk.sequence)) == len(pending[index].tokens):
                    del pending[index]
            for index, logits in zip(chunks, rows, strict=True):
                answers[index] = logits.copy() if pending else logits
        return answers

    def _fill_a_batch(self, pending: dict[int, Query]) -> dict[int, Chunk]:
        chunks = {}
        room = self.backend.batch_size
        for index, (request, tokens, rows, speculative) in pending.items():
            start = len(self.backend.cached(request.sequence))
            committed = len(tokens) - speculative
            end = min(start + room, committed if committed - start > _MAX_COMMITTED_WITH_DRAFT else len(tokens))
            if end > start:
                rows = min(rows, end - start) if end == len(tokens) else 0
                chunks[index] = Chunk(request.sequence, tokens[start:end], rows, (), (), max(end - committed, 0))
                room -= end - start
        return chunks

    def _forward(self, chunks: Sequence[Chunk], requests: Sequence[RequestState]) -> list[Logits]:
        context = len(self.backend.cached(chunks[0].sequence))
        width = sum([len(chunk.tokens) for chunk in chunks])
        start = self._clock()
        results = self.backend.forward(chunks)
        seconds = self._clock() - start
        # Requests with another planner run alone.
        if costs := requests[0].planner.model:
            costs.observe(width, context, seconds)
            share = costs.seconds(min(width, 2 * len(chunks)), context) / len(chunks)
            for request, chunk in zip(requests, chunks, strict=True):
                request.draft_seconds += share if chunk.rows else 0
        return [result.logits for result in results]
