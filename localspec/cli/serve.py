"""`localspec serve`."""

import contextlib
import signal
import sys
from typing import Any

import click

from localspec.cli.model_options import MODEL_HELP, describe, flag_for, model_options, prime_option, split_options
from localspec.cli.variables import as_given, is_from_a_variable, is_given
from localspec.data.declarations import options_of
from localspec.data.options import LoadOptions
from localspec.server.options import ServerOptions

_SPARE_SEQUENCES = 2
# llama-server's spellings of our options, and what it takes for "choose for me".
_ALIASES: dict[str, tuple[tuple[str, ...], type, object]] = {
    "model": (("-m", "--model"), str, None),
    "draft": (("-md", "--model-draft"), str, None),
    "ctx_size": (("-c",), int, 0),
    "gpu_layers": (("-ngl", "--n-gpu-layers"), str, "auto"),
    "draft_gpu_layers": (("-ngld", "--n-gpu-layers-draft"), str, "auto"),
    "n_cpu_moe": (("-ncmoe",), int, None),
    "threads": (("-t",), int, -1),
    "parallel": (("-np",), int, -1),
    "temperature": (("--temp",), float, None),
}


def _llama_server_options(command: Any) -> Any:
    for name, (flags, kind, _) in _ALIASES.items():
        command = click.option(*flags, f"alias_{name}", type=kind, hidden=True)(command)
    return click.option("--jinja", "--metrics", is_flag=True, hidden=True, expose_value=False)(command)


@click.command(epilog=MODEL_HELP)
@click.option(
    "--all",
    "all_models",
    is_flag=True,
    help="Offer every model that `list` shows, and load each when it is asked for. MODEL answers to unknown names.",
)
@click.option("--host", default="127.0.0.1", show_default=True, metavar="H", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True, metavar="P", help="0 for any.")
@flag_for(options_of(LoadOptions)["parallel"], default=4)
@click.option("--api-key", metavar="K", help="Require this key, as a bearer token or in x-api-key.")
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="Answer to this public host name too; * for any. Repeatable."
)
@click.option(
    "--allow-origin", multiple=True, metavar="URL", help="Let pages from this origin call it; * for any. Repeatable."
)
@click.option(
    "--idle-unload",
    type=float,
    metavar="MINUTES",
    help="Free the memory after this long without requests. The next one waits while the model loads.",
)
@click.option(
    "--ping-interval",
    type=float,
    default=15,
    show_default=True,
    metavar="SECONDS",
    help="Keep a silent stream open with comments or events; 0 for a client that cannot skip them.",
)
@click.option("--log-prompts", is_flag=True, help="Also log each prompt, as the chat template wrote it.")
@prime_option
@model_options
@_llama_server_options
def serve(
    all_models: bool,
    host: str,
    port: int,
    api_key: str | None,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    idle_unload: float | None,
    ping_interval: float,
    log_prompts: bool,
    **values: Any,
) -> None:
    """Serve one model, or all, over OpenAI's, Anthropic's and Ollama's APIs.

    The sampling options are defaults, which a request can override. llama-server's -m, -md, -c, -ngl, -ngld,
    -ncmoe, -t, -np and --temp are taken too, and its --jinja and --metrics are always on.
    """
    options, settings = split_options({**_without_aliases(values), "spare_sequences": _SPARE_SEQUENCES})
    if api_key is not None and not api_key.strip():
        raise click.UsageError(f"{as_given('api_key')} is empty, which would guard nothing.")
    for name, number in ("idle_unload", idle_unload or 0), ("ping_interval", ping_interval):
        if not 0 <= number < 10**6:
            raise click.UsageError(f"{as_given(name)} must be a number from 0 to 1,000,000.")
    if all_models and not options.model:
        for name in "draft", "mmproj", "lora", "chat_template":
            if getattr(options, name) not in (None, (), "auto", "none"):
                raise click.UsageError(f"{as_given(name)} suits one model. Name it as MODEL, or set it in models.toml.")
    server = ServerOptions(
        host=host,
        port=port,
        api_key=api_key and api_key.strip(),
        allowed_hosts=allow_host,
        allowed_origins=allow_origin,
        idle_seconds=60 * idle_unload if idle_unload else None,
        ping_seconds=ping_interval or None,
        offers_all=all_models,
        logs_prompts=log_prompts,
        given=frozenset(filter(is_given, options_of(LoadOptions))),
    )

    from localspec.server import run

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.suppress(KeyboardInterrupt):
        run.serve(options, settings, server, describe)


def _without_aliases(values: dict[str, Any]) -> dict[str, Any]:
    for name, (flags, _, automatic) in _ALIASES.items():
        if (value := values.pop(f"alias_{name}")) in (None, automatic):
            continue
        if name == "model" and values[name] and not is_from_a_variable(name):
            raise click.UsageError("Give the model once: as MODEL or with -m.")
        try:
            values[name] = (-1 if value == "all" else int(value)) if name.endswith("layers") else value
        except ValueError:
            raise click.UsageError(f"{flags[0]} takes a whole number, auto or all.") from None
    return values
