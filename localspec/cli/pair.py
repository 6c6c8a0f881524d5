"""`localspec pair`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click

from localspec.cli.completion import model_names
from localspec.cli.model_options import announce, command_line, model_options, split_options
from localspec.cli.table import print_paragraph, print_table
from localspec.data.options import LoadOptions
from localspec.data.request import Settings

if TYPE_CHECKING:
    from localspec.hub.pair import Candidate
    from localspec.measure.pair import PairResult


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@model_options
@click.argument("named_draft", metavar="[DRAFT]", required=False, shell_complete=model_names)
def pair(named_draft: str | None, as_json: bool, **values: Any) -> None:
    """Rank the drafts for a model, or measure one.

    With MODEL alone, this ranks the models and heads on disk and in the catalog as its drafts. With DRAFT, it measures
    how much faster that one makes it on this machine, and --draft auto goes by the result from then on.
    """
    options, settings = split_options(values)
    if (draft := named_draft or options.draft) in ("auto", "none"):
        _rank(options, as_json)
    else:
        _measure(replace(options, draft=draft), settings, as_json)


def _rank(options: LoadOptions, as_json: bool) -> None:
    from localspec.backend.header import read_header
    from localspec.hub.discover import Scan
    from localspec.hub.names import resolve
    from localspec.hub.pair import candidates

    scan = Scan()
    ranked = candidates(read_header(resolve(options.model, scan)), scan)
    if as_json:
        keys = "name", "path", "share", "speed_up", "why_unfit", "head"
        click.echo(json.dumps([{key: getattr(candidate, key) for key in keys} for candidate in ranked], default=str))
        return
    rows = [
        [c.name, "on disk" if c.path else "to pull", f"{c.share:.0%}" if c.share else "", _verdict(c)] for c in ranked
    ]
    print_table(["DRAFT", "WHERE", "SIZE", "VERDICT"], rows)
    print_paragraph(
        "A draft is a small model that guesses the next tokens, which this model then checks all at once. The best is "
        "first. SIZE is what it reads for a token, as a share of what the model does.",
        err=True,
    )
    for paragraph in _next_steps([candidate for candidate in ranked if not candidate.why_unfit], options):
        print_paragraph(paragraph, err=True)


def _next_steps(fit: list["Candidate"], options: LoadOptions) -> Iterator[str]:
    from localspec.hub.catalog import DEFAULT_MODEL

    model = options.model or DEFAULT_MODEL
    if not fit:
        yield (
            "No draft suits this model. It still runs, and drafts from text that it has seen before (lookup). A draft "
            "would be a model of the same family at about a tenth of the size. To measure any model as one:\n"
            f"  {command_line('pair', model, 'DRAFT')}"
        )
    elif not fit[0].path:
        yield f"{fit[0].name} looks best, and is not on this machine. To get it:\n  {command_line('pull', fit[0].name)}"
    if chosen := next((candidate for candidate in fit if candidate.path), None):
        measuring = f" To measure what it gains:\n  {command_line('pair', model, chosen.name)}"
        name = "its own head" if chosen.is_own else chosen.name
        yield f"Of those on this machine, chat and serve take {name} by default.{'' if chosen.speed_up else measuring}"


def _verdict(candidate: "Candidate") -> str:
    if candidate.why_unfit:
        return f"unfit: {candidate.why_unfit}"
    kind = f"{'its own ' * candidate.is_own}{candidate.head} head, " if candidate.head else ""
    if candidate.speed_up:
        return f"fit: {kind}measured at {candidate.speed_up:.2f}x the speed without it"
    return f"fit: {kind}the one recommended for it" if candidate.is_catalogs else f"fit: {kind}not measured yet"


def _measure(options: LoadOptions, settings: Settings, as_json: bool) -> None:
    from localspec.api.loading import load_model
    from localspec.backend.header import read_header
    from localspec.hub import measurements
    from localspec.measure.pair import measure_pair

    with ExitStack() as resources:
        engine, info, *_ = load_model(options, resources)
        announce(info, settings)
        result = measure_pair(engine, settings)
    if as_json:
        click.echo(json.dumps(asdict(result)))
    else:
        _print_result(result)
    assert info.draft_path
    draft = read_header(info.draft_path, may_be_a_head=True)
    measurements.record(read_header(info.path), draft, result.speed_up_over_lookup)


def _print_result(result: "PairResult") -> None:
    from localspec.hub.pair import USEFUL_SPEED_UP

    speeds = result.tokens_per_second
    labels = {
        "plain": "Plain decoding (a token at a time)",
        "lookup": "Lookup alone (drafts from earlier text)",
        "draft": "With this draft",
    }
    rows = [[label, f"{speeds[name]:.1f}", f"{speeds[name] / speeds['plain']:.2f}x"] for name, label in labels.items()]
    print_table(["", "TOKENS/S", "SPEED-UP"], rows)
    print_paragraph(f"The model accepts {result.acceptance:.0%} of this draft's guesses at the next token.")
    found = f"With this draft the model runs at {result.speed_up_over_lookup:.2f}x the speed of lookup alone"
    if result.is_useful:
        verdict = (
            f"useful. {found}. From now on chat and serve take it by default, if `localspec list` shows it and no "
            "other measures faster."
        )
    else:
        verdict = (
            f"not useful. {found}, and it takes {USEFUL_SPEED_UP}x to count. From now on chat and serve use it only if "
            "--draft names it. If other programs were busy, measure it again."
        )
    print_paragraph(f"Verdict: {verdict}", is_apart=False)
