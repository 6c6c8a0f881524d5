"""`localspec run`."""

from typing import Any

import click

from localspec.cli.chat import chat
from localspec.cli.model_options import MODEL_HELP


@click.command(epilog=MODEL_HELP, params=[*chat.params, click.Argument(["words"], nargs=-1, metavar="[PROMPT]...")])
def run(words: tuple[str, ...], prompt: str | None, **values: Any) -> None:
    """The same as `chat`, with the prompt after the model's name, as in Ollama."""
    if words and prompt is not None:
        raise click.UsageError("Give the prompt once: after the model's name or with -p.")
    assert chat.callback
    chat.callback(prompt=" ".join(words) if words else prompt, **values)
