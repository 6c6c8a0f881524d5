"""Decides how far to draft.

Tokens have been arriving at some pace, so a token is worth that many seconds. A draft token is sent if its path
probability, times that worth, exceeds what it adds to the verification.
"""

import statistics
from collections import deque
from collections.abc import Hashable, Sequence

from localspec.contracts.backend import ROOT
from localspec.data.request import MAX_DRAFT_TOKENS
from localspec.speculation.costs import CostCurve
from localspec.speculation.tree import Candidate, DraftTree

_PRIOR_WEIGHT = 8
_SURE = 0.9
_ACCEPTANCE_MEMORY = 0.99
_PACE_MEMORY = 0.92
# What is assumed of a draft model's acceptance probabilities before it has drafted.
_FIRST_PROBABILITIES = (0.3, 0.5, 0.8, 0.95)
_RECENT_PROBABILITIES = 48
# Where siblings can be sent, a pass of the draft model brings those too.
_WORTH_OF_A_PASS = 1.25
# The share of the time spent on probing a draft model that seems not to pay.
_PROBE_SHARE = 0.01
# A sibling with a lower path probability would not repay the Python that handles it.
_MIN_SIBLING_PROBABILITY = 0.02
_NO_OUTCOMES = (0.0, 0.0)


class Planner:
    """`target` and `model` are the costs of a pass of the target and of the draft model."""

    def __init__(self, target: CostCurve, model: CostCurve | None = None) -> None:
        self.target = target
        self.model = model
        self._outcomes: dict[Hashable, tuple[float, float]] = {}  # by kind: decaying counts of accepted, and of all
        self._model_probabilities = deque(_FIRST_PROBABILITIES, maxlen=_RECENT_PROBABILITIES)
        self._recent_seconds = 0.0
        self._recent_tokens = 0.0
        self._token_seconds = target.seconds(1, 0)
        self._probing_seconds = 0.0  # saved up since the draft model last ran

    def acceptance(self, candidate: Candidate) -> float:
        """The probability that it is accepted, if its parent is."""
        accepted, tried = self._outcomes.get(candidate.kind, _NO_OUTCOMES)
        prior = candidate.prior
        weight: float = _PRIOR_WEIGHT
        # A drafter that is sure, and yet wrong most of the time, loses the benefit of its prior.
        if prior > _SURE and 2 * accepted < tried - 1:
            weight /= 1 + (tried * prior - accepted) ** 2
        return (accepted + weight * prior) / (tried + weight)

    def gain(self, path_probability: float, width: int, context: int) -> float:
        """The seconds that one more draft token is expected to save, in a batch of `width`."""
        return path_probability * self._token_seconds - self.target.marginal_seconds(width, context)

    def min_sibling_probability(self, width: int, context: int) -> float:
        """The path probability from which a sibling pays, in a batch of `width`."""
        added = self.target.marginal_seconds(width, context)
        return max(added / self._token_seconds, _MIN_SIBLING_PROBABILITY) if self._is_cheap(added) else 1

    def _is_cheap(self, added_seconds: float) -> bool:
        """Whether a place in the batch can repay a sibling, which is accepted half of the time at most."""
        return 2 * added_seconds < self._token_seconds

    def model_saving(self, path_probability: float, width: int, context: int, rival_probability: float) -> float:
        """The seconds that a token from the draft model saves on average, over the best that can be done without it."""
        floor = self.target.marginal_seconds(width, context)
        has_siblings = self._is_cheap(floor) and not self.target.is_recurrent
        worth = path_probability * self._token_seconds * (_WORTH_OF_A_PASS if has_siblings else 1)
        if rival_probability:
            floor = max(worth * rival_probability, floor)
        gains = [gain for probability in self._model_probabilities if (gain := worth * probability - floor) > 0]
        return sum(gains) / len(self._model_probabilities)

    def chain_saving(self, path_probability: float, width: int, context: int) -> float:
        """The seconds saved by a typical token from the draft model, and by those that it lets the model add."""
        assert self.model
        typical = statistics.median(self._model_probabilities)
        saving = self.gain(path_probability * typical, width, context)
        for depth in range(1, MAX_DRAFT_TOKENS):
            more = self.gain(path_probability * typical ** (depth + 1), width + depth, context)
            more -= self.model.seconds(1, context)
            if more <= 0:
                break
            saving += more
        return saving

    def can_probe(self, seconds: float) -> bool:
        """Whether there is time for a probe, which tries a draft model that seems not to pay."""
        return self._probing_seconds >= seconds

    def note_probe(self) -> None:
        self._probing_seconds = 0
        for _ in range(len(self._model_probabilities) // 2):
            self._model_probabilities.popleft()  # so that a few good probes outweigh a bad past

    def note_model_candidate(self, candidate: Candidate) -> None:
        self._model_probabilities.append(self.acceptance(candidate))
        self._probing_seconds = 0

    def note_outcomes(self, draft: DraftTree, path: Sequence[int], tokens: Sequence[int]) -> None:
        """Scores every candidate whose parent was accepted. `tokens` followed the root and each node of `path`."""
        followed = dict(zip((ROOT, *path), tokens, strict=False))
        for parent, candidate in draft.proposed:
            if parent in followed:
                accepted, tried = self._outcomes.get(candidate.kind, _NO_OUTCOMES)
                accepted = accepted * _ACCEPTANCE_MEMORY + (candidate.token == followed[parent])
                self._outcomes[candidate.kind] = accepted, tried * _ACCEPTANCE_MEMORY + 1

    def step_seconds(self, width: int, draft_tokens: int, context: int, requests: int) -> float:
        """One request's part in a pass of `width`. It is modelled, so it is smooth, and repeats for frozen curves."""
        seconds = self.target.seconds(width, context)
        if requests == 1:
            return seconds
        # A shared pass runs anyway until its last request ends, so one that gets ahead saves its share of it only if
        # another is waiting. Otherwise it saves just what its own tokens add. This is halfway between.
        own = seconds - self.target.seconds(width - 1 - draft_tokens, context)
        return (seconds / requests + own) / 2

    def note_pace(self, tokens: int, seconds: float, context: int) -> None:
        self._probing_seconds += _PROBE_SHARE * seconds
        self._recent_seconds = self._recent_seconds * _PACE_MEMORY + seconds
        self._recent_tokens = self._recent_tokens * _PACE_MEMORY + tokens
        self._token_seconds = min(self._recent_seconds / self._recent_tokens, self.target.seconds(1, context))
