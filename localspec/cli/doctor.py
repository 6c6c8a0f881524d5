"""`localspec doctor`."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import click

from localspec.api.model import Model
from localspec.cli.model_options import MODEL_HELP, command_line, loading_options, split_options
from localspec.cli.table import print_paragraph
from localspec.data.options import LoadOptions
from localspec.system.files import size_text
from localspec.system.terminal import printable

Findings = dict[str, Any]


@click.command(epilog=MODEL_HELP)
@click.option("--json", "as_json", is_flag=True, help="Print one object.")
@loading_options
def doctor(as_json: bool, **values: Any) -> None:
    """Say where a model runs, on which kernels, and whether its text is sure to be plain decoding's."""
    options, settings = split_options(values)

    from localspec.backend import devices, fit
    from localspec.backend.placement import runnable_instruction_sets
    from localspec.backend.unused_gpu import unused_gpu

    found = fit.offered_devices(options)
    free_ram = devices.free_ram()[0]
    with Model(options, settings) as model:
        info = model.info
    report = {
        "model": str(info.path),
        "task": info.task,
        "draft": info.draft_path and str(info.draft_path),
        "chat_format": info.chat_format,
        "draft_head": info.draft_head,
        "projector": info.projector_path and str(info.projector_path),
        "loras": [{"path": str(path), "scale": scale} for path, scale in info.loras],
        "cpu": devices.cpu_name(),
        "threads": info.threads,
        "gpu": info.gpu,
        "devices": [{"name": at.name, "description": at.description, "free_bytes": at.free_bytes} for at in found],
        "unused_gpu": unused_gpu(),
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
    if as_json:
        click.echo(json.dumps(report))
        return
    click.echo(printable("\n".join(f"{name:20}{value}" for name, value in _rows(report).items() if value)))
    for paragraph in _conclusions(report, options):
        print_paragraph(paragraph)


def _rows(report: Findings) -> dict[str, str | None]:
    """None for a row that does not apply."""

    def listed(counts: dict[str, int], text: Callable[[int], str] = str) -> str:
        return ", ".join(f"{text(count)} on {place}".replace("on RAM", "of RAM") for place, count in counts.items())

    def if_it_writes(value: str) -> str | None:
        return value if report["task"] == "generate" else None

    devices = [f"{at['name']} ({at['description']}, {size_text(at['free_bytes'])} free)" for at in report["devices"]]
    head = report["draft_head"]
    active = report["kernel"]
    caveat = report["rounding_caveat"]
    threads = f"{report['threads']} thread{'s' * (report['threads'] > 1)}"
    projector = report["projector"]
    return {
        "Model": report["model"],
        "Draft": if_it_writes(f"the {head} head in {report['draft']}" if head else report["draft"] or "none"),
        "Images": if_it_writes(f"read with {projector}" if projector else "not read: no mmproj file is loaded"),
        "LoRA adapters": ", ".join(f"{each['path']} at scale {each['scale']:g}" for each in report["loras"]),
        "Chat format": if_it_writes(report["chat_format"]),
        "CPU": f"{report['cpu']}, {threads}, {size_text(report['free_ram_bytes'])} of RAM free",
        "GPU": ", ".join(devices) or ("present, but unused (see below)" if report["unused_gpu"] else "none found"),
        "Layers": listed(report["layers"]),
        "Draft's layers": listed(report["draft_layers"]),
        "Memory needed": f"{listed(report['estimated_bytes'], size_text)}, for {report['context_size']:,} tokens",
        "Kernels available": ", ".join(report["available_kernels"]) or "none of localspec's own",
        "Kernels active": f"{active} (localspec's own CPU code)" if active else "llama.cpp's own",
        "Left to llama.cpp": ", ".join(report["fallbacks"]),
        "Same text as plain": if_it_writes(f"not guaranteed: {caveat}" if caveat else "guaranteed"),
    }


def _conclusions(report: Findings, options: LoadOptions) -> Iterator[str]:
    if report["task"] == "generate":
        yield _on_the_text(report, options)
        yield _on_the_speed(report, options)
    else:
        embeds = report["task"] == "embed"
        kind = "an embedding model, which turns texts into vectors" if embeds else "a reranker, which scores texts"
        route = "/v1/embeddings" if embeds else "/v1/rerank"
        yield (
            f"The model loads and runs. It is {kind}. It writes no text, so there is no chat and nothing to "
            f"draft. To serve it at {route}:\n  {command_line('serve', options.model)}"
        )
    if report["unused_gpu"]:
        yield report["unused_gpu"].replace(" run: ", " run:\n  ", 1)


def _on_the_text(report: Findings, options: LoadOptions) -> str:
    if report["identical_to_plain"]:
        return (
            "The model loads and runs. Drafting (guessing tokens ahead, which the model then checks) changes only its "
            "speed: the text is what it would write one token at a time."
        )
    if set(report["layers"]) != {"CPU"}:
        way_out = "Only localspec's CPU kernels avoid that, at the CPU's speed: --gpu-layers 0."
    elif not report["available_kernels"]:
        way_out = (
            "localspec's own kernels avoid that. They need a CPU with AVX2 or Arm's dot product, and a C++ compiler "
            "when localspec is installed."
        )
    elif options.kernel == "off":
        way_out = "localspec's own kernels avoid that: leave out --kernel off."
    elif not report["kernel"] or any(name.endswith(".weight") for name in report["fallbacks"]):
        way_out = "localspec's own kernels avoid that for the usual files, such as this model's Q4_K_M or Q8_0."
    else:
        way_out = "localspec's own kernels, which avoid that, do not cover all of this kind of model."
    return (
        "The model loads and runs, and every token is its own choice. But llama.cpp rounds differently when it checks "
        "several drafted tokens at once, so a reply may be worded differently from one written a token at a time. "
        f"{way_out} In chat or serve, --draft-tokens 0 turns drafting off."
    )


def _on_the_speed(report: Findings, options: LoadOptions) -> str:
    if report["draft"]:
        bench = command_line("bench", options.model)
        return f"To measure what drafting gains on this machine, run this with the same options:\n  {bench}"
    source = "tokens are drafted only from text seen before" if options.lookup else "nothing is drafted"
    if options.draft == "none":
        return f"With --draft none, {source}. Leave it out to use any small model that suits this one."
    return (
        f"No draft model is in use, so {source}. A small model of the same family can make it faster. To see which "
        f"would suit:\n  {command_line('pair', options.model)}"
    )
