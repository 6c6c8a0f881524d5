"""`localspec list`."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from localspec.cli.table import print_table
from localspec.errors import BadFileError
from localspec.system.files import size_text

if TYPE_CHECKING:
    from localspec.hub.catalog import Entry
    from localspec.hub.discover import Found, Scan

_TASKS = {"embed": "embeddings", "rerank": "reranking"}


@click.command("list")
@click.option("--catalog", "of_catalog", is_flag=True, help="List the names that `pull` knows instead.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of objects.")
def list_models(of_catalog: bool, as_json: bool) -> None:
    """List the GGUF models on this machine. Each runs by the name shown.

    It looks in localspec's store, ./models, the Hugging Face cache, Ollama, LM Studio and llama.cpp's cache.
    """
    from localspec.hub import catalog
    from localspec.hub.discover import Scan

    if of_catalog:
        keys = "name", "megabytes", "quantization", "draft", "was_run", "head", "own_head", "task", "images"
        records = [{key: getattr(entry, key) for key in keys} for entry in catalog.entries()]
        headings = ["NAME", "SIZE", "QUANT", "DRAFT", "RUN BY THIS PROJECT", ""]
        rows = [_catalog_row(entry) for entry in catalog.entries()]
    else:
        scan = Scan()
        records = [_record(model, scan) for model in scan.models()]
        in_use = {record["projector"] for record in records}
        headings = ["NAME", "SIZE", "QUANT", "ORIGIN", ""]
        rows = [_row(record, is_a_projector=record["path"] in in_use) for record in records]
    if as_json:
        click.echo(json.dumps(records))
    elif rows:
        print_table(headings, rows)
    else:
        click.echo("No models found. `localspec list --catalog` shows some to pull.", err=True)


def _record(model: "Found", scan: "Scan") -> dict[str, Any]:
    from localspec.backend.header import head_alone, parts_of
    from localspec.hub.projectors import projector_of
    from localspec.hub.usable import read_usable

    size = 0
    for part in parts_of(model.path):
        with suppress(OSError):
            size += part.stat().st_size
    record = {"name": model.name, "path": str(model.path), "bytes": size, "quantization": None, "origin": model.origin}
    record |= {"problem": None, "head": None, "own_head": None, "task": None, "projector": None}
    try:
        header = read_usable(model.path, may_be_a_head=True)
    except BadFileError as error:
        return record | {"problem": error.problem}
    record["quantization"] = header.quantization
    if header.is_only_a_head:
        return record | {"problem": head_alone(header).problem, "head": header.head_kind}
    projector = projector_of(header, scan)
    return record | {"own_head": header.head_kind, "task": header.task, "projector": projector and str(projector)}


def _row(record: dict[str, Any], *, is_a_projector: bool) -> list[str]:
    remark = "a projector" if is_a_projector else _remark(record)
    return [record["name"], size_text(record["bytes"]), record["quantization"] or "", record["origin"], remark]


def _catalog_row(entry: "Entry") -> list[str]:
    size = size_text(entry.megabytes * 10**6)
    kind = "images" if entry.images else _TASKS.get(entry.task, "")
    return [entry.name, size, entry.quantization, _draft_of(entry), "yes" if entry.was_run else "no", kind]


def _remark(record: dict[str, Any]) -> str:
    if record["head"]:
        return f"a draft head ({record['head']})"
    if record["problem"]:
        return f"unusable: {record['problem']}"
    own_head = record["own_head"] and f"with its own {record['own_head']} head"
    return ", ".join(filter(None, [_TASKS.get(record["task"]), record["projector"] and "images", own_head]))


def _draft_of(entry: "Entry") -> str:
    if entry.head:
        return f"is a head ({entry.head})"
    return f"its own {entry.own_head} head" if entry.own_head else entry.draft or ""
