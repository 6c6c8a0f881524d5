"""Grows one request's draft tree, for as long as the planner expects another token to pay.

The trunk grows a token at a time, by the best candidate. The others may then join as its siblings, in the places of
the batch that cost less than they are likely to bring. They take no drafting, as the drafters ranked them anyway.
"""

from collections.abc import Sequence
from operator import itemgetter

from localspec.contracts.backend import ROOT
from localspec.speculation.drafter import Tip
from localspec.speculation.request_state import RequestState
from localspec.speculation.tree import Candidate, DraftTree


class Growth:
    def __init__(self, request: RequestState, max_tokens: int, max_branches: int) -> None:
        self.tree = DraftTree()
        self.tip = Tip(request)
        self._request = request
        self._planner = request.planner
        self._context = len(request.tokens)
        self._node = ROOT
        self._ranked: list[Candidate] = []  # for the tip's place, the best first
        self._siblings: list[tuple[float, int, Candidate]] = []  # with their path probabilities and parents
        forced = request.settings.draft_tokens
        self._is_forced = forced != "auto"
        # The target adds a token of its own, so a draft never needs to reach the reply's limit.
        self._max_tokens = min(max_tokens, request.remaining - 1, max_tokens if forced == "auto" else forced)
        # Rejection sampling is exact only if what is sent does not depend on what was sampled.
        self._sends_every_sample = request.rule.needs_every_sample and not request.sampler.is_greedy
        self._max_branches = 0 if self._is_forced or self._sends_every_sample else max_branches

    @property
    def has_room(self) -> bool:
        return len(self.tree.tokens) < self._max_tokens

    def aim(self, width: int) -> None:
        """Readies the tip for the drafters, in a batch that has `width` tokens so far."""
        tip = self.tip
        # Likelier siblings have the first claim on a batch's cheap places.
        tip.width = width + self._siblings_above(tip.path_probability / 2)
        tip.min_sibling_probability = 1
        if self._max_branches and tip.path_probability:
            needed = self._planner.min_sibling_probability(tip.width, self._context)
            tip.min_sibling_probability = needed / tip.path_probability
        tip.rival = None
        self._ranked = []

    def consider(self, candidates: Sequence[Candidate]) -> None:
        """Takes one drafter's candidates for the tip."""
        best = candidates[0]
        rival = self.tip.rival
        constraint = self._request.sampler.constraint
        # A sampled token was drawn from the allowed ones.
        if constraint and best.drawn_from is None and not constraint.allows([*self.tip.path, best.token]):
            return
        leading = [best]
        if rival and rival.token == best.token:
            best.source = "prediction" if rival.source == "prediction" else best.source
        elif rival and not self._must_send(best):
            leading.append(self._disputed(rival, candidates))
        taken = [candidate.token for candidate in leading]
        others = [candidate for candidate in candidates[1:] if candidate.token not in taken]
        self.tree.proposed += [(self._node, candidate) for candidate in leading + others]
        if len(leading) > 1:
            leading.sort(key=self._planner.acceptance, reverse=True)
        taken += [candidate.token for candidate in others]
        self._ranked = leading + others + [candidate for candidate in self._ranked[1:] if candidate.token not in taken]
        self.tip.rival = leading[0]

    def advance(self, width: int) -> bool:
        """Adds the best candidate to the trunk if that pays, and says whether the trunk may grow on."""
        tip = self.tip
        best = tip.rival
        if not best:
            return False
        is_end = self._request.is_end
        if tip.min_sibling_probability < 1:
            for sibling in self._ranked[1:]:
                if not is_end(sibling.token):
                    probability = tip.path_probability * self._planner.acceptance(sibling)
                    self._siblings.append((probability, self._node, sibling))
        # The target's own token would end the text just as soon.
        ends_text = is_end(best.token)
        tip.path_probability *= 0 if ends_text else self._planner.acceptance(best)
        if not (self._is_forced or self._must_send(best)):
            width += self._siblings_above(tip.path_probability)
            if self._planner.gain(tip.path_probability, width, self._context) <= 0:
                return False
        self._node = self.tree.add(self._node, best)
        tip.path.append(best.token)
        return self.has_room and not (ends_text and self._request.sampler.constraint)

    def add_siblings(self, width: int) -> None:
        """Those that pay in a batch of `width`, the likeliest first."""
        self._siblings.sort(key=itemgetter(0), reverse=True)
        for probability, parent, sibling in self._siblings[: self._max_branches]:
            if not self.has_room or probability <= self._planner.min_sibling_probability(width, self._context):
                return
            self.tree.add(parent, sibling)
            width += 1

    def _disputed(self, rival: Candidate, candidates: Sequence[Candidate]) -> Candidate:
        """Another drafter's choice is evidence against the rival, so it is rated anew."""
        best = candidates[0]
        is_listed = any(candidate.token == rival.token for candidate in candidates)
        prior = self._planner.acceptance(rival) * (1 - best.prior)
        return Candidate(rival.token, rival.source, (rival.prior > 0.5, best.kind, is_listed), prior)

    def _siblings_above(self, path_probability: float) -> int:
        if not self._siblings:
            return 0
        return min(len([1 for sibling in self._siblings if sibling[0] > path_probability]), self._max_branches)

    def _must_send(self, candidate: Candidate) -> bool:
        return self._sends_every_sample and candidate.drawn_from is not None
