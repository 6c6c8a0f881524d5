"""`localspec chat`."""

import json
import os
import select
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

from localspec.api.model import Model
from localspec.cli.conversation import Conversation
from localspec.cli.model_options import (
    MODEL_HELP,
    Command,
    announce,
    file_option,
    model_options,
    prime_option,
    split_options,
)
from localspec.data import wire
from localspec.data.checks import check_json_size, checked_object
from localspec.data.declarations import options_of
from localspec.data.request import Settings
from localspec.errors import InvalidInputError
from localspec.system import files
from localspec.system.terminal import waiting

_INTERRUPTED = 130
_QUIET_SECONDS = 2


def _text(_context: click.Context, _option: click.Parameter, name: str | None) -> str:
    return "" if name is None else files.read_text(files.expand(name))


def _schema(context: click.Context, option: click.Parameter, name: str | None) -> Any:
    if name is None:
        return None
    check_json_size(name, text := _text(context, option, name))
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{name} is not JSON: {error}. Give a JSON Schema.") from error
    return checked_object(name, schema)


def _from_a_file(name: str, read: Callable[..., Any]) -> Callable[[Command], Command]:
    return file_option(f"--{name.replace('_', '-')}", options_of(Settings)[name].help, callback=read)


@click.command(epilog=MODEL_HELP)
@click.option("-p", "--prompt", metavar="TEXT", help="Answer this once and exit. Piped input is put after it.")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option("--json", "as_json", is_flag=True, help="Print one object: text, finish_reason, usage and timings.")
@click.option("--show-drafts", is_flag=True, help="Colour each token by where it came from.")
@_from_a_file("prediction", _text)
@_from_a_file("json_schema", _schema)
@_from_a_file("grammar", _text)
@prime_option
@model_options
def chat(prompt: str | None, system: str | None, as_json: bool, show_drafts: bool, **values: Any) -> None:
    """Chat with a model, or answer one prompt."""
    options, settings = split_options(values)
    question = _question(prompt)
    if as_json and question is None:
        raise click.UsageError("--json answers one prompt. Give it with -p, or pipe it in.")

    with Model(options, settings) as model:
        announce(model.info, settings)
        conversation = Conversation(system)
        if question is None:
            from localspec.cli.repl import Repl

            Repl(model, conversation, settings, show_drafts).run()
            return
        conversation.add("user", question)
        if as_json:
            with waiting("Writing"):
                reply = model.chat(conversation.messages())
            fields = {"usage": wire.usage(reply), **wire.extras(reply)}
            fields |= {"thinking": reply.thinking} if reply.thinking else {}
            click.echo(json.dumps({"text": reply.text, "finish_reason": reply.finish_reason, **fields}))
            return

        from localspec.cli.display import show_reply

        if not show_reply(model.stream(conversation.messages()), show_drafts, model.info.context_size).finished:
            sys.exit(_INTERRUPTED)


def _question(prompt: str | None) -> str | None:
    """The one prompt to answer, or None for a conversation."""
    at_a_terminal = sys.stdin is not None and sys.stdin.isatty()
    if prompt is None and at_a_terminal:
        return None
    piped = _read_stdin() if _should_read_stdin(prompt) else ""
    question = "\n\n".join(part for part in (prompt or "", piped.lstrip("\n").rstrip()) if part.strip())
    if not question:
        raise click.UsageError("The prompt is empty. Give some text with -p, or pipe it in.")
    return question


def _read_stdin() -> str:
    with suppress(OSError, ValueError):  # Windows cannot wait on a pipe
        if not select.select([sys.stdin], [], [], _QUIET_SECONDS)[0]:
            click.secho("Waiting for piped input. If there is none, add < /dev/null.", dim=True, err=True)
    return files.read_stream(sys.stdin.buffer, "The piped input")


def _should_read_stdin(prompt: str | None) -> bool:
    if sys.stdin is None or sys.stdin.isatty():
        return False
    # Programs that start others often leave a socket on their input, and never close it.
    return prompt is None or not stat.S_ISSOCK(os.fstat(sys.stdin.fileno()).st_mode)
