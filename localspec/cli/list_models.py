"""`localspec list`."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from localspec.cli.table import print_table
from localspec.errors import BadFileError
from localspec.system.files import size_text

if TYPE_CHECKING:
    from localspec.hub.discover import Found


@click.command("list")
@click.option("--catalog", "of_catalog", is_flag=True, help="List the names that `pull` knows instead.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def list_models(of_catalog: bool, as_json: bool) -> None:
    """List the GGUF models on this machine. Each runs by the name shown.

    It looks in localspec's store, ./models, the Hugging Face cache, Ollama, LM Studio and llama.cpp's cache.
    """
    from localspec.hub import catalog
    from localspec.hub.discover import discover

    if of_catalog:
        keys = "name", "megabytes", "quantization", "draft", "was_run"
        records = [{key: getattr(entry, key) for key in keys} for entry in catalog.entries()]
        headings = ["NAME", "SIZE", "QUANT", "DRAFT", "RUN BY THIS PROJECT"]
        rows = [
            [e.name, size_text(e.megabytes * 10**6), e.quantization, e.draft or "", "yes" if e.was_run else "no"]
            for e in catalog.entries()
        ]
    else:
        records = [_record(model) for model in discover()]
        headings = ["NAME", "SIZE", "QUANT", "ORIGIN", ""]
        rows = [
            [r["name"], size_text(r["bytes"]), r["quantization"] or "", r["origin"], _unusable(r["problem"])]
            for r in records
        ]
    if as_json:
        click.echo(json.dumps(records))
    elif rows:
        print_table(headings, rows)
    else:
        click.echo("No models found. `localspec list --catalog` shows some to pull.", err=True)


def _record(model: "Found") -> dict[str, Any]:
    from localspec.backend.header import parts_of, read_header

    size = 0
    quantization = None
    problem = None
    for part in parts_of(model.path):
        with suppress(OSError):
            size += part.stat().st_size
    try:
        quantization = read_header(model.path, skim=True).quantization
    except BadFileError as error:
        problem = error.problem
    fields = {"bytes": size, "quantization": quantization, "origin": model.origin, "problem": problem}
    return {"name": model.name, "path": str(model.path), **fields}


def _unusable(problem: str | None) -> str:
    return f"unusable: {problem}" if problem else ""
