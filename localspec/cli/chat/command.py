"""The command line of `localspec chat`, and answering once."""

import json
import os
import select
import stat
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from typing import Any

import click

from localspec.cli.chat.attachments import Attachment, read_attachment
from localspec.cli.chat.choice import Choice
from localspec.cli.chat.conversation import Conversation
from localspec.cli.chat.display import Shown, View, show_reply
from localspec.cli.chat.keeping import KeptFile, is_a_chats_name
from localspec.cli.chat.model import is_on_disk
from localspec.cli.chat.session import Session
from localspec.cli.chat.setting import ANY_OBJECT
from localspec.cli.completion import file_names
from localspec.cli.model_options import (
    MODEL_HELP,
    Command,
    file_option,
    model_options,
    prime_option,
    split_options,
)
from localspec.cli.variables import is_from_a_variable, is_given
from localspec.data import wire
from localspec.data.checks import check_json_size, checked_object
from localspec.data.declarations import options_of
from localspec.data.events import Event
from localspec.data.request import Settings
from localspec.errors import InvalidInputError, ModelError
from localspec.system import files
from localspec.system.terminal import waiting

_INTERRUPTED = 130
_QUIET_SECONDS = 2
_LATEST = ""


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


def _attachments(_context: click.Context, _option: click.Parameter, names: Sequence[str]) -> list[Attachment]:
    return [read_attachment(files.expand(name)) for name in names]


@click.command(epilog=MODEL_HELP)
@click.option("-p", "--prompt", metavar="TEXT", help="Answer this once and exit. Piped input is put after it.")
@click.option("--system", metavar="TEXT", help="The system message.")
@click.option(
    "-a",
    "--attach",
    "attachments",
    metavar="FILE",
    multiple=True,
    shell_complete=file_names,
    callback=_attachments,
    help="Send this text file or image with the first message. Repeatable.",
)
@click.option(
    "--continue",
    "continued",
    metavar="[FILE.json]",
    is_flag=False,
    flag_value=_LATEST,
    shell_complete=file_names,
    help="Go on with the chat in this file, or the latest in the store, or start one. It is saved after each reply.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one object: text, finish_reason, usage and timings.")
@click.option("--show-drafts", is_flag=True, help="Colour each token by where it came from.")
@click.option("--hide-thinking", "--hidethinking", is_flag=True, help="Let the model think, and show only its answer.")
@click.option("--verbose", is_flag=True, help="Give the prompt's size and time too.")
@click.option("--format", "form", type=click.Choice(["json"], case_sensitive=False), help="Answer with a JSON object.")
@_from_a_file("prediction", _text)
@_from_a_file("json_schema", _schema)
@_from_a_file("grammar", _text)
@prime_option
@model_options
def chat(
    prompt: str | None,
    system: str | None,
    attachments: list[Attachment],
    continued: str | None,
    as_json: bool,
    show_drafts: bool,
    hide_thinking: bool,
    verbose: bool,
    form: str | None,
    **values: Any,
) -> None:
    """Chat with a model, or answer one prompt."""
    piped = _piped_text(prompt, bool(attachments))
    if as_json and piped is None:
        raise click.UsageError("--json answers one prompt. Give it with -p, or pipe it in.")
    if form and values["json_schema"] is None:
        values["json_schema"] = ANY_OBJECT
    kept, conversation, values["model"] = _resumed(continued, values["model"])
    if system is not None and not (conversation.system and is_from_a_variable("system")):
        conversation.system = system
    options, settings = split_options(values)
    conversation.options = {
        name: value
        for name, value in conversation.options.items()
        if not _is_on_the_command_line(name) and not (name == "json_schema" and settings.holds_the_answer)
    }
    view = View(
        is_interactive=piped is None,
        show_drafts=show_drafts,
        hide_thinking=hide_thinking,
        statistics="verbose" if verbose else "brief",
    )
    choice = Choice(options, settings, frozenset(filter(is_given, values)))

    with closing(Session(choice, conversation, view, kept)) as session:
        session.load(choice)
        session.check_readable(attachments)
        session.attachments += attachments
        if piped is None:
            from localspec.cli.chat import repl

            repl.run(session)
            return
        question = "\n\n".join(part for part in (session.with_its_files_attached(prompt or ""), piped) if part.strip())
        shown = session.ask(question, _print_json if as_json else show_reply)
        session.save_if_kept()
    if not shown.reply:
        sys.exit(_INTERRUPTED)


def _is_on_the_command_line(name: str) -> bool:
    return is_given(name) and not is_from_a_variable(name)


def _resumed(name: str | None, model: str | None) -> tuple[KeptFile | None, Conversation, str | None]:
    """What --continue names, and the model to go on with."""
    if name is None:
        return None, Conversation(), model
    is_named = model is not None and not is_from_a_variable("model")
    if name != _LATEST and not is_a_chats_name(name):
        if is_named:
            raise click.UsageError(f"--continue takes a .json file or nothing, not {name[:100]!r}. Put it last.")
        model = name  # as in `chat --continue smollm2`
        name = _LATEST
        is_named = True
    kept = KeptFile.latest() if name == _LATEST else KeptFile(files.expand(name))
    conversation = kept.open()
    if conversation.model and not is_named:
        model = conversation.model
        if not is_on_disk(model):  # a file from elsewhere must not start a download
            raise ModelError(
                f"{kept.path} is a chat with {model[:200]}, which is not on this machine. Name a model to go on with."
            )
    return kept, conversation, model


def _print_json(events: Generator[Event, None, None], _view: View, _context_size: int) -> Shown:
    with closing(events), waiting("Writing"):
        reply = next(event.reply for event in events if event.reply)
    fields = {"usage": wire.usage(reply), **wire.extras(reply)}
    fields |= {"thinking": reply.thinking} if reply.thinking else {}
    click.echo(json.dumps({"text": reply.text, "finish_reason": reply.finish_reason, **fields}))
    return Shown(reply.text, reply.thinking, reply)


def _piped_text(prompt: str | None, has_attachments: bool) -> str | None:
    """For one answer, which may be empty, or None for a conversation."""
    at_a_terminal = sys.stdin is not None and sys.stdin.isatty()
    if prompt is None and at_a_terminal:
        return None
    piped = _read_stdin().lstrip("\n").rstrip() if _should_read_stdin(prompt) else ""
    if not (piped or (prompt or "").strip() or has_attachments):
        raise click.UsageError("The prompt is empty. Give some text with -p, or pipe it in.")
    return piped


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
