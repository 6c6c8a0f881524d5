"""Tests whether a configuration is lossless."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from localspec.data.request import Settings
from localspec.engine.engine import Engine
from localspec.measure.comparison import Comparison, compare
from localspec.measure.prompts import Prompt
from localspec.measure.report import Plot, Report, Series, Table
from localspec.measure.runs import (
    REPLY_TOKENS,
    has_a_draft_model,
    run_cold,
    with_fixed_drafts,
    without_lookup,
)
from localspec.measure.sampling_test import FALSE_ALARM_RATE, SamplingTest

_COMPARED_PROMPTS = 5
_PLOTTED_POINTS = 200
_OUTCOMES = {
    "same": "the same",
    "rounding": "batch rounding",
    "lossy": "LOSSY",
    "faulty": "FAULT: more than rounding",
}


def audit(engine: Engine, settings: Settings, prompts: Sequence[Prompt], samples: int, is_identical: bool) -> Report:
    """`is_identical` is whether the kernels promise plain decoding's very text, so that rounding is no excuse."""
    settings = with_fixed_drafts(settings)  # the planner might choose to draft nothing, which would test nothing
    is_sampled = settings.temperature > 0 and settings.top_k != 1
    temperatures = [0, settings.temperature] if is_sampled and settings.accept != "rejection" else [0]
    runs = [(prompt, temperature) for temperature in temperatures for prompt in prompts[:_COMPARED_PROMPTS]]
    comparisons = []
    test = SamplingTest()
    length = settings.max_tokens or REPLY_TOKENS
    samples = samples if is_sampled else 0
    with tqdm(
        total=2 * length * len(runs) + samples, desc="Auditing", unit=" tokens", disable=None, leave=False
    ) as bar:
        for turn, (prompt, temperature) in enumerate(runs):
            comparisons.append(compare(engine, prompt, settings.updated({"temperature": temperature}), turn))
            bar.update(2 * length)
        # Except under rejection, the choice between lookup's token and the model's depends on the sampling noise.
        sampled = without_lookup(engine) if has_a_draft_model(engine) and settings.accept != "rejection" else engine
        for turn in range(len(runs), len(runs) + samples):
            if test.has_failed or test.likeliest.positions >= samples:
                break
            bar.update(len(run_cold(sampled, prompts[turn % len(prompts)], settings, turn, test).tokens))

    allowed = ("same",) if is_identical else ("same", "rounding")
    is_lossless = not test.has_failed and all(comparison.outcome in allowed for comparison in comparisons)
    data: dict[str, Any] = {
        "lossless": is_lossless,
        "accept": settings.accept,
        "draft_tokens": settings.draft_tokens,
        "comparisons": [{**asdict(comparison), "outcome": comparison.outcome} for comparison in comparisons],
        "sampling": _sampling(test) if samples else None,
    }
    tables = [_comparisons_table(comparisons), *([_sampling_table(data["sampling"])] if samples else [])]
    return Report("Audit", data, tables, _plots(comparisons, test), _verdict(is_lossless, comparisons, test, settings))


def _sampling(test: SamplingTest) -> dict[str, Any]:
    tallies = {"likeliest": test.likeliest, "favoured_by_draft": test.favoured}
    counts = {
        name: {key: getattr(tally, key) for key in ("positions", "observed", "expected")}
        for name, tally in tallies.items()
    }
    p_value = math.exp(-max(0, *test.log_evidence))
    return {**counts, "p_value": p_value, "false_alarm_rate": FALSE_ALARM_RATE, "passed": not test.has_failed}


def _verdict(is_lossless: bool, comparisons: list[Comparison], test: SamplingTest, settings: Settings) -> str:
    forks = sum(comparison.fork is not None for comparison in comparisons)
    if not is_lossless:
        not_chosen = sum(comparison.not_chosen for comparison in comparisons)
        reasons = [f"{not_chosen} tokens were not the model's own choice"] if not_chosen else []
        reasons += [f"{forks} of {len(comparisons)} replies part from plain decoding"] if forks else []
        reasons += ["sampled tokens do not follow the model's probabilities"] if test.has_failed else []
        return f"NOT LOSSLESS: {'; '.join(reasons)}."
    remarks = [f"Batch rounding changed the wording of {forks} of {len(comparisons)} replies."] if forks else []
    if not any(comparison.drafted for comparison in comparisons):
        remarks.append("Nothing was drafted, though, so speculation was not put to the test.")
    elif settings.is_lossy:
        remarks.append(f"{settings.accept} changed nothing here, but may on other text.")
    return " ".join(["LOSSLESS: every token was the model's own choice.", *remarks])


def _comparisons_table(comparisons: list[Comparison]) -> Table:
    rows = []
    for each in comparisons:
        fork = each.fork
        where = ""
        if fork:
            where = f"token {fork.position}: {fork.token!r} for {fork.plain_token!r}, logit margin {fork.margin:.3f}"
            where += f", rounding up to {fork.rounding:.3f}" if fork.rounding else ""
        counts = str(each.tokens), f"{each.accepted} of {each.drafted}"
        rows.append([each.kind, f"{each.temperature:g}", *counts, _OUTCOMES[each.outcome], where])
    return Table("Against plain decoding", ["Prompt", "Temp.", "Tokens", "Accepted", "Result", "First fork"], rows)


def _sampling_table(sampling: dict[str, Any]) -> Table:
    names = {"likeliest": "The model's likeliest", "favoured_by_draft": "One that the draft favours"}
    rows = [
        [name, str(sampling[key]["positions"]), str(sampling[key]["observed"]), f"{sampling[key]['expected']:.1f}"]
        for key, name in names.items()
    ]
    note = (
        f"{'Passed' if sampling['passed'] else 'FAILED'}, with p = {sampling['p_value']:.2g}. A lossless configuration "
        f"fails this at most once in {1 / FALSE_ALARM_RATE:,.0f} audits."
    )
    return Table(
        "Sampled tokens against the model's probabilities", ["The token was", "Of", "Times", "Expected"], rows, note
    )


def _plots(comparisons: list[Comparison], test: SamplingTest) -> list[Plot]:
    names = [f"{number}" for number in range(1, len(comparisons) + 1)]
    agreeing = [each.fork.position - 1 if each.fork else each.tokens for each in comparisons]
    bars = [
        Series("written", list(zip(names, (each.tokens for each in comparisons), strict=True))),
        Series("before any fork", list(zip(names, agreeing, strict=True))),
    ]
    points = [(at, value / math.log(10)) for at, value in enumerate(test.log_evidence, 1)]
    alarm = Series("alarm", [(at, -math.log10(FALSE_ALARM_RATE)) for at, _ in points[:1] + points[-1:]], is_dashed=True)
    evidence = Series("evidence", points[:: len(points) // _PLOTTED_POINTS + 1] + points[-1:])
    return [
        Plot("Agreement with plain decoding", "reply", "tokens", bars),
        Plot(
            "Evidence against the model's probabilities", "tokens sampled", "log10 of the winnings", [evidence, alarm]
        ),
    ]
