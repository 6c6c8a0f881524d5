"""`localspec serve`."""

import contextlib
import signal
import sys
from typing import Any

import click

from localspec.cli.model_options import announce, model_options, split_options


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, metavar="H", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True, metavar="P", help="0 for any.")
@model_options
def serve(host: str, port: int, **values: Any) -> None:
    """Serve a model over OpenAI's chat API.

    MODEL is a .gguf file, a name from `list`, or org/repo[:QUANT]; without it, SmolLM2-1.7B and its draft are used.
    The sampling options are defaults, which a request can override.
    """
    options, settings = split_options(values)

    from localspec.server import run

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.suppress(KeyboardInterrupt):
        run.serve(options, settings, host, port, lambda info: announce(info, settings))
