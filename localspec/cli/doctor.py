"""`localspec doctor`."""

import json
from collections.abc import Callable
from typing import Any

import click

from localspec.api.model import Model
from localspec.cli.model_options import MODEL_HELP, loading_options, split_options
from localspec.system.files import size_text
from localspec.system.terminal import printable


@click.command(epilog=MODEL_HELP)
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
@loading_options
def doctor(as_json: bool, **values: Any) -> None:
    """Say where a model runs, on which kernels, and whether its text is sure to be plain decoding's."""
    options, settings = split_options(values)

    from localspec.backend import devices, fit
    from localspec.backend.placement import runnable_instruction_sets

    found = fit.offered_devices(options)
    free_ram = devices.free_ram()[0]
    with Model(options, settings) as model:
        info = model.info
    report = {
        "model": str(info.path),
        "draft": info.draft_path and str(info.draft_path),
        "chat_format": info.chat_format,
        "draft_head": info.draft_head,
        "cpu": devices.cpu_name(),
        "threads": info.threads,
        "gpu": info.gpu,
        "devices": [{"name": at.name, "description": at.description, "free_bytes": at.free_bytes} for at in found],
        "unused_gpu": devices.unused_gpu(),
        "free_ram_bytes": free_ram,
        "estimated_bytes": info.estimated_bytes,
        "context_size": info.context_size,
        "layers": info.layers,
        "draft_layers": info.draft_layers,
        "available_kernels": runnable_instruction_sets(),
        "kernel": info.kernel,
        "fallbacks": list(info.fallbacks),
        "identical_to_plain": info.identical_to_plain,
        "rounding_caveat": info.rounding_caveat,
    }
    click.echo(json.dumps(report) if as_json else printable(_as_text(report)))


def _as_text(report: dict[str, Any]) -> str:
    def listed(counts: dict[str, int], text: Callable[[int], str] = str) -> str:
        return ", ".join(f"{text(count)} on {place}".replace("on RAM", "of RAM") for place, count in counts.items())

    devices = [f"{at['name']} ({at['description']}, {size_text(at['free_bytes'])} free)" for at in report["devices"]]
    head = report["draft_head"]
    active = report["kernel"]
    caveat = report["rounding_caveat"]
    rows = {
        "Model": report["model"],
        "Draft": f"the {head} head in {report['draft']}" if head else report["draft"] or "none",
        "Chat format": report["chat_format"],
        "CPU": f"{report['cpu']}, {report['threads']} threads, {size_text(report['free_ram_bytes'])} of RAM free",
        "GPU": ", ".join(devices) or report["unused_gpu"] or "none found",
        "Layers": listed(report["layers"]),
        "Draft's layers": listed(report["draft_layers"]) or "none",
        "Memory needed": f"{listed(report['estimated_bytes'], size_text)}, for {report['context_size']:,} tokens",
        "Kernels available": ", ".join(report["available_kernels"]) or "none",
        "Kernels active": active or "llama.cpp's own",
        "Left to llama.cpp": (", ".join(report["fallbacks"]) or "no product or attention") if active else "everything",
        "Same text as plain": f"not guaranteed: {caveat}" if caveat else "guaranteed",
    }
    return "\n".join(f"{name:20}{value}" for name, value in rows.items())
