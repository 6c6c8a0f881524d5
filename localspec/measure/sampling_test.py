"""Tests whether sampled tokens follow the target's probabilities.

We bet on each token before it is drawn: that it is the target's likeliest more, or less, often than the target says;
the same for the tokens that the draft favours more than the target does; and that it leans towards the draft just as
it would if a rejected token were replaced from the wrong distribution. If tokens follow the target, every bet is fair.
So by Ville's inequality the probability that the mean of our winnings ever reaches 1 / FALSE_ALARM_RATE is at most
FALSE_ALARM_RATE, however the positions depend on one another.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from localspec.speculation.accept import aligned
from localspec.speculation.verify import VerifiedToken

FALSE_ALARM_RATE = 0.001
_TILTS = np.array([-1, -0.4, 0.25, 0.5, 1, 2])  # in log odds


@dataclass
class Tally:
    positions: int = 0
    observed: int = 0
    expected: float = 0
    log_winnings: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(_TILTS)))

    def add(self, probability: float, has_happened: bool) -> None:
        self.positions += 1
        self.observed += has_happened
        self.expected += probability
        self.log_winnings += _TILTS * has_happened - np.log1p(probability * np.expm1(_TILTS))


class SamplingTest:
    """An `Observer`."""

    def __init__(self) -> None:
        self.likeliest = Tally()
        self.favoured = Tally()
        self._log_leaning = 0.0
        self.log_evidence: list[float] = []  # after each token

    @property
    def has_failed(self) -> bool:
        return max(self.log_evidence, default=0) >= -math.log(FALSE_ALARM_RATE)

    def __call__(self, verified: VerifiedToken) -> None:
        token, _, candidate, _, target = verified
        best = target.probabilities.argmax()
        self.likeliest.add(float(target.probabilities[best]), bool(token == target.tokens[best]))
        if candidate:
            proposal = aligned(candidate.proposal, target)
            is_favoured = proposal > target.probabilities
            kept = np.minimum(proposal, target.probabilities)
            if probability := target.probability_of(token):
                self._log_leaning += math.log(
                    kept[target.tokens == token].sum() / probability + max(1 - kept.sum(), 1e-300)
                )
            # A token that the target cannot sample counts as favoured: it can only have come from the draft.
            has_happened = token not in target.tokens[~is_favoured]
            self.favoured.add(float(target.probabilities[is_favoured].sum()), has_happened)
        winnings = np.concatenate([self.likeliest.log_winnings, self.favoured.log_winnings, [self._log_leaning]])
        self.log_evidence.append(float(np.logaddexp.reduce(winnings)) - math.log(len(winnings)))
