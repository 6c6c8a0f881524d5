"""Speed against quality for the lossy rules."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from localspec.data.events import Reply
from localspec.data.request import Settings
from localspec.engine.engine import Engine
from localspec.errors import InvalidInputError
from localspec.measure import intervals, sums
from localspec.measure.prompts import Prompt
from localspec.measure.report import Plot, Report, Series, Table, number, with_interval
from localspec.measure.runs import (
    REPLY_TOKENS,
    has_a_draft_model,
    has_lookup,
    ratio,
    run_cold,
    speed_of,
    turns,
)
from localspec.speculation.sampling import log_softmax
from localspec.speculation.verify import VerifiedToken

RULES = (
    "exact", "top-k:2", "top-k:5", "threshold:0.3", "threshold:0.05", "lenience:0.5", "lenience:0.1", "divergence:0.2",
    "divergence:0.5",
)  # fmt: skip
_STRETCHES = 4
_REPEAT_LENGTH = 4
_ANSWER_TOKENS = 128


@dataclass
class _Cell:
    replies: list[Reply] = field(default_factory=list)
    logprobs: list[list[float]] = field(default_factory=list)
    right_answers: list[bool] = field(default_factory=list)

    def observe(self, verified: VerifiedToken) -> None:
        self.logprobs[-1].append(float(log_softmax(verified.logits)[verified.token]))


def sweep(engine: Engine, settings: Settings, prompts: Sequence[Prompt], seconds: float) -> Report:
    if settings.draft_tokens == 0 or not (has_a_draft_model(engine) or has_lookup(engine)):
        raise InvalidInputError(
            "Without drafts every rule is exact. Leave --draft-tokens above 0, and lookup or a draft on."
        )
    cells = {rule: _Cell() for rule in (*RULES, settings.accept)}
    # A planner learns how often drafts are accepted, which is just what the rules change.
    engines = {rule: engine.variant() for rule in cells}
    length = settings.max_tokens or REPLY_TOKENS
    for turn, rule in turns(seconds, 2, list(cells)):
        cell = cells[rule]
        its_settings = settings.updated({"accept": rule})
        cell.logprobs.append([])
        cell.replies.append(run_cold(engines[rule], prompts[turn % len(prompts)], its_settings, turn, cell.observe))
        question, answer = sums.question(turn)
        reply = run_cold(engines[rule], question, its_settings.updated({"max_tokens": _ANSWER_TOKENS}), turn)
        cell.right_answers.append(sums.is_right(reply.text, answer))
    stretch = -(-length // _STRETCHES)
    rows = [{"rule": rule, **_result(cell, cells["exact"], stretch)} for rule, cell in cells.items()]
    data = {"replies": len(cells["exact"].replies), "stretch_tokens": stretch, "rows": rows}
    return Report("Lossy rules", data, _tables(data), _plots(data), _verdict(data))


def _verdict(data: dict[str, Any]) -> str:
    """It names a rule only if it relaxed a token, and the whole interval of its speed lies above exact's."""
    exact, *others = data["rows"]
    faster = [row for row in others if row["relaxed_share"] and (row["speed_over_exact"]["low"] or 0) > 1]
    if not faster:
        return "No rule was clearly faster than exact, the default, so keep that. More --seconds tell smaller gains."
    best = max(faster, key=lambda row: row["speed_over_exact"]["value"])
    return (
        f"The fastest rule was {best['rule']}, at {best['speed_over_exact']['value']:.2f}x the speed of exact. "
        f"{best['relaxed_share']:.0%} of its tokens were not the model's choice, and it got "
        f"{best['accuracy']['value']:.0%} of the sums right, against {exact['accuracy']['value']:.0%}. Keep exact, the "
        "default, unless you can accept that; --accept RULE chooses another."
    )


