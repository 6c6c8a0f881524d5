"""What Tab offers."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from localspec.cli.chat import setting
from localspec.cli.chat.commands import BY_NAME, COMMANDS
from localspec.cli.chat.showing import TOPICS
from localspec.errors import LocalspecError
from localspec.hub import catalog
from localspec.hub.discover import discover
from localspec.hub.model_settings import read_sections

_THINKING = ("on", "off", "default", "hide", "show", *setting.EFFORTS)
_SET_ONLY = ("system", "format", "noformat", "nothink", "parameter")


class ChatCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        *before, word = re.split(r"(?<!\\)\s+", document.text_before_cursor)
        command = BY_NAME.get(before[0][1:].lower()) if before and before[0].startswith("/") else None
        if command:
            arguments = " ".join(before[1:])
            yield from _fitting(word, _choices(command.name, arguments))
            if "FILE" in command.arguments or (command.name == "model" and "/" in word):
                yield from _paths(word)
        elif word.startswith("@"):
            yield from _paths(word[1:])
        elif not before and (names := list(_fitting(word, _commands(word)))):
            yield from names
        elif word.startswith(("/", "./", "../", "~/")):
            yield from _paths(word)


def _commands(word: str) -> dict[str, str]:
    """The aliases only where no command fits."""
    if not word.startswith("/"):
        return {}
    names = {f"/{command.name}": command.help for command in COMMANDS if command.name.startswith(word[1:].lower())}
    return names or {f"/{name}": command.help for name, command in BY_NAME.items()}


def _choices(command: str, arguments: str) -> Mapping[str, str]:
    """Each with a description."""
    if command == "set":
        name, value = setting.assignment(arguments)
        if name:
            return {} if value else dict.fromkeys(_values(name), "")
        options = {name: option.help for name, option in setting.OPTIONS.items()}
        switches = {name: said for name, (_, said) in setting.SWITCHES.items()}
        return options if arguments else options | switches | dict.fromkeys(_SET_ONLY, "")
    if arguments:
        return {}
    if command == "model":
        return _models()
    fixed: dict[str, Iterable[str]] = {
        "think": _THINKING,
        "show": TOPICS,
        "system": ["none"],
        "help": [*(each.name for each in COMMANDS), "keys"],
    }
    return dict.fromkeys(fixed.get(command, ()), "")


def _values(name: str) -> Iterable[str]:
    special: dict[str, Iterable[str]] = {"think": _THINKING, "format": ["json", "none"], "system": ["none"]}
    if name in special or name not in setting.OPTIONS:
        return special.get(name, ())
    if name == "draft":
        return ["auto", "none", *_models()]
    kind = setting.OPTIONS[name].kind
    words = setting.EFFORTS if name == "reasoning_effort" else kind.choices
    return [*(("on", "off") if kind.parse is bool else words), "default"]


def _models() -> dict[str, str]:
    on_disk = {model.name: "on this machine" for model in discover()}
    with suppress(LocalspecError):  # /model names the mistake
        on_disk |= {alias: section.model for section in read_sections() for alias in section.aliases}
    return on_disk | {entry.name: "to download" for entry in catalog.entries() if entry.name not in on_disk}


def _fitting(word: str, choices: Mapping[str, str]) -> Iterator[Completion]:
    for choice, description in choices.items():
        if choice.lower().startswith(word.lower()):
            yield Completion(choice, -len(word), display_meta=description)


def _paths(word: str) -> Iterator[Completion]:
    for found in PathCompleter(expanduser=True).get_completions(Document(word.replace("\\ ", " ")), CompleteEvent()):
        ending = os.sep if found.display_text.endswith("/") else ""
        yield Completion(found.text.replace(" ", "\\ ") + ending, display=found.display)
