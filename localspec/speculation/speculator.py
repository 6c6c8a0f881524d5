"""Builds a batch's drafts from all the drafters, and keeps their failures away from the replies."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from localspec.speculation.drafter import Drafter
from localspec.speculation.growth import Growth
from localspec.speculation.request_state import Batch, RequestState
from localspec.speculation.tree import DraftTree
from localspec.speculation.verify import AcceptedPath

log = logging.getLogger("localspec")


class Speculator:
    """Drafters are asked in order, so the cheap ones come first, and a dear one sees whether it is needed."""

    def __init__(self, drafters: Sequence[Drafter[Any]], vocabulary_size: int) -> None:
        self._drafters = drafters
        self._vocabulary_size = vocabulary_size
        self._reported: set[Drafter[Any]] = set()

    def prepare(self, request: RequestState) -> None:
        for drafter in self._drafters if request.settings.draft_tokens != 0 else ():
            try:
                if (state := drafter.prepare(request)) is not None:
                    request.drafters[drafter] = state
            except Exception as error:
                self._drop(drafter, [request], error)

    def propose(self, batch: Batch) -> list[DraftTree]:
        """A tree for each request. All trees grow a level at a time, so a draft model takes one pass for each level."""
        growths = {
            request: Growth(request, batch.max_draft_tokens, batch.max_branches)
            for request in batch.decoding
            if request.drafters
        }
        width = sum(batch.lengths)
        growing = [growth for growth in growths.values() if growth.has_room]
        while growing:
            for growth in growing:
                growth.aim(width)
            for drafter in self._drafters:
                self._ask(drafter, growing)
            still_growing = []
            for growth in growing:
                size = len(growth.tree.tokens)
                if growth.advance(width):
                    still_growing.append(growth)
                width += len(growth.tree.tokens) - size
            growing = still_growing
        for request, growth in growths.items():
            growth.add_siblings(width)
            for candidate in growth.tree.candidates:
                request.drafted[candidate.source] += 1
        return [growths[request].tree if request in growths else DraftTree() for request in batch.requests]

    def observe(self, batch: Batch, drafts: Sequence[DraftTree], paths: Sequence[AcceptedPath], seconds: float) -> None:
        """The planners and the drafters learn from a step whose pass of the target took `seconds`."""
        draft_width = sum([len(draft.tokens) for draft in drafts])
        context = max([path.start for path in paths])
        # An image's pass includes the projector's, which says nothing of the target's costs.
        for costs in {request.planner.target for request in batch.requests if not batch.image}:
            costs.observe(sum(batch.lengths) + draft_width, context, seconds)
        decoding = max(len(batch.decoding), 1)
        for draft, path in zip(drafts, paths, strict=True):
            request = path.request
            if path.tokens:
                request.planner.note_outcomes(draft, path.nodes, [verified.token for verified in path.tokens])
                cost = request.planner.step_seconds(decoding + draft_width, len(draft.tokens), path.start, decoding)
                request.planner.note_pace(len(path.tokens), cost + request.draft_seconds, path.start)
                request.draft_seconds = 0
        for drafter in self._drafters:
            if own := [path for path in paths if drafter in path.request.drafters]:
                try:
                    drafter.observe(own)
                except Exception as error:
                    self._drop(drafter, [path.request for path in own], error)

    def _ask(self, drafter: Drafter[Any], growing: Sequence[Growth]) -> None:
        asking = [
            growth
            for growth in growing
            if drafter in growth.tip.request.drafters and not (growth.tip.rival and growth.tip.rival.prior == 1)
        ]
        if not asking:
            return
        try:
            for growth, candidates in zip(asking, drafter.propose([growth.tip for growth in asking]), strict=True):
                for candidate in candidates:
                    if type(candidate.token) is not int or not 0 <= candidate.token < self._vocabulary_size:
                        raise ValueError(f"it proposed {candidate.token!r}, which is not one of the model's tokens")
                if candidates:
                    growth.consider(candidates)
        except Exception as error:
            self._drop(drafter, [growth.tip.request for growth in asking], error)

    def _drop(self, drafter: Drafter[Any], requests: Iterable[RequestState], error: Exception) -> None:
        for request in requests:
            request.drafters.pop(drafter, None)
        if drafter not in self._reported:
            self._reported.add(drafter)
            log.warning("Drafting by %s failed, which costs only speed: %s", drafter.name, str(error) or repr(error))
