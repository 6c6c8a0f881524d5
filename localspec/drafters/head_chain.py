"""Drafts with a head that predicts one token a pass, from the target's hidden state and then from its own."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from localspec.contracts.backend import ChunkResult, HiddenStates, Logits
from localspec.contracts.head import ChainHead, Groups, HeadChunk
from localspec.drafters import shortlist
from localspec.drafters.candidates import candidates_from, top_probability
from localspec.drafters.head import HeadDrafter, HeadState, Proposals
from localspec.speculation.drafter import Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate
from localspec.speculation.verify import AcceptedPath

# A candidate with this prior stands out so far that the head's confidence need not be worked out.
_STANDS_OUT = 0.9
_NEGLIGIBLE_MISS_RATE = 0.05
_TIMING_MEMORY = 0.8

Chunks = dict[RequestState, HeadChunk]


@dataclass
class _State(HeadState):
    # Of the draft in hand: the depth of the head's next pass, and its state after the last.
    depth: int = 0
    own_state: HiddenStates | None = None
    confidences: dict[tuple[int, ...], float] = field(default_factory=dict)  # among the shortlist, by path


class ChainDrafter(HeadDrafter[ChainHead, _State]):
    def __init__(self, head: ChainHead, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(head, clock)
        self._miss_rates = shortlist.MissRates()
        self._full_pass_seconds = 0.0

    def prepare(self, request: RequestState) -> _State:
        return _State(self._new_shortlist(request))

    def _end_step(self, paths: Sequence[AcceptedPath]) -> None:
        for path in paths:
            state = self.state_of(path.request)
            state.depth = 0
            if state.shortlist and state.confidences:
                tokens = [verified.token for verified in path.tokens]
                for depth, token in enumerate(tokens):
                    if (confidence := state.confidences.get(tuple(tokens[:depth]))) is not None:
                        self._miss_rates.note(confidence, token not in state.shortlist)
                state.confidences.clear()

    def _propose(self, tips: Sequence[Tip]) -> Proposals:
        """The head passes through every token of a draft, also those that other drafters put there without it."""
        proposals: Proposals = {}
        pending = {tip.request: tip for tip in tips if self._admit(tip, len(tips))}
        while pending:
            depth = min([self.state_of(request).depth for request in pending])
            due = {request: tip for request, tip in pending.items() if self.state_of(request).depth == depth}
            chunks = self._chunks(due, depth)
            groups = shortlist.union([self.state_of(request).shortlist for request in chunks])
            proposals |= self._score(due, chunks, depth, groups)
            for request, tip in due.items():
                # One with a long way to catch up is still at depth 0. It takes a batch of that in each step.
                if self.state_of(request).depth in (0, len(tip.path) + 1):
                    del pending[request]
        return proposals

    def _admit(self, tip: Tip, sharers: int) -> bool:
        state = self.state_of(tip.request)
        passes = len(tip.path) + 1 - state.depth
        waiting = 1 if state.depth else self._cache.waiting(tip.request)
        if not waiting or len(tip.path) >= self.head.max_tokens or (tip.path and waiting > self.head.batch_size):
            return False
        return passes > 0 and state.gate.admit(tip, waiting, sharers, passes)

    def _chunks(self, tips: dict[RequestState, Tip], depth: int) -> Chunks:
        if not depth:
            return self._cache.catch_up(tips)
        chunks = {}
        for request, tip in tips.items():
            own_state = self.state_of(request).own_state
            assert own_state is not None
            chunks[request] = self._cache.extend_draft(request, tip.path[depth - 1], own_state)
        return chunks

    def _score(self, tips: dict[RequestState, Tip], chunks: Chunks, depth: int, groups: Groups | None) -> Proposals:
        proposals = {}
        again = {}
        results = self._forward(chunks, depth, groups)
        for (request, chunk), (logits, own_state) in zip(chunks.items(), results, strict=True):
            if own_state is None:
                continue
            tip = tips[request]
            state = self.state_of(request)
            if depth == len(tip.path):
                candidates = candidates_from(tip, logits[0])
                if groups is not None and self._is_worth_a_full_pass(tip, candidates, logits[0]):
                    again[request] = chunk.last_entry
                    self.head.truncate(chunk.sequence, again[request].position)
                    continue
                proposals[request] = candidates
                if candidates:
                    request.planner.note_model_candidate(candidates[0])
            state.own_state = own_state.copy()
            state.depth = depth + 1
            state.gate.note_caught_up()
        return proposals | self._score(tips, again, depth, None) if again else proposals

    def _is_worth_a_full_pass(self, tip: Tip, candidates: Sequence[Candidate], shortlisted: Logits) -> bool:
        request = tip.request
        stands_out = request.sampler.is_greedy and candidates and candidates[0].prior > _STANDS_OUT
        confidence = 1 if stands_out else top_probability(shortlisted, int(shortlisted.argmax()))
        self.state_of(request).confidences[tuple(tip.path)] = confidence
        miss_rate = self._miss_rates.at(confidence)
        if miss_rate < _NEGLIGIBLE_MISS_RATE:
            return False
        saving = request.planner.chain_saving(tip.path_probability * miss_rate, tip.width, len(request.tokens))
        return saving > self._full_pass_seconds

    def _forward(self, chunks: Chunks, depth: int, groups: Groups | None) -> list[ChunkResult]:
        start = self._clock()
        results = self.head.forward(list(chunks.values()), depth, groups)
        seconds = self._clock() - start
        first, first_chunk = next(iter(chunks.items()))
        costs = first.planner.model
        assert costs
        if groups is None and self.state_of(first).shortlist:
            # The planner's costs are for the usual pass, which has the shortlist.
            remembered = self._full_pass_seconds or seconds
            seconds = self._full_pass_seconds = _TIMING_MEMORY * remembered + (1 - _TIMING_MEMORY) * seconds
        else:
            width = sum([len(chunk.tokens) for chunk in chunks.values()])
            costs.observe(width, first_chunk.position, seconds)
            seconds = costs.seconds(min(width, 4 * len(chunks)), first_chunk.position)
        for request, chunk in chunks.items():
            request.draft_seconds += seconds / len(chunks) if chunk.wants_logits else 0
        return results
