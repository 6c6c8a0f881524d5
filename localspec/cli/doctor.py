"""`localspec doctor`."""

import json
from typing import Any

import click

from localspec.api import Model
from localspec.cli.model_options import loading_options, split_options
from localspec.cli.terminal_text import printable


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
@loading_options
def doctor(as_json: bool, **values: Any) -> None:
    """Say which kernels run a model, and whether its text is sure to be plain decoding's.

    MODEL is a .gguf file or a catalog name; without it, SmolLM2-1.7B and its draft are used.
    """
    with Model(*split_options(values)) as model:
        info = model.info

    from localspec.backend.devices import cpu_name
    from localspec.backend.placement import runnable_instruction_sets

    report = {
        "model": str(info.path),
        "draft": info.draft_path and str(info.draft_path),
        "cpu": cpu_name(),
        "threads": info.threads,
        "gpu": info.gpu,
        "available_kernels": runnable_instruction_sets(),
        "kernel": info.kernel,
        "fallbacks": list(info.fallbacks),
        "identical_to_plain": info.identical_to_plain,
        "rounding_caveat": info.rounding_caveat,
    }
    click.echo(json.dumps(report) if as_json else printable(_as_text(report)))


def _as_text(report: dict[str, Any]) -> str:
    active, caveat = report["kernel"], report["rounding_caveat"]
    rows = {
        "Model": report["model"],
        "Draft": report["draft"] or "none",
        "CPU": f"{report['cpu']}, {report['threads']} threads",
        "GPU": report["gpu"] or "none in use",
        "Kernels available": ", ".join(report["available_kernels"]) or "none",
        "Kernels active": active or "llama.cpp's own",
        "Left to llama.cpp": (", ".join(report["fallbacks"]) or "no product or attention") if active else "everything",
        "Same text as plain": f"not guaranteed: {caveat}" if caveat else "guaranteed",
    }
    return "\n".join(f"{name:20}{value}" for name, value in rows.items())
