"""`localspec pair`."""

import json
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import click

from localspec.cli.completion import model_names
from localspec.cli.model_options import announce, model_options, split_options
from localspec.cli.table import print_table
from localspec.data.options import LoadOptions
from localspec.data.request import Settings

if TYPE_CHECKING:
    from localspec.hub.pair import Candidate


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
    if all(candidate.why_unfit for candidate in ranked):
        click.echo("No draft suits this model, so it runs on lookup alone.", err=True)
    elif not ranked[0].speed_up:
        click.echo("To measure one on this machine, run this again with its name at the end.", err=True)


def _verdict(candidate: "Candidate") -> str:
    if candidate.why_unfit:
        return f"unfit: {candidate.why_unfit}"
    kind = f"{'its own ' * candidate.is_own}{candidate.head} head, " if candidate.head else ""
    if candidate.speed_up:
        return f"fit: {kind}measured at {candidate.speed_up:.2f}x lookup alone"
    return f"fit: {kind}the catalog's draft for it" if candidate.is_catalogs else f"fit: {kind}not measured yet"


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
        speeds = result.tokens_per_second
        labels = {"plain": "Plain decoding", "lookup": "Lookup alone", "draft": "With this draft"}
        rows = [
            [label, f"{speeds[name]:.1f}", f"{speeds[name] / speeds['plain']:.2f}x"] for name, label in labels.items()
        ]
        print_table(["", "TOKENS/S", "SPEED-UP"], rows)
        verdict = "useful, so --draft auto may take it" if result.is_useful else "not useful, so --draft auto skips it"
        click.echo(f"The model accepts {result.acceptance:.0%} of the first draft tokens.")
        click.echo(f"Verdict: {verdict} ({result.speed_up_over_lookup:.2f}x lookup alone).")
    assert info.draft_path
    draft = read_header(info.draft_path, may_be_a_head=True)
    measurements.record(read_header(info.path), draft, result.speed_up_over_lookup)
