"""Drafts with a head that predicts a block of tokens in one pass. The planner then takes as many of them as pay."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from localspec.contracts.head import Anchor, Block, BlockHead
from localspec.drafters import shortlist
from localspec.drafters.candidates import candidates_from
from localspec.drafters.head import HeadDrafter, HeadState, Proposals
from localspec.speculation.drafter import Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.verify import AcceptedPath

_FIRST_LENGTH = 7
_MIN_LENGTH = 3
_YIELD_MEMORY = 0.9
# A second pass for the tokens that a shortlist lacks would cost a whole block, so it is left off while it misses many.
_MAX_MISS_RATE = 0.1


@dataclass
class _State(HeadState):
    length: int = _FIRST_LENGTH  # of the next block. A longer one costs more on a CPU, so it follows what is used
    asked: int = 0  # for how many tokens, in this step
    tokens_a_block: float = 3  # accepted, if any is


class BlockDrafter(HeadDrafter[BlockHead, _State]):
    def __init__(self, head: BlockHead, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(head, clock)
        self._blocks: dict[RequestState, Block] = {}  # of the last pass, until its step ends

    def prepare(self, request: RequestState) -> _State:
        forced = request.settings.draft_tokens
        return _State(self._new_shortlist(request), length=_FIRST_LENGTH if forced == "auto" else forced)

    def _end_step(self, paths: Sequence[AcceptedPath]) -> None:
        for path in paths:
            state = self.state_of(path.request)
            if state.asked and path.request.settings.draft_tokens == "auto":
                # It grows at once if it ran out, and shrinks slowly.
                state.length = min(max(state.asked + 1, state.length - 1, _MIN_LENGTH), self.head.max_tokens)
                if accepted := min(len(path.nodes), state.asked):
                    state.tokens_a_block += (1 - _YIELD_MEMORY) * (accepted - state.tokens_a_block)
            state.asked = 0
        self._blocks = {}
        # Several layers' states take much memory, and taking them in costs little, so no more than a batch waits.
        self._take_in([path.request for path in paths], self.head.batch_size)

    def _propose(self, tips: Sequence[Tip]) -> Proposals:
        with_a_block = [tip.request for tip in tips if tip.request in self._blocks]
        joining = [tip.request for tip in tips if tip.request not in self._blocks and self._admit(tip, len(tips))]
        if joining:
            # A pass overwrites the last one's blocks, so those that are still in use are drafted again.
            self._draft([*with_a_block, *joining])
        proposals = {}
        for tip in tips:
            request = tip.request
            if request not in self._blocks:
                continue
            state = self.state_of(request)
            is_first = not state.asked
            state.asked = len(tip.path) + 1
            if (logits := self._blocks[request].logits(tip.path)) is not None:
                proposals[request] = candidates_from(tip, logits)
                if is_first and proposals[request]:
                    request.planner.note_model_candidate(proposals[request][0])
        return proposals

    def _admit(self, tip: Tip, sharers: int) -> bool:
        state = self.state_of(tip.request)
        left = min(state.length, self.head.max_tokens) - len(tip.path)
        if left <= 0 or self._cache.waiting(tip.request) is None:
            return False
        return state.gate.admit(tip, 1, sharers, 1 / min(state.tokens_a_block, left))

    def _take_in(self, requests: Sequence[RequestState], min_waiting: int = 1) -> None:
        while chunks := self._cache.catch_up(requests, min_waiting):
            self.head.take_in(list(chunks.values()))

    def _draft(self, requests: Sequence[RequestState]) -> None:
        states = [self.state_of(request) for request in requests]
        anchors = [Anchor(request.sequence, len(request.tokens) - 1, request.tokens[-1]) for request in requests]
        lists = [state.shortlist for state in states]
        groups = shortlist.union([each if each and each.miss_rate < _MAX_MISS_RATE else None for each in lists])
        self._blocks = {}
        start = self._clock()
        self._take_in(requests)
        blocks = self.head.draft(anchors, max([state.length for state in states]), groups)
        seconds = self._clock() - start
        self._blocks = dict(zip(requests, blocks, strict=True))
        # To the planner, a pass is as wide as it has blocks.
        costs = requests[0].planner.model
        assert costs
        costs.observe(len(anchors), anchors[0].position, seconds)
        for request, state in zip(requests, states, strict=True):
            request.draft_seconds += costs.seconds(len(anchors), anchors[0].position) / len(anchors)
            state.gate.note_caught_up()
