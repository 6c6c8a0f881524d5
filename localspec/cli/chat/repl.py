"""The interactive conversation."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from localspec.cli.chat import commands
from localspec.cli.chat.attachments import dragged_paths, marked_paths
from localspec.cli.chat.display import note
from localspec.cli.chat.editor import line_editor, without_echo
from localspec.cli.chat.session import Session
from localspec.cli.chat.setting import unquoted
from localspec.cli.chat.showing import recall
from localspec.errors import ContextOverflowError, InvalidInputError, LocalspecError

# A path such as /etc/hosts is not a command.
_COMMAND = re.compile(r"/([a-zA-Z?]+)(?:\s+(.*))?", re.DOTALL)


def run(session: Session) -> None:
    editor = line_editor(lambda: session.view.keeps_history)
    _greet(session)
    while True:
        try:
            line = editor.prompt()
            with without_echo(), _errors_shown(is_a_message=not line.startswith("/")):
                handle(session, line)
            with _errors_shown(is_a_message=False):
                session.save_if_kept()
        except KeyboardInterrupt:
            note("Ctrl-D or /exit leaves.")
        except EOFError:
            return


@contextmanager
def _errors_shown(*, is_a_message: bool) -> Iterator[None]:
    try:
        yield
    except LocalspecError as error:
        note(f"Error: {error}", dim=False)
        if isinstance(error, ContextOverflowError):
            note("/set ctx_size N raises it without leaving the chat.")
        if is_a_message:
            note("The conversation is as it was, without this message or its files. Up brings the text back.")


def _greet(session: Session) -> None:
    if session.kept and session.conversation.turns:
        recall(session)
        note(f"Going on with the {len(session.conversation.turns)} messages in {session.kept.path}.")
    elif session.kept:
        note(f"This is a new chat. It is saved after each reply, in {session.kept.path}.")
    if session.attachments:
        commands.note_attachments(session)
    note("Type a message, or /help.")


def handle(session: Session, line: str) -> None:
    if found := _COMMAND.fullmatch(line):
        command = commands.command_named(found[1])
        argument = (found[2] or "").strip()
        if argument and not command.arguments:
            raise InvalidInputError(f"/{command.name} takes nothing after it. Start a message with a space to send it.")
        command.run(session, argument)
    elif paths := dragged_paths(line) or marked_paths(line):
        commands.attach(session, paths)
    elif (text := unquoted(line)).strip() or session.attachments:
        commands.note_if_unanswered(session.ask(session.with_its_files_attached(text)))
