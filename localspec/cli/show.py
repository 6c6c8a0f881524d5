"""`localspec show`."""

import json
import os
from typing import TYPE_CHECKING, Any

import click

from localspec.cli.completion import model_names
from localspec.data.options import LoadOptions
from localspec.data.request import Settings
from localspec.errors import ModelError
from localspec.system.files import size_text
from localspec.system.terminal import printable

if TYPE_CHECKING:
    from localspec.server.offers import Offer


@click.command()
@click.argument("name", metavar="MODEL", shell_complete=model_names)
@click.option("--template", "part", flag_value="template", help="Print only its chat template.")
@click.option("--system", "part", flag_value="system", help="Print only its system message.")
@click.option("--parameters", "part", flag_value="parameters", help="Print only its own options.")
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
def show(name: str, part: str | None, as_json: bool) -> None:
    """Describe a model that is on this machine, with its settings. Nothing is loaded or downloaded."""
    record = _record(_offer(name))
    if as_json:
        click.echo(json.dumps({part: record[part]} if part else record, default=str))
    elif part == "parameters":
        click.echo(printable("".join(f"{line}\n" for line in _lines(record[part]))), nl=False)
    elif part:
        click.echo(printable(record[part]))
    else:
        click.echo(printable(_text(record)), nl=False)


def _offer(name: str) -> "Offer":
    from localspec.hub import model_settings
    from localspec.hub.discover import Scan
    from localspec.hub.modelfile import modelfile_of
    from localspec.hub.names import suggestion
    from localspec.hub.projectors import resolve_projector
    from localspec.server.offers import Offer, header_of

    options, settings, system = model_settings.configured(LoadOptions(model=name), Settings(), lambda _: False)
    scan = Scan()
    model = model_settings.as_found(os.fspath(options.model or name), scan.models())
    if not os.path.lexists(model.path):
        raise ModelError(
            f"'{name[:200]}' is not on this machine. {suggestion(name, scan.models())}`localspec list` shows what is, "
            "and `localspec pull` downloads a model."
        )
    header, modified = header_of(model.path)
    modelfile = modelfile_of(options.model, model.path, scan)
    return Offer(
        name=model.name,
        header=header,
        modified=modified,
        options=options,
        settings=settings.over(modelfile.options),
        system=system or modelfile.system,
        projector=resolve_projector(options.mmproj, header, scan),
    )


def _record(offer: "Offer") -> dict[str, Any]:
    header = offer.header
    usual = vars(LoadOptions(model=offer.options.model)) | vars(Settings())
    own = vars(offer.options) | vars(offer.settings)
    changed = [name for name in own if name in offer.settings.chosen or own[name] != usual[name]]
    return {
        "name": offer.name,
        "path": str(header.path),
        "architecture": header.architecture,
        "parameter_size": offer.parameter_size,
        "context_length": offer.trained_context,
        "embedding_length": header.number("embedding_length"),
        "quantization": header.quantization,
        "bytes": header.weight_bytes,
        "own_head": header.head_kind,
        "projector": offer.projector and str(offer.projector),
        "license": str(header.metadata.get("general.license", "")),
        "capabilities": offer.capabilities,
        "parameters": {name: own[name] for name in changed if name != "chosen"},
        "system": offer.system,
        "template": offer.chat_template,
    }


def _text(record: dict[str, Any]) -> str:
    facts = {
        "name": record["name"],
        "architecture": record["architecture"],
        "parameters": record["parameter_size"],
        "context length": record["context_length"],
        "embedding length": record["embedding_length"],
        "quantization": record["quantization"],
        "size": size_text(record["bytes"]),
        "draft head": record["own_head"],
        "file": record["path"],
        "projector": record["projector"],
    }
    sections = {
        "Model": _lines({name: value for name, value in facts.items() if value}),
        "Capabilities": record["capabilities"],
        "Parameters": _lines(record["parameters"]),
        "System": record["system"].splitlines(),
        "License": record["license"].splitlines(),
    }
    blocks = ["\n  ".join([heading, *lines]) + "\n" for heading, lines in sections.items() if lines]
    return "\n".join(blocks)


def _lines(values: dict[str, Any]) -> list[str]:
    width = max(map(len, values), default=0)
    return [f"{name:{width}}  {_shown(value)}" for name, value in values.items()]


def _shown(value: object) -> str:
    return str(value) if isinstance(value, str | os.PathLike) else json.dumps(value, default=str, ensure_ascii=False)
