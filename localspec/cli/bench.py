"""`localspec bench`."""

from pathlib import Path
from typing import Any

import click

from localspec.cli.measuring import give_out, measure_model, measuring_options
from localspec.cli.model_options import MODEL_HELP, model_options, split_options
from localspec.cli.variables import is_from_a_variable
from localspec.measure.prompts import Prompt

_MAX_SECONDS = 86_400


@click.command(epilog=MODEL_HELP)
@click.option(
    "--sweep",
    type=click.Choice(["temperature", "accept"], case_sensitive=False),
    help="Measure acceptance against temperature, or speed against quality for the lossy rules.",
)
@click.option(
    "--seconds",
    type=click.IntRange(0, _MAX_SECONDS),
    default=120,
    metavar="N",
    help="About how long to run; 120 by default. Every kind of work is run at least once.",
)
@click.option("--url", metavar="URL", help="Run the temperature sweep on this OpenAI-compatible server's MODEL.")
@click.option("--api-key", metavar="K", help="The key of the server at --url.")
@measuring_options
@model_options
def bench(
    sweep: str | None,
    seconds: int,
    url: str | None,
    api_key: str | None,
    prompts: list[Prompt],
    report: Path | None,
    as_json: bool,
    **values: Any,
) -> None:
    """Measure plain against speculative speed on this machine.

    Replies have 64 tokens unless --max-tokens is given.
    """
    options, settings = split_options(values)
    if url is not None and sweep != "temperature":
        raise click.UsageError("Only the temperature sweep can run on a server. Add --sweep temperature.")

    from localspec.measure import bench, sweep_accept, sweep_server, sweep_temperature

    if url is not None:
        server = sweep_server.Server(
            url, "default" if is_from_a_variable("model") else values["model"] or "default", api_key
        )
        give_out(sweep_server.sweep(server, settings, prompts, seconds), server.endpoint, as_json, report)
        return
    measure = {None: bench.bench, "temperature": sweep_temperature.sweep, "accept": sweep_accept.sweep}[sweep]
    result = measure_model(options, settings, lambda engine, _: measure(engine, settings, prompts, seconds))
    give_out(*result, as_json, report)
