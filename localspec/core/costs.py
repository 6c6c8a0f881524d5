"""What an evaluation costs on this machine now, by batch width and context length."""

import copy

import numpy as np
from numpy.typing import NDArray

# The cost is linear in the width between these knots, with further terms for the context.
_KNOTS = np.array([1, 2, 3, 4, 6, 8, 16])
_SPANS = np.array([*np.diff(_KNOTS), np.inf])
_CONTEXT_UNIT = 1000

# Each further token's cost between the knots, as a share of one token's: where measuring starts from.
OUR_KERNELS = (0.05, 0.08, 0.12, 0.16, 0.18, 0.18, 0.18)
STOCK_CPU = (0.3, 0.3, 0.3, 0.3, 0.3, 0.25, 0.25)
GPU = (0.08, 0.06, 0.06, 0.06, 0.06, 0.03, 0.02)

_TIMING_NOISE = 0.08
_LOAD_DRIFT, _SHAPE_DRIFT = 0.03, 0.01
_LARGEST_SURPRISE = 0.35


class CostCurve:
    """A Kalman filter over the curve's coefficients. Load moves them all together, so it learns that fastest."""

    def __init__(self, one_token_seconds: float, slopes: tuple[float, ...], *, replays: bool = False) -> None:
        """`replays` is for a model that rewinds to a checkpoint, and so reads most accepted guesses twice."""
        self._readings = 2 if replays else 1
        self._shape = np.array([1, *slopes, 0.1, 0.03])
        self._coefficients = one_token_seconds * self._shape
        spread = one_token_seconds * np.array([0.1, *[0.08] * len(slopes), 0.1, 0.02])
        all_slopes = one_token_seconds * np.array([0, *[0.1] * len(slopes), 0, 0])
        self._covariance = np.diag(spread**2) + np.outer(all_slopes, all_slopes) + self._together(0.3)
        self._learns = True
        self._random, self._tilt = np.random.default_rng(0), 0.0

    def frozen(self, one_token_seconds: float) -> "CostCurve":
        """The starting curve, which no timing will move."""
        curve = copy.copy(self)
        curve._coefficients, curve._learns, curve._tilt = one_token_seconds * self._shape, False, 0
        return curve

    def seconds(self, width: int, context: int) -> float:
        return float(_features(width, context) @ self._coefficients)

    def marginal_seconds(self, width: int, context: int) -> float:
        """What one more token adds to a batch of `width`.

        The answer varies from round to round by as much as it is in doubt (Thompson sampling). Otherwise a wrong
        belief could keep the planner at one width, where nothing would ever correct it.
        """
        at = _KNOTS.searchsorted(width, "right")
        slope = max(self._coefficients[at] + self._tilt * self._covariance[at, at] ** 0.5, 0)
        return self._readings * float(slope + self._coefficients[-1] * context / _CONTEXT_UNIT)

    def observe(self, width: int, context: int, seconds: float) -> None:
        if not self._learns:
            return
        features, base = _features(width, context), self._coefficients[0]
        expected = features @ self._coefficients
        self._covariance += self._together(_LOAD_DRIFT) + np.diag((_SHAPE_DRIFT * base * self._shape) ** 2)
        pull = self._covariance @ features
        gain = pull / (features @ pull + (_TIMING_NOISE * expected) ** 2)
        # One stall must not bend the curve; a lasting change gets through in a few rounds.
        surprise = min(max(seconds - expected, -_LARGEST_SURPRISE * expected), 2 * _LARGEST_SURPRISE * expected)
        self._coefficients = np.maximum(self._coefficients + gain * surprise, 0)
        self._coefficients[0] = max(self._coefficients[0], base / 2)
        self._covariance -= np.outer(gain, pull)
        self._tilt = self._random.standard_normal()

    def _together(self, share: float) -> NDArray[np.float64]:
        return np.outer(self._coefficients, share**2 * self._coefficients)


def _features(width: int, context: int) -> NDArray[np.float64]:
    length = context / _CONTEXT_UNIT
    return np.array([1, *np.minimum(np.maximum(width - _KNOTS, 0), _SPANS), length, length * (width - 1)])
