"""What `bench` and `audit` share: their options, and how a report is given out."""

import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from localspec.cli.model_options import Command, announce, describe, file_option
from localspec.cli.table import print_paragraph, print_table
from localspec.data.events import ModelInfo
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.errors import InvalidInputError
from localspec.measure import html
from localspec.measure.prompts import Prompt, built_in, read_prompts
from localspec.measure.report import Report
from localspec.system import files

if TYPE_CHECKING:
    from localspec.engine.engine import Engine

log = logging.getLogger("localspec")


def _prompts(_context: click.Context, _option: click.Parameter, name: str | None) -> list[Prompt]:
    return built_in() if name is None else read_prompts(files.expand(name))


def _report_path(_context: click.Context, _option: click.Parameter, name: str | None) -> Path | None:
    """Checked now, not after minutes of measuring."""
    if name is None:
        return None
    path = files.expand(name)
    if path.suffix.lower() not in (".html", ".htm") or os.path.isdir(path) or not os.access(path.parent, os.W_OK):  # noqa: PTH112
        raise InvalidInputError(
            f"--report must be an .html file in a folder that you can write to, not {name[:200]!r}."
        )
    if not html.can_plot():
        log.warning('The report will have no plots. For those: "%s" -m pip install matplotlib', sys.executable)
    return path


def measuring_options(command: Command) -> Command:
    command = file_option("--prompts", "Your own prompts: lines of text, JSON or JSON Lines.", callback=_prompts)(
        command
    )
    command = file_option("--report", "Write a page with plots.", "FILE.html", callback=_report_path)(command)
    return click.option("--json", "as_json", is_flag=True, help="Print one object.")(command)


def measure_model(
    options: LoadOptions, settings: Settings, measure: Callable[["Engine", ModelInfo], Report]
) -> tuple[Report, str]:
    """The report, and a line about what was measured."""
    from localspec.api.loading import load_model
    from localspec.backend.devices import cpu_name

    with ExitStack() as resources:
        engine, info, *_ = load_model(options, resources)
        announce(info, settings)
        # Seeds are set only to make runs comparable, which must not freeze the planner.
        report = measure(replace(engine, frozen_planner=None), info)
    about: dict[str, object] = {
        "model": info.name,
        "draft": info.draft_name,
        "cpu": cpu_name(),
        "gpu": info.gpu,
        "kernel": info.kernel,
    }
    about |= {"threads": info.threads, "temperature": settings.temperature, "accept": settings.accept}
    return replace(report, data=about | report.data), f"{describe(info, settings)} | {cpu_name()}"


def give_out(report: Report, subject: str, as_json: bool, path: Path | None) -> None:
    if as_json:
        click.echo(json.dumps(report.data))
    else:
        for table in report.tables:
            click.echo(f"\n{table.title}\n")
            print_table(table.headings, table.rows)
            if table.note:
                print_paragraph(table.note, is_apart=False)
        if report.verdict:
            print_paragraph(report.verdict)
    if path:
        page = html.as_html(report, subject)
        with files.replacing(path) as partial:
            partial.write_text(page, "utf-8", "replace")
        log.info("Wrote %s. Open it in a browser.", path)
