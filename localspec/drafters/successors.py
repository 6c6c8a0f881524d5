"""Drafts what the target tends to write after the last token or two, where there is no model to draft with.

It weighs the prior, the successor table and lookup's candidate as one mixture. The weights were fitted to replayed
replies of two model families, and the planner calibrates the result.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter

from localspec.contracts.backend import ROOT, Logits
from localspec.drafters.prior import Prior
from localspec.drafters.successor_table import SuccessorTable
from localspec.speculation.drafter import Drafter, Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate
from localspec.speculation.verify import AcceptedPath

# Each source's weight, where the prior's is 1: the table's by the length of its context, and lookup's for its odds.
_FOR_TABLE = {1: 0.6, 2: 1.2}
_FOR_LOOKUP = 2.4
# The weight of all the tokens that no source names.
_FOR_THE_REST = 0.65
_FOR_A_REPEAT = 0.15
# A model tends to rate what it will soon write. So a token's log odds rise with its logit one position earlier.
_FOR_LOGIT = 0.12
_USUAL_GAP = 17
_WIDEST_GAP = 25
# Lookup is left alone when it is this sure.
_SURE_ENOUGH = 0.8
_MAX_CANDIDATES = 6
_PROBABILITY_STEPS = (0.03, 0.05, 0.08, 0.12, 0.18, 0.26, 0.36, 0.5, 0.65, 0.8)


class SuccessorDrafter(Drafter[SuccessorTable]):
    name = "likely successors"

    def __init__(self, prior: Prior) -> None:
        self.prior = prior
        self.learns_from_rejected = True
        self._shared_table = SuccessorTable()

    def prepare(self, request: RequestState) -> SuccessorTable | None:
        settings = request.settings
        # Most candidates are long shots, which a forced length would send and a lossy rule might admit. A request that
        # runs alone must repeat, whereas the prior grows.
        if settings.draft_tokens != "auto" or settings.is_lossy or request.runs_alone:
            return None
        return self._shared_table if settings.lookup_history else SuccessorTable()

    def propose(self, tips: Sequence[Tip]) -> list[list[Candidate]]:
        return [self._candidates(tip) for tip in tips]

    def observe(self, paths: Sequence[AcceptedPath]) -> None:
        for path in paths:
            if not path.tokens:
                continue
            table = self.state_of(path.request)
            end = len(path.request.tokens) - len(path.tokens)
            previous = path.request.tokens[max(end - 2, 0)]
            last = path.request.tokens[end - 1]
            table.learn(previous, last, path.logits[0])
            draft = path.draft
            for node, parent in enumerate(draft.parents):
                if self.learns_from_rejected or node in path.nodes:
                    before = last if parent == ROOT else draft.tokens[parent]
                    table.learn(before, draft.tokens[node], path.logits[node + 1])

    def _candidates(self, tip: Tip) -> list[Candidate]:
        request = tip.request
        rival = tip.rival
        rival_probability = request.planner.acceptance(rival) if rival else 0
        if rival_probability >= _SURE_ENOUGH:
            return []
        context = (*request.tokens[-2:], *tip.path)[-2:]
        weights = self._mixture(self.state_of(request), context)
        if not weights:
            return []
        if rival:
            odds = rival_probability / (1 - rival_probability)
            weights[rival.token] = weights.get(rival.token, 0) + _FOR_LOOKUP * odds
        if context[-1] in weights:
            weights[context[-1]] *= _FOR_A_REPEAT
        if not tip.path and request.last_logits is not None:
            _reweigh(weights, request.last_logits, context[-1])
        total = sum(weights.values()) + _FOR_THE_REST
        candidates: list[Candidate] = []
        for token, weight in sorted(weights.items(), key=itemgetter(1), reverse=True)[:_MAX_CANDIDATES]:
            probability = weight / total
            if candidates and probability < tip.min_sibling_probability / 2:
                break
            is_the_rival = bool(rival and rival.token == token)
            step = bisect_right(_PROBABILITY_STEPS, probability)
            kind = "successor", step, is_the_rival, request.sampler.is_greedy
            source = rival.source if rival and is_the_rival else "lookup"
            candidates.append(Candidate(token, source, kind, probability))
        return candidates

    def _mixture(self, table: SuccessorTable, context: tuple[int, ...]) -> dict[int, float]:
        weights = self.prior.successors(context[-1])
        for length, weight in _FOR_TABLE.items():
            if entry := table.get(context[-length:]):
                trust = weight * entry.observations / (entry.observations + 1)
                for token, probability in entry.probabilities.items():
                    weights[token] = weights.get(token, 0) + trust * probability
        return weights


def _reweigh(weights: dict[int, float], logits: Logits, chosen: int) -> None:
    """By the logits from which `chosen` was sampled."""
    top = logits.item(chosen)
    for token in weights:
        gap = top - logits.item(token)
        weights[token] *= math.exp(_FOR_LOGIT * (_USUAL_GAP - (max(gap, 0) if gap < _WIDEST_GAP else _WIDEST_GAP)))
