"""Acceptance and speed against temperature, beside what Leviathan et al. (arXiv 2211.17192) predict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from localspec.data.events import Reply
from localspec.data.request import LOSSLESS_RULES, Settings
from localspec.engine.engine import Engine
from localspec.errors import InvalidInputError
from localspec.measure import intervals
from localspec.measure.prompts import Prompt
from localspec.measure.report import Plot, Report, Series, Table, number, with_interval
from localspec.measure.runs import (
    REPLY_TOKENS,
    TIMED_CONTEXT,
    batch_seconds,
    has_a_draft_model,
    ratio,
    run_cold,
    speed_of,
    turns,
    with_fixed_drafts,
    without_lookup,
)
from localspec.speculation.accept import overlap
from localspec.speculation.verify import VerifiedToken

TEMPERATURES = (0, 0.5, 1, 1.5, 2)
_UNTRUNCATED = {"top_k": 0, "top_p": 1, "min_p": 0}
# Plain decoding's speed does not depend on the text, so it needs fewer tokens.
_PLAIN_SHARE = 4


def samplings(settings: Settings) -> dict[tuple[float, bool], Settings]:
    """By temperature, and whether top-k, top-p and min-p are as in the settings or off."""
    return {
        (temperature, is_truncated): settings.updated(
            {"temperature": temperature} | ({} if is_truncated else _UNTRUNCATED)
        )
        for is_truncated in (True, False)
        for temperature in TEMPERATURES
    }


def sampling_name(is_truncated: bool) -> str:
    return "top-k and top-p" if is_truncated else "untruncated"


@dataclass
class _Cell:
    settings: Settings
    replies: list[Reply] = field(default_factory=list)
    overlaps: list[float] = field(default_factory=list)
    accepted: int = 0

    def observe(self, verified: VerifiedToken) -> None:
        if candidate := verified.candidate:
            self.overlaps.append(overlap(verified.distribution, candidate.proposal))
            self.accepted += verified.token == candidate.token


def sweep(engine: Engine, settings: Settings, prompts: Sequence[Prompt], seconds: float) -> Report:
    settings = with_fixed_drafts(settings)
    length = settings.draft_tokens
    if not has_a_draft_model(engine) or not isinstance(length, int) or not 0 < length < engine.target.batch_size - 1:
        raise InvalidInputError(
            "This sweep measures a draft model. Name one with --draft (`localspec pair MODEL` lists those that suit), "
            "and leave --draft-tokens above 0."
        )
    verifying = batch_seconds(engine.target, [1, length + 1])
    engine = without_lookup(engine)

    rules = LOSSLESS_RULES if settings.accept == "exact" else (settings.accept,)
    plain = {"draft_tokens": 0, "max_tokens": max((settings.max_tokens or REPLY_TOKENS) // _PLAIN_SHARE, 2)}
    cells = {
        (sampling, rule): _Cell(its.updated({"accept": rule} if rule else plain))
        for sampling, its in samplings(settings).items()
        for rule in ("", *rules)
    }
    for turn, cell in turns(seconds, 1, list(cells.values())):
        cell.replies.append(run_cold(engine, prompts[turn % len(prompts)], cell.settings, turn, cell.observe))
    assert engine.planner.model
    step = engine.planner.model.seconds(1, TIMED_CONTEXT)  # as timed during those replies
    round_cost = (length * step + verifying[length + 1]) / verifying[1]
    rows = [
        {
            "rule": rule,
            "temperature": sampling[0],
            "truncated": sampling[1],
            **_result(cell, cells[sampling, ""], length, round_cost),
        }
        for rule in rules
        for (sampling, its_rule), cell in cells.items()
        if its_rule == rule
    ]
    data = {"draft_tokens": length, "round_cost": round_cost, "rows": rows}
    return Report("Temperature", data, [_table(data)], _plots(rows), _verdict(rows))


def _verdict(rows: list[dict[str, Any]]) -> str:
    coldest, *_, hottest = (number(row["alpha"]["value"], ".0%") for row in rows[: len(TEMPERATURES)])
    return (
        f"Under {rows[0]['rule']}, with top-k and top-p as set, the model accepted {coldest} of the draft's tokens at "
        f"temperature {TEMPERATURES[0]} and {hottest} at {TEMPERATURES[-1]}. This sweep forces every draft's length; "
        "`localspec bench` without --sweep gives the speed that you get in use."
    )


def _result(cell: _Cell, plain: _Cell, length: int, round_cost: float) -> dict[str, Any]:
    tested = len(cell.overlaps)
    alpha = ratio(cell.accepted, tested)
    # Each position is a coin with a known bias, so this is how far alpha may stray from the mean of those biases.
    error = ratio(intervals.Z * math.sqrt(sum(max(bias * (1 - bias), 0) for bias in cell.overlaps)), tested)
    return {
        "tested": tested,
        "alpha": intervals.around(alpha, error),
        "overlap": ratio(sum(cell.overlaps), tested),
        "predicted_speed_up": None if alpha is None else sum(alpha**n for n in range(length + 1)) / round_cost,
        "tokens_per_second": speed_of(cell.replies),
        "speed_up": ratio(speed_of(cell.replies), speed_of(plain.replies)),
    }


def _table(data: dict[str, Any]) -> Table:
    rows = [
        [
            *(row["rule"], sampling_name(row["truncated"]), f"{row['temperature']:g}", str(row["tested"])),
            *(with_interval(row["alpha"]), number(row["overlap"])),
            *(number(row[key], unit="x") for key in ("predicted_speed_up", "speed_up")),
        ]
        for row in data["rows"]
    ]
    headings = ["Rule", "Sampling", "Temp.", "Tested", "Alpha (95%)", "Sum min(p, q)", "Predicted", "Measured"]
    note = (
        "Alpha is the share of the tested draft tokens that the model accepted. The sum is how far the two models' "
        "probabilities overlap, which alpha should equal under the rejection rule. Predicted and Measured are "
        f"speed-ups over plain decoding. The draft model alone drafts {data['draft_tokens']} tokens a step, which then "
        f"takes as long as {data['round_cost']:.2f} plain tokens."
    )
    return Table("Acceptance and speed-up by temperature", headings, rows, note)


def _plots(rows: list[dict[str, Any]]) -> list[Plot]:
    def lines(rule: str, measured: str, expected: str, name: str) -> list[Series]:
        return [
            Series(
                f"{sampling_name(is_truncated)}: {name if key == expected else 'measured'}",
                [
                    (row["temperature"], row[key])
                    for row in rows
                    if (row["rule"], row["truncated"]) == (rule, is_truncated)
                ],
                is_dashed=key == expected,
            )
            for is_truncated in (True, False)
            for key in (measured, expected)
        ]

    plots = []
    for rule in dict.fromkeys(row["rule"] for row in rows):
        plots.append(
            Plot(
                f"Acceptance under {rule}", "temperature", "alpha", lines(rule, "alpha", "overlap", "sum of min(p, q)")
            )
        )
        speeds = lines(rule, "speed_up", "predicted_speed_up", "predicted")
        plots.append(Plot(f"Speed-up under {rule}, with fixed drafts", "temperature", "over plain decoding", speeds))
    return plots
