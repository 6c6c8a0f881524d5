"""`localspec audit`."""

import sys
from pathlib import Path
from typing import Any

import click

from localspec.cli.measuring import give_out, measure_model, measuring_options
from localspec.cli.model_options import MODEL_HELP, model_options, split_options
from localspec.measure.prompts import Prompt

_NOT_LOSSLESS = 3


@click.command(epilog=MODEL_HELP)
@click.option(
    "--samples",
    type=click.IntRange(1, 10**6),
    default=1000,
    show_default=True,
    metavar="N",
    help="Tokens for the statistical test.",
)
@measuring_options
@model_options
def audit(samples: int, prompts: list[Prompt], report: Path | None, as_json: bool, **values: Any) -> None:
    """Test whether these options leave the model's output alone. Exits with 0 if so, and 3 if not."""
    options, settings = split_options(values)

    from localspec.measure.audit import audit

    result, subject = measure_model(
        options, settings, lambda engine, info: audit(engine, settings, prompts, samples, info.identical_to_plain)
    )
    give_out(result, subject, as_json, report)
    if not result.data["lossless"]:
        sys.exit(_NOT_LOSSLESS)
