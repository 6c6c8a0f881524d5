"""Drafts with a small model that shares the target's tokens."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from localspec.contracts.backend import Backend, Logits
from localspec.drafters import correction
from localspec.drafters.candidates import candidates_from
from localspec.drafters.gate import Gate
from localspec.drafters.runner import Query, Runner
from localspec.speculation.drafter import Drafter, Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate


@dataclass
class _State:
    gate: Gate = field(default_factory=Gate)
    own_logits: correction.OwnLogits = field(default_factory=correction.OwnLogits)


class ModelDrafter(Drafter[_State]):
    name = "the draft model"
    runs_a_model = True

    def __init__(
        self,
        backend: Backend,
        target_vocabulary: int,
        clock: Callable[[], float] = time.perf_counter,
        correction_weight: float = correction.WEIGHT,
    ) -> None:
        self.cache = backend
        self.correction_weight = correction_weight
        self._runner = Runner(backend, clock)
        # Either vocabulary may be padded, and neither model may see an id beyond its own.
        self._shared_vocabulary = min(backend.vocabulary_size, target_vocabulary)
        self._is_shorter = backend.vocabulary_size < target_vocabulary

    def prepare(self, request: RequestState) -> _State:
        return _State()

    def propose(self, tips: Sequence[Tip]) -> list[list[Candidate]]:
        proposals: list[list[Candidate]] = [[] for _ in tips]
        queries = {index: query for index, tip in enumerate(tips) if (query := self._query(tip, len(tips)))}
        if queries:
            for index, rows in zip(queries, self._runner.run(list(queries.values())), strict=True):
                if rows is not None:
                    proposals[index] = self._candidates(tips[index], rows[:, : self._shared_vocabulary])
        return proposals

    def _query(self, tip: Tip, sharers: int) -> Query | None:
        request = tip.request
        state = self.state_of(request)
        tokens = request.text_tokens + tip.path
        if self._is_shorter:
            tokens = [token if token < self._shared_vocabulary else 0 for token in tokens]
        if not self._runner.admit(tip, tokens, state.gate, sharers):
            return None
        lacks_last_logits = not tip.path and state.own_logits.for_last(request.tokens) is None
        return Query(request, tokens, 2 if lacks_last_logits else 1, len(tip.path))

    def _candidates(self, tip: Tip, rows: Logits) -> list[Candidate]:
        request = tip.request
        own_logits = self.state_of(request).own_logits
        shift = None
        if not tip.path and request.last_logits is not None:
            own = rows[0] if len(rows) == 2 else own_logits.for_last(request.tokens)
            if own is not None:
                shift = partial(correction.shift, self.correction_weight, request.last_logits, own)
        candidates = candidates_from(tip, rows[-1], shift)
        own_logits.note(request.tokens, tip.path, rows[-1])  # which overwrites those of the last draft
        if candidates:
            request.planner.note_model_candidate(candidates[0])
        return candidates
