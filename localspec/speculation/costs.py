"""What a pass costs on this machine now, by batch width and context length."""

import copy
import functools
import math
import random
from bisect import bisect_right
from operator import mul

import numpy as np
from numpy.typing import NDArray

# The cost is linear in the width between these knots, with further terms for the context and for a change of
# width, after which llama.cpp builds its graph again.
_KNOTS = (1, 2, 3, 4, 6, 8, 16)
_CONTEXT_UNIT = 1000
# Places among the coefficients.
_OF_CONTEXT = -3
_PER_TOKEN_OF_CONTEXT = -2
_FOR_A_CHANGE = -1

# Each further token's cost between the knots, as a share of one token's: where measuring starts from.
OUR_KERNELS = (0.05, 0.08, 0.12, 0.16, 0.18, 0.18, 0.18)
# Among the dearest measured, since a seeded request never learns better and must not lose by drafting.
STOCK_CPU = (0.65, 0.65, 0.6, 0.6, 0.6, 0.5, 0.35)
GPU = (0.08, 0.06, 0.06, 0.06, 0.06, 0.03, 0.02)

# Widening is charged to this many steps. Charged to one, a dear change would keep a narrow batch narrow for good.
_STEPS_AT_A_WIDTH = 4

_REPLAY_RISK = 0.1
_TIMING_NOISE = 0.08
_LOAD_DRIFT = 0.03
_SHAPE_DRIFT = 0.01
_MAX_SURPRISE = 0.35
# After the first timings, several are learned from at once, which takes little longer than one.
_FIRST_TIMINGS = 16
_TIMINGS_AT_ONCE = 4
_SAMPLED_EVERY = 5


def with_experts(slopes: tuple[float, ...], used_share: float, time_share: float) -> tuple[float, ...]:
    """Each further token also reads those of its experts that no other token in the batch chose.

    A token uses `used_share` of the experts, and alone it spends `time_share` of its pass on them.
    """
    return tuple(
        max(slope, time_share * (1 - used_share) ** width + slope / 2)
        for slope, width in zip(slopes, _KNOTS, strict=True)
    )


class CostCurve:
    """A Kalman filter over the curve's coefficients. Load moves them all together, so it learns that fastest.

    Questions are answered without NumPy: a step asks many, each time with caches that the weights have emptied.
    """

    def __init__(
        self,
        one_token_seconds: float,
        slopes: tuple[float, ...],
        *,
        replays_from: float = math.inf,
        samples: bool = False,
    ) -> None:
        """A batch wider than `replays_from` is rewound to a checkpoint, so most of its accepted tokens cost twice.

        `samples` is for a model with so many passes that a share of their timings is enough.
        """
        self._samples = samples
        self.replays_from = replays_from
        self.is_recurrent = math.isfinite(replays_from)
        self._shape = np.array([1, *slopes, 0.1, 0.03, 0.02])
        self._shape_drift = np.diag((_SHAPE_DRIFT * self._shape) ** 2)
        self._coefficients: list[float] = (one_token_seconds * self._shape).tolist()
        spread = one_token_seconds * np.array([0.1, *[0.08] * len(slopes), 0.1, 0.02, 0.06])
        all_slopes = one_token_seconds * np.array([0, *[0.1] * len(slopes), 0, 0, 0])
        self._covariance = np.diag(spread**2) + np.outer(all_slopes, all_slopes) + self._together(0.3)
        self._learns = True
        self._observed = 0
        self._last_width = 0
        self._pending: list[tuple[tuple[float, ...], float]] = []
        self._random = random.Random(0)
        self._tilt = 0.0

    def frozen(self, one_token_seconds: float) -> "CostCurve":
        """The starting curve, which no timing will move."""
        curve = copy.copy(self)
        curve._coefficients = (one_token_seconds * self._shape).tolist()
        curve._learns = False
        curve._tilt = 0
        curve._last_width = 0
        return curve

    def seconds(self, width: int, context: int) -> float:
        """If the batch before it had the same width."""
        coefficients = self._coefficients
        per_context = coefficients[_OF_CONTEXT] + coefficients[_PER_TOKEN_OF_CONTEXT] * (width - 1)
        return sum(map(mul, _width_features(width), coefficients), per_context * context / _CONTEXT_UNIT)

    def marginal_seconds(self, width: int, context: int) -> float:
        """What one more token adds to a batch of `width`.

        The answer varies from step to step by as much as it is in doubt (Thompson sampling). Otherwise a wrong
        belief could keep the planner at one width, where nothing would ever correct it.
        """
        at = bisect_right(_KNOTS, width)
        slope = max(self._coefficients[at] + self._tilt * math.sqrt(abs(self._covariance.item(at, at))), 0)
        slope += self._coefficients[_PER_TOKEN_OF_CONTEXT] * context / _CONTEXT_UNIT
        # The tokens on the way to the last batch's width share what that saves, and the one past it gives it up.
        to_go = self._last_width - width
        change = self._coefficients[_FOR_A_CHANGE]
        if width >= self.replays_from:
            # The first such token also risks the replay, which is a pass of its own.
            slope = 2 * slope + _REPLAY_RISK * self._coefficients[0] * (width == self.replays_from > 1)
        return slope + (-change / to_go if to_go > 0 else change / _STEPS_AT_A_WIDTH * (to_go == 0))

    def observe(self, width: int, context: int, seconds: float) -> None:
        if not self._learns:
            return
        is_a_change = width != self._last_width
        self._observed += 1
        self._last_width = width
        if self._samples and self._observed > _FIRST_TIMINGS and self._observed % _SAMPLED_EVERY:
            return
        self._tilt = self._random.gauss(0, 1)
        self._pending.append((_features(width, context, is_a_change), seconds))
        if self._observed < _FIRST_TIMINGS or len(self._pending) == _TIMINGS_AT_ONCE:
            drift = self._together(_LOAD_DRIFT) + self._coefficients[0] ** 2 * self._shape_drift
            self._covariance += len(self._pending) * drift
            for timing in self._pending:
                self._update(*timing)
            self._pending.clear()

    def _update(self, features: tuple[float, ...], seconds: float) -> None:
        base = self._coefficients[0]
        expected = sum(map(mul, features, self._coefficients))
        pull = self._covariance.dot(features)
        pulls = pull.tolist()
        doubt = sum(map(mul, features, pulls)) + (_TIMING_NOISE * expected) ** 2
        # One stall must not bend the curve; a lasting change gets through in a few steps.
        surprise = min(max(seconds - expected, -_MAX_SURPRISE * expected), 2 * _MAX_SURPRISE * expected)
        moved = [max(old + by * surprise / doubt, 0) for old, by in zip(self._coefficients, pulls, strict=True)]
        self._coefficients = [max(moved[0], base / 2), *moved[1:]]
        self._covariance -= pull[:, None] * pull * (1 / doubt)

    def _together(self, share: float) -> NDArray[np.float64]:
        drift = np.array([share * coefficient for coefficient in self._coefficients])
        return np.outer(drift, drift)


def _features(width: int, context: int, is_a_change: bool) -> tuple[float, ...]:
    length = context / _CONTEXT_UNIT
    return *_width_features(width), length, length * (width - 1), is_a_change


@functools.lru_cache(256)
def _width_features(width: int) -> tuple[float, ...]:
    """One, then how many of the tokens lie between each knot and the next."""
    return 1, *(max(min(width, end) - start, 0) for start, end in zip(_KNOTS, (*_KNOTS[1:], width), strict=True))
