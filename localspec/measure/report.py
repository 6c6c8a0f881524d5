"""A measurement's result: its data, and the tables and plots that show it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from localspec.measure.intervals import Estimate, around


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float | str | None, Estimate | float | None]]  # a text for x makes bars
    is_dashed: bool = False  # and in the colour of the series before it
    labels: Sequence[str] = ()

    def drawn(self) -> list[tuple[Any, Estimate, str]]:
        estimates = [y if isinstance(y, dict) else around(y, None) for _, y in self.points]
        points = zip((x for x, _ in self.points), estimates, self.labels or [""] * len(estimates), strict=True)
        return [(x, y, label) for x, y, label in points if x is not None and y["value"] is not None]


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]


@dataclass(frozen=True)
class Report:
    title: str
    data: dict[str, Any]
    tables: Sequence[Table]
    plots: Sequence[Plot] = field(default_factory=list)
    verdict: str = ""


def number(value: float | None, form: str = ".2f", unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def with_interval(estimate: Estimate, form: str = ".2f", unit: str = "") -> str:
    interval = "" if estimate["low"] is None else f" ({estimate['low']:{form}} to {estimate['high']:{form}})"
    return number(estimate["value"], form, unit) + interval
