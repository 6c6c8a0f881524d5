"""What the drafters that run a head have in common: they follow the target's hidden states."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from localspec.contracts.head import Head
from localspec.drafters import shortlist
from localspec.drafters.gate import Gate
from localspec.drafters.head_cache import HeadCache
from localspec.speculation.drafter import Drafter, Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate
from localspec.speculation.verify import AcceptedPath


@dataclass
class HeadState:
    shortlist: shortlist.Shortlist | None
    gate: Gate = field(default_factory=Gate)


Kind = TypeVar("Kind", bound=Head)
State = TypeVar("State", bound=HeadState)
Proposals = dict[RequestState, list[Candidate]]


class HeadDrafter(Drafter[State], Generic[Kind, State]):
    name = "the draft head"
    runs_a_model = True

    def __init__(self, head: Kind, clock: Callable[[], float] = time.perf_counter) -> None:
        self.head = head
        self.taps = head.taps
        self.uses_a_shortlist = head.takes_a_shortlist and head.vocabulary_size >= shortlist.MIN_VOCABULARY
        self._cache = HeadCache(head)
        self._clock = clock

    def propose(self, tips: Sequence[Tip]) -> list[list[Candidate]]:
        try:
            proposals = self._propose(tips)
        except BaseException:
            self._cache.clear()  # it counts entries that were not made
            raise
        return [proposals.get(tip.request, []) for tip in tips]

    def observe(self, paths: Sequence[AcceptedPath]) -> None:
        observed = []
        for path in paths:
            assert path.hidden is not None
            observed.append((path.request, path.start, self.head.states_from(path.hidden)))
        try:
            self._cache.add(observed)
            self._end_step(paths)
        except BaseException:
            self._cache.clear()
            raise
        for path in paths:
            if path.tokens and (listed := self.state_of(path.request).shortlist):
                listed.learn([verified.token for verified in path.tokens], path.tokens[-1].logits)

    @abstractmethod
    def _propose(self, tips: Sequence[Tip]) -> Proposals: ...

    @abstractmethod
    def _end_step(self, paths: Sequence[AcceptedPath]) -> None:
        """The cache has the step's states by now, and the shortlists do not yet have its tokens."""

    def _new_shortlist(self, request: RequestState) -> shortlist.Shortlist | None:
        # A grammar may allow only tokens that the shortlist lacks, and a frozen plan may not learn when to widen it.
        uses_one = self.uses_a_shortlist and not (request.sampler.constraint or request.runs_alone)
        return shortlist.Shortlist(self.head.vocabulary_size, request.tokens) if uses_one else None