def _result(cell: _Cell, exact: _Cell, stretch: int) -> dict[str, Any]:
    """Each reply is compared with exact decoding's to the same prompt, since prompts differ more than rules do."""

    def change(start: int, end: int | None) -> intervals.Estimate:
        pairs = [
            (ours[start:end], theirs[start:end]) for ours, theirs in zip(cell.logprobs, exact.logprobs, strict=True)
        ]
        return intervals.mean(
            [statistics.fmean(ours) - statistics.fmean(theirs) for ours, theirs in pairs if ours and theirs]
        )

    speed_ups = [
        ratio(speed_of([ours]), speed_of([theirs])) for ours, theirs in zip(cell.replies, exact.replies, strict=True)
    ]
    usages = [reply.usage for reply in cell.replies]
    return {
        "tokens_per_second": speed_of(cell.replies),
        "speed_over_exact": intervals.mean([speed_up for speed_up in speed_ups if speed_up]),
        "relaxed_share": sum(usage.relaxed_tokens for usage in usages)
        / sum(usage.completion_tokens for usage in usages),
        "logprob": intervals.mean([statistics.fmean(logprobs) for logprobs in cell.logprobs]),
        "logprob_change": change(0, None),
        "drift": [change(at * stretch, (at + 1) * stretch) for at in range(_STRETCHES)],
        "repetition": intervals.mean([_repetition(reply.tokens) for reply in cell.replies]),
        "accuracy": intervals.share(sum(cell.right_answers), len(cell.right_answers)),
    }


def _repetition(tokens: Sequence[int]) -> float:
    runs = [tuple(tokens[at : at + _REPEAT_LENGTH]) for at in range(len(tokens) - _REPEAT_LENGTH + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0


def _tables(data: dict[str, Any]) -> list[Table]:
    stretch = data["stretch_tokens"]
    rows = data["rows"]
    quality = [
        [
            *(row["rule"], with_interval(row["speed_over_exact"], unit="x"), number(row["relaxed_share"], ".0%")),
            *(
                with_interval(row["logprob"]),
                with_interval(row["repetition"], ".0%"),
                with_interval(row["accuracy"], ".0%"),
            ),
        ]
        for row in rows
    ]
    note = (
        "Every rule but exact also keeps drafted tokens that the model did not choose; Relaxed is their share. "
        "Log-probability is how likely the model finds each token of the text: lower is worse. Repetition is the share "
        f"of {_REPEAT_LENGTH}-token runs that came before. From {data['replies']} replies and as many sums for each "
        "rule, with 95% intervals."
    )
    drift = [[row["rule"], *(with_interval(change, "+.2f") for change in row["drift"])] for row in rows[1:]]
    stretches = [f"Tokens {at * stretch + 1} to {(at + 1) * stretch}" for at in range(_STRETCHES)]
    return [
        Table(
            "Speed and quality",
            ["Rule", "Speed over exact", "Relaxed", "Log-probability", "Repetition", "Sums right"],
            quality,
            note,
        ),
        Table(
            "Log-probability less exact decoding's",
            ["Rule", *stretches],
            drift,
            "Below 0 the text is less likely than exact's. If one error led to more, it would fall from left to right.",
        ),
    ]


def _plots(data: dict[str, Any]) -> list[Plot]:
    def against_speed(key: str) -> list[Series]:
        families: dict[str, list[dict[str, Any]]] = {}
        for row in data["rows"]:
            families.setdefault(row["rule"].partition(":")[0], []).append(row)
        return [
            Series(
                name,
                [(row["speed_over_exact"]["value"], row[key]) for row in rows],
                labels=[row["rule"].partition(":")[2] for row in rows],
            )
            for name, rows in families.items()
        ]

    middles = [(at + 0.5) * data["stretch_tokens"] for at in range(_STRETCHES)]
    drifts = [Series(row["rule"], list(zip(middles, row["drift"], strict=True))) for row in data["rows"][1:]]
    speed = "speed over exact"
    change = "log-probability of a token, less exact's"
    return [
        Plot("What speed costs", speed, change, against_speed("logprob_change")),
        Plot("Does the error cascade?", "position in the reply", change, drifts),
        Plot("Repetition", speed, "share of runs that came before", against_speed("repetition")),
        Plot("Sums answered right", speed, "share", against_speed("accuracy")),
    ]
