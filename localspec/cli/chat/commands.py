"""The commands of the interactive chat. /help and Tab both read the table at the end."""

import difflib
import os
import shutil
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from localspec.cli.chat import setting
from localspec.cli.chat.attachments import typed_path, typed_paths
from localspec.cli.chat.conversation import Conversation
from localspec.cli.chat.display import Shown, note
from localspec.cli.chat.keeping import KeptFile, is_a_chats_name
from localspec.cli.chat.model import is_on_disk
from localspec.cli.chat.session import Session
from localspec.cli.chat.showing import recall, say, show_command
from localspec.cli.list_models import list_models
from localspec.cli.model_options import announce
from localspec.errors import InvalidInputError

_QUOTED_LENGTH = 50
_KEYS = '''\
Enter sends. For several lines, paste them, use Alt-Enter, or put """ before and after.
Drag a file in, or write @FILE, to attach it. Tab completes commands, options and files.
Up and Ctrl-R find earlier messages, Ctrl-G opens your editor, and Ctrl-C stops a reply.
Start a message with a space if it would look like a command.'''


class Command(NamedTuple):
    name: str
    arguments: str
    help: str
    run: Callable[[Session, str], None]
    aliases: Sequence[str] = ()


def command_named(name: str) -> Command:
    if command := BY_NAME.get(name.lower()):
        return command
    close = difflib.get_close_matches(name[:100].lower(), BY_NAME, n=1, cutoff=0.7)
    guess = f"Did you mean /{close[0]}? " if close else ""
    raise InvalidInputError(f"There is no command /{name[:100]}. {guess}/help lists them.")


def note_if_unanswered(shown: Shown) -> None:
    if not shown.text:
        note("Your message stays in the conversation: /retry asks again, and /undo takes it back.")


def attach(session: Session, paths: Sequence[Path]) -> None:
    session.attach(paths)
    note_attachments(session)


def note_attachments(session: Session) -> None:
    note(f"Attached to your next message: {', '.join(each.name for each in session.attachments)}.")


def _attach(session: Session, argument: str) -> None:
    if not argument:
        raise InvalidInputError("Name a text file or an image, as in /attach notes.txt.")
    attach(session, typed_paths(argument))


def _last_question(session: Session, verb: str) -> int:
    if (at := session.conversation.last_question()) is None:
        raise InvalidInputError(f"There is nothing to {verb} yet. Type a message first.")
    return at


def _retry(session: Session, _: str) -> None:
    turns = session.conversation.turns
    at = _last_question(session, "retry")
    shown = session.answer(turns[: at + 1])
    if not shown.text and any(turn["content"] for turn in turns[at + 1 :]):
        session.conversation.turns = turns
        note("The earlier reply stays.")
        return
    note_if_unanswered(shown)
    settings = session.model.settings
    if shown.text and shown.text == turns[-1]["content"]:
        if settings.temperature == 0:
            note("At temperature 0 the reply is always the same. /set temperature 0.8 lets it vary.")
        elif settings.seed is not None:
            note("With a seed the reply is always the same. /set seed none lets it vary.")


def _continue(session: Session, _: str) -> None:
    _last_question(session, "continue")
    turns = session.conversation.turns
    if turns[-1]["role"] != "assistant" or not turns[-1]["content"]:
        raise InvalidInputError("The last message has no answer to continue. /retry asks again.")
    if not session.answer(list(turns)).text:
        note("The model added nothing.")


def _undo(session: Session, _: str) -> None:
    if session.attachments:
        note(f"{session.attachments.pop().name} is no longer attached.")
        return
    conversation = session.conversation
    at = _last_question(session, "undo")
    last_line = conversation.turns[at]["content"].rpartition("\n")[2].strip("`")  # not an attached file's fence
    del conversation.turns[at:]
    if conversation.dropped >= at:
        conversation.dropped = 0
    quoted = f'"{last_line[:_QUOTED_LENGTH]}{"..." * (len(last_line) > _QUOTED_LENGTH)}"'
    note(f"Took back {quoted if last_line else 'the last message'} and its reply.")


def _clear(session: Session, _: str) -> None:
    conversation = Conversation(session.conversation.system)
    conversation.options = session.conversation.options
    _replace(session, conversation)
    note("The conversation is cleared.")


def _replace(session: Session, conversation: Conversation) -> None:
    """A kept conversation is never written over by another."""
    had_turns = bool(session.conversation.turns)
    session.take_up(conversation)
    session.attachments = []
    if (kept := session.kept) and had_turns:
        session.kept = KeptFile.new() if kept.is_in_the_store else None
        note(f"The earlier conversation stays in {kept.path}.{'' if session.kept else ' This one is not being saved.'}")


