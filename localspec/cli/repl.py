"""The interactive conversation."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from localspec.api.model import Model
from localspec.cli.conversation import Conversation
from localspec.cli.display import note, show_reply
from localspec.data.request import Settings
from localspec.errors import InvalidInputError, LocalspecError
from localspec.system import files
from localspec.system.terminal import printable

_HELP = """\
/clear          Start a new conversation, with the same system message
/system [TEXT]  Show the system message, or set it; "/system none" removes it
/save FILE      Save the conversation as JSON
/load FILE      Go on with a saved conversation
/exit           Leave (or Ctrl-D)
Enter sends and Alt-Enter starts a new line; pasted text keeps its lines. Ctrl-C stops a reply.
Start a message with a space if it would look like a command."""
# A path such as /etc/hosts is a message, not a command.
_COMMAND = re.compile(r"/([a-zA-Z?]+)(?:\s+(.*))?", re.DOTALL)
_REPLY_ROOM = 1024


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not end the chat
            super().store_string(string)


class Repl:
    def __init__(self, model: Model, conversation: Conversation, settings: Settings, show_drafts: bool) -> None:
        self._model = model
        self._conversation = conversation
        self._show_drafts = show_drafts
        self._reply_room = min(settings.max_tokens or _REPLY_ROOM, model.info.context_size // 4)
        self._commands: dict[str, Callable[[str], None]] = {
            "help": self._help,
            "?": self._help,
            "clear": self._clear,
            "system": self._system,
            "save": self._save,
            "load": self._load,
            "exit": self._exit,
            "quit": self._exit,
            "bye": self._exit,
        }

    def run(self) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        session: PromptSession[str] = PromptSession(
            "> ", history=_history(), key_bindings=keys, prompt_continuation="  ", output=create_output(sys.stderr)
        )
        note("Type a message, or /help.")
        while True:
            try:
                self._handle(session.prompt())
            except KeyboardInterrupt:
                note("Ctrl-D or /exit leaves.")
            except EOFError:
                return
            except LocalspecError as error:
                click.echo(f"Error: {printable(str(error))}", err=True)

    def _handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            if command[1].lower() not in self._commands:
                raise InvalidInputError(f"There is no command /{command[1]}. /help lists them.")
            self._commands[command[1].lower()]((command[2] or "").strip())
        elif line.strip():
            self._answer(line)

    def _answer(self, question: str) -> None:
        conversation = self._conversation
        size = self._model.info.context_size
        text = ""
        conversation.add("user", question)
        try:
            if dropped := conversation.fit(self._model.count_tokens, size, self._reply_room):
                note(f"The context of {size:,} tokens is full: the model no longer sees the oldest {dropped} messages.")
            text = show_reply(self._model.stream(conversation.messages()), self._show_drafts, size).text
        finally:
            # Turns must alternate, so a question with no answer at all is taken back.
            if text:
                conversation.add("assistant", text)
            else:
                conversation.turns.pop()

    def _help(self, _: str) -> None:
        click.echo(_HELP, err=True)

    def _clear(self, _: str) -> None:
        self._conversation = Conversation(self._conversation.system)
        note("The conversation is cleared.")

    def _system(self, text: str) -> None:
        if text:
            self._conversation.system = None if text.lower() == "none" else text
        system = self._conversation.system
        note(f"System message: {system}" if system else "There is no system message.")

    def _save(self, name: str) -> None:
        path = _path(name, "save")
        if os.path.lexists(path):
            try:
                Conversation.load(path)
            except InvalidInputError:
                raise InvalidInputError(f"{path} exists and is not a saved chat. Choose another name.") from None
        self._conversation.save(path)
        note(f"Saved {len(self._conversation.turns)} messages to {path}.")

    def _load(self, name: str) -> None:
        path = _path(name, "load")
        self._conversation = Conversation.load(path)
        note(f"Loaded {len(self._conversation.turns)} messages from {path}.")

    def _exit(self, _: str) -> None:
        raise EOFError


def _path(name: str, command: str) -> Path:
    if not name:
        raise InvalidInputError(f"Name the file, as in /{command} chat.json.")
    # A file dragged onto a terminal arrives in quotes.
    return files.expand(name[1:-1] if name[0] == name[-1] and name[0] in "'\"" else name)


def _history() -> History:
    path = files.home() / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return _History(path)
