"""/show: what there is to know about the model and the conversation."""

from collections.abc import Callable

import click

from localspec.cli.chat.display import note
from localspec.cli.chat.session import Session
from localspec.cli.chat.setting import show_options, system_command
from localspec.data.messages import Message
from localspec.errors import InvalidInputError
from localspec.system.terminal import printable

_RECALLED_CHARACTERS = 600


def show_command(session: Session, argument: str) -> None:
    topic = argument.lower() or "info"
    if topic not in TOPICS:
        raise InvalidInputError(f"/show takes one of {', '.join(TOPICS)}.")
    TOPICS[topic](session)


def recall(session: Session) -> None:
    """The last exchange, to pick up the thread."""
    conversation = session.conversation
    for turn in conversation.turns[conversation.last_question() or 0 :]:
        note(_as_text(turn, _RECALLED_CHARACTERS))


def say(text: str) -> None:
    click.echo(printable(text), err=True)


def _as_text(turn: Message, max_characters: int | None = None) -> str:
    text = turn["content"]
    if max_characters and len(text) > max_characters:
        text = f"...{text[-max_characters:]}"
    text = "[image] " * len(turn.get("images", ())) + text
    return f"> {text}" if turn["role"] == "user" else text or "[no answer]"


def _info(session: Session) -> None:
    from localspec.backend.header import read_header

    model = session.model
    info = model.info
    header = read_header(info.path, skim=True)
    conversation = session.conversation
    used = model.prompt_tokens(conversation.messages()) if conversation.turns else 0
    rows = {
        "Model": info.name,
        "File": info.path,
        "Architecture": f"{header.architecture}, {header.quantization}",
        "Draft": info.draft_name or "none",
        "Context": f"{used:,} of {info.context_size:,} tokens in use; trained on {header.number('context_length'):,}",
        "Thinks": "yes" if model.can_think else "no",
        "Reads images": "yes" if model.reads_images else "no",
        "Saved in": session.kept.path if session.kept else "nothing, until you /save",
    }
    say("\n".join(f"{name:14}{value}" for name, value in rows.items()))


def _chat(session: Session) -> None:
    say("\n\n".join(map(_as_text, session.conversation.turns)) or "Nothing has been said yet.")


def _licence(session: Session) -> None:
    from localspec.backend.header import read_header

    metadata = read_header(session.model.info.path, skim=True).metadata
    stated = [metadata.get(f"general.license{key}") for key in ("", ".name", ".link")]
    say(", ".join(each for each in stated if isinstance(each, str)) or "The model's file names no licence.")


TOPICS: dict[str, Callable[[Session], None]] = {
    "info": _info,
    "chat": _chat,
    "parameters": show_options,
    "system": lambda session: system_command(session, ""),
    "template": lambda session: say(session.model.template),
    "license": _licence,
}
