"""Estimates with their 95% intervals."""

import math
import statistics
from collections.abc import Sequence
from typing import TypedDict

Z = 1.96
# Student's t for 1 to 4 degrees of freedom. Past these a series is within 2%.
_T = (12.71, 4.30, 3.18, 2.78)


class Estimate(TypedDict):
    """With too few samples there is no interval, or no value."""

    value: float | None
    low: float | None
    high: float | None


def around(value: float | None, margin: float | None) -> Estimate:
    if value is None or margin is None:
        return Estimate(value=value, low=None, high=None)
    return Estimate(value=value, low=value - margin, high=value + margin)


def mean(samples: Sequence[float]) -> Estimate:
    if len(samples) < 2:
        return around(samples[0] if samples else None, None)
    freedom = len(samples) - 1
    t = _T[freedom - 1] if freedom <= len(_T) else Z + 2.37 / freedom + 2.82 / freedom**2
    return around(statistics.fmean(samples), t * statistics.stdev(samples) / math.sqrt(len(samples)))


def share(hits: int, tries: int) -> Estimate:
    """Wilson's interval."""
    if not tries:
        return around(None, None)
    centre = (hits + Z**2 / 2) / (tries + Z**2)
    margin = Z * math.sqrt(hits * (tries - hits) / tries + Z**2 / 4) / (tries + Z**2)
    return Estimate(value=hits / tries, low=max(centre - margin, 0), high=min(centre + margin, 1))
