"""Lossy acceptance: a candidate may stand although exact decoding would have written another token."""

from collections.abc import Callable

import numpy as np

from localspec.contracts.backend import Logits
from localspec.data.request import BANNING_BIAS, Settings, parse_accept
from localspec.speculation.sampling import softmax
from localspec.speculation.tree import Candidate

# A candidate is not admitted if it would repeat a run of this many tokens of the reply, which is how loops are closed.
_REPEAT_LENGTH = 3


class Relaxation:
    """One reply's. It sees the target's logits after penalties, bias and grammar, and ignores the temperature."""

    def __init__(self, settings: Settings, is_end: Callable[[int], bool]) -> None:
        self._name, self._limit = parse_accept(settings.accept)
        self._bias = settings.logit_bias
        self._is_end = is_end
        self._tail: tuple[int, ...] = ()
        self._runs: set[tuple[int, ...]] = set()
        self.needs_draft_logits = self._name == "divergence"
        self.admitted = 0

    def commit(self, token: int) -> None:
        self._runs.add((*self._tail, token))
        self._tail = (*self._tail, token)[1 - _REPEAT_LENGTH :]

    def admits(self, logits: Logits, candidate: Candidate, exact_token: int) -> bool:
        is_forbidden = not np.isfinite(logits[candidate.token]) or self._bias.get(candidate.token, 0) <= BANNING_BIAS
        if is_forbidden or self._is_end(exact_token) or (*self._tail, candidate.token) in self._runs:
            return False
        is_admitted = self._is_close_enough(logits, candidate)
        self.admitted += is_admitted
        return is_admitted

    def _is_close_enough(self, logits: Logits, candidate: Candidate) -> bool:
        logit = logits[candidate.token]
        if self._name == "top-k":
            # Of equal logits the lower id ranks first, as in greedy decoding.
            return bool(
                np.count_nonzero(logits > logit) + np.count_nonzero(logits[: candidate.token] == logit) < self._limit
            )
        if self._name == "lenience":
            return bool(np.exp(logit - logits.max()) >= self._limit)
        if self._name == "threshold":
            return bool(softmax(logits)[candidate.token] >= self._limit)
        if candidate.logits is None:  # only a model that shares the target's tokens has a distribution to compare
            return False
        overlap = np.minimum(softmax(logits)[: len(candidate.logits)], softmax(candidate.logits)).sum()
        return bool(1 - overlap <= self._limit)
