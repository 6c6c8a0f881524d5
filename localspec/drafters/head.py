"""Drafts with a head that predicts one token a pass, from the target's hidden state and then from its own."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from localspec.contracts.backend import ChunkResult, HiddenStates
from localspec.contracts.head import Head, HeadChunk
from localspec.drafters import shortlist
from localspec.drafters.candidates import candidates_from, top_probability
from localspec.drafters.gate import Gate
from localspec.drafters.head_cache import HeadCache
from localspec.speculation.drafter import Drafter, Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate
from localspec.speculation.verify import AcceptedPath

# A candidate with this prior stands out so far that the head's confidence need not be worked out.
_STANDS_OUT = 0.9
_NEGLIGIBLE_MISS_RATE = 0.05
_TIMING_MEMORY = 0.8


@dataclass
class _State:
    shortlist: shortlist.Shortlist | None
    gate: Gate = field(default_factory=Gate)
    next_position: int = -1  # where the target's next states must start, unless the request has moved
    sequence: int = -1
    # Of the draft in hand: how many of its tokens the head has taken in, and its state after them.
    depth: int = 0
    own_state: HiddenStates | None = None
    confidences: dict[tuple[int, ...], float] = field(default_factory=dict)  # among the shortlist, by path


class HeadDrafter(Drafter[_State]):
    name = "the draft head"
    runs_a_model = True

    def __init__(self, head: Head, target_vocabulary: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self.head = head
        self.taps = head.taps
        self.uses_a_shortlist = head.takes_a_shortlist and head.vocabulary_size >= shortlist.MIN_VOCABULARY
        self._cache = HeadCache(head)
        self._clock = clock
        self._shared_vocabulary = min(head.vocabulary_size, target_vocabulary)
        self._miss_rates = shortlist.MissRates()
        self._full_pass_seconds = 0.0

    def prepare(self, request: RequestState) -> _State:
        # A grammar may allow only tokens that the shortlist lacks, and a frozen plan may not learn when to widen it.
        uses_one = self.uses_a_shortlist and not (request.sampler.constraint or request.runs_alone)
        return _State(shortlist.Shortlist(self._shared_vocabulary, request.tokens) if uses_one else None)

    def observe(self, paths: Sequence[AcceptedPath]) -> None:
        for path in paths:
            request = path.request
            state = self.state_of(request)
            assert path.hidden is not None
            if (request.sequence, path.start) != (state.sequence, state.next_position):
                self._cache.adopt(request, path.start)
            self._cache.add(request, path.start, self.head.states_from(path.hidden))
            state.sequence = request.sequence
            state.next_position = path.start + len(path.hidden)
            state.own_state = None
            if state.shortlist and path.tokens:
                self._learn_tokens(state, state.shortlist, path)

    def _learn_tokens(self, state: _State, listed: shortlist.Shortlist, path: AcceptedPath) -> None:
        tokens = [verified.token for verified in path.tokens]
        for depth, token in enumerate(tokens):
            if (confidence := state.confidences.get(tuple(tokens[:depth]))) is not None:
                self._miss_rates.note(confidence, token not in listed)
        state.confidences.clear()
        listed.add(tokens)
        listed.add_near_choices(path.tokens[-1].logits, tokens[-1])

    def propose(self, tips: Sequence[Tip]) -> list[list[Candidate]]:
        proposals: dict[int, list[Candidate]] = {}
        try:
            chunks = self._chunks(tips)
            if chunks:
                shortlists = [self.state_of(tips[index].request).shortlist for index in chunks]
                groups = shortlist.union([each for each in shortlists if each]) if all(shortlists) else None
                proposals = self._score(tips, chunks, groups)
        except BaseException:
            self._cache.clear()  # it counts entries that were not made
            raise
        return [proposals.get(index, []) for index in range(len(tips))]

    def _chunks(self, tips: Sequence[Tip]) -> dict[int, HeadChunk]:
        """For the tips that are worth a pass. One with a long way to catch up takes a batch of it in each step."""
        chunks = {}
        room = self.head.batch_size
        busy = [tip.request.sequence for tip in tips]
        for index, tip in enumerate(tips):
            request = tip.request
            state = self.state_of(request)
            if state.own_state is None:
                is_in_step = (request.sequence, request.cached) == (state.sequence, state.next_position)
                waiting = self._cache.waiting(request) if is_in_step else 0
                # The head must pass through every token of the draft, so it joins in at the root or not at all.
                if tip.path or not waiting or not room or not state.gate.admit(tip, waiting, len(tips)):
                    continue
                count = min(waiting, room)
            elif state.depth + 1 == len(tip.path) and room and state.gate.admit(tip, 1, len(tips)):
                count = 1
            else:
                continue
            if not self._cache.make_room(count, busy):
                continue
            room -= count
            if state.own_state is None:
                chunks[index] = self._cache.catch_up(request, count)
            else:
                chunks[index] = self._cache.extend_draft(request, tip.path[-1:], state.own_state)
        return chunks

    def _score(
        self, tips: Sequence[Tip], chunks: dict[int, HeadChunk], groups: NDArray[np.int32] | None
    ) -> dict[int, list[Candidate]]:
        proposals = {}
        again = {}
        results = self._forward([tips[index] for index in chunks], list(chunks.values()), groups)
        for (index, chunk), (logits, own_state) in zip(chunks.items(), results, strict=True):
            tip = tips[index]
            state = self.state_of(tip.request)
            if not chunk.wants_logits:
                continue
            row = logits[0, : self._shared_vocabulary]
            candidates = candidates_from(tip, row)
            if groups is not None:
                stands_out = tip.request.sampler.is_greedy and candidates and candidates[0].prior > _STANDS_OUT
                confidence = 1 if stands_out else top_probability(row, int(row.argmax()))
                state.confidences[tuple(tip.path)] = confidence
                if self._is_worth_a_full_pass(tip, confidence):
                    last = chunk.position + len(chunk.tokens) - 1
                    self.head.truncate(chunk.sequence, last)
                    again[index] = HeadChunk(chunk.sequence, last, chunk.tokens[-1:], chunk.states[-1:], True)
                    continue
            assert own_state is not None
            state.own_state = own_state.copy()
            state.depth = len(tip.path)
            state.gate.note_caught_up()
            proposals[index] = candidates
            if candidates:
                tip.request.planner.note_model_candidate(candidates[0])
        return proposals | self._score(tips, again, None) if again else proposals

    def _is_worth_a_full_pass(self, tip: Tip, confidence: float) -> bool:
        miss_rate = self._miss_rates.at(confidence)
        if miss_rate < _NEGLIGIBLE_MISS_RATE:
            return False
        saving = tip.request.planner.chain_saving(tip.path_probability * miss_rate, tip.width, len(tip.request.tokens))
        return saving > self._full_pass_seconds

    def _forward(
        self, tips: Sequence[Tip], chunks: Sequence[HeadChunk], groups: NDArray[np.int32] | None
    ) -> list[ChunkResult]:
        start = self._clock()
        results = self.head.forward(chunks, groups)
        seconds = self._clock() - start
        costs = tips[0].request.planner.model
        assert costs
        if groups is None and self.state_of(tips[0].request).shortlist:
            self._full_pass_seconds = (
                _TIMING_MEMORY * (self._full_pass_seconds or seconds) + (1 - _TIMING_MEMORY) * seconds
            )
            seconds = self._full_pass_seconds
        else:
            width = sum([len(chunk.tokens) for chunk in chunks])
            costs.observe(width, chunks[0].position, seconds)
            seconds = costs.seconds(min(width, 4 * len(chunks)), chunks[0].position)
        for tip, chunk in zip(tips, chunks, strict=True):
            tip.request.draft_seconds += seconds / len(chunks) if chunk.wants_logits else 0
        return results