def _model(session: Session, name: str) -> None:
    if not name:
        announce(session.model.info, session.model.settings)
        note("/model NAME switches to another, and /list shows those on this machine.")
        return
    path = typed_path(name)
    session.switch_to(str(path) if os.path.isfile(path) else name)  # noqa: PTH113
    if session.conversation.turns:
        note("The conversation is kept. /retry has this model answer the last message.")


def _list(_session: Session, _: str) -> None:
    click.get_current_context().invoke(list_models)


def _save(session: Session, name: str) -> None:
    count = len(session.conversation.turns)
    path = typed_path(name) if name else None
    if path is None or (session.kept and os.path.realpath(path) == os.path.realpath(session.kept.path)):
        kept = session.kept or KeptFile.new()
        kept.save(session.conversation)
        session.kept = kept
        note(f"{f'Saved {count} messages. ' * bool(count)}This chat is saved after each reply, in {kept.path}.")
        note(f"To go on another day: localspec chat --continue{'' if kept.is_in_the_store else f' {kept.path}'}")
        return
    if os.path.lexists(path):
        try:
            Conversation.load(path)
        except InvalidInputError:
            raise InvalidInputError(f"{path} exists and is not a saved chat. Choose another name.") from None
    session.conversation.save(path)
    note(f"Saved {count} messages to {path}.")


def _load(session: Session, name: str) -> None:
    if not name:
        raise InvalidInputError("Name the file, as in /load chat.json. For a model, use /model NAME.")
    path = typed_path(name)
    if not is_a_chats_name(str(path)) and is_on_disk(str(path)):  # as in Ollama
        _model(session, name)
        return
    conversation = Conversation.load(path)
    its_model = conversation.model
    _replace(session, conversation)
    recall(session)
    note(f"Loaded {len(conversation.turns)} messages from {path}.")
    if its_model not in (None, conversation.model):
        note(f"It was held with another model. To switch: /model {its_model}")


def _help(_session: Session, topic: str) -> None:
    topic = topic.lower().lstrip("/")
    if topic in ("keys", "shortcuts"):
        say(_KEYS)
    elif topic == "set":
        rows = {
            f"/set {name} {option.metavar or '|'.join(option.kind.choices or ('on', 'off'))}": option.help
            for name, option in setting.OPTIONS.items()
        }
        rows |= {"/set system TEXT": "The same as /system.", "/set format json|none": "Make each answer a JSON object."}
        rows |= {f"/set {name}": said for name, (_, said) in setting.SWITCHES.items()}
        say(f'{_columns(rows)}\nThe value "default" takes a change back.')
    else:
        listed = [command_named(topic)] if topic else COMMANDS
        say(_columns({f"/{command.name} {command.arguments}": command.help for command in listed}))
        if not topic:
            say(f"\n{_KEYS}")


def _columns(rows: dict[str, str]) -> str:
    indent = max(map(len, rows)) + 2
    width = max(shutil.get_terminal_size().columns - 1, indent + 20)
    return "\n".join(
        textwrap.fill(text, width, initial_indent=f"{name:{indent}}", subsequent_indent=" " * indent)
        for name, text in rows.items()
    )


def _exit(_session: Session, _: str) -> None:
    raise EOFError


COMMANDS = [
    Command("attach", "FILE...", "Send text files or images with the next message", _attach, ["image", "read"]),
    Command("retry", "", "Answer the last message again", _retry, ["regen"]),
    Command("continue", "", "Go on with a reply that was cut off", _continue),
    Command("undo", "", "Take back the last attachment, or message and reply", _undo),
    Command("clear", "", "Start again, with the same system message and options", _clear, ["new"]),
    Command("system", "[TEXT]", 'Show the system message, or set it; "none" removes it', setting.system_command),
    Command("think", "[on|off|...]", "Thinking: on, off, an effort such as low, hide or show", setting.think_command),
    Command("set", "[NAME VALUE]", "Show the options, or change one; /help set lists them", setting.set_command),
    Command("show", "[TOPIC]", "info, chat, parameters, system, template or license", show_command),
    Command("model", "[NAME]", "Switch to another model, and keep the conversation", _model),
    Command("list", "", "List the models on this machine", _list),
    Command("save", "[FILE]", "Save the conversation. With no FILE, --continue finds it", _save),
    Command("load", "FILE", "Go on with a saved conversation", _load),
    Command("help", "[COMMAND]", "This list (or /?)", _help, ["?"]),
    Command("exit", "", "Leave (or /bye, or Ctrl-D)", _exit, ["bye", "quit"]),
]
BY_NAME = {name: command for command in COMMANDS for name in (command.name, *command.aliases)}
