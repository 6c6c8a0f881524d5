"""A chat that the user asked to keep. It is saved after every change, in a file of theirs or in the store."""

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from localspec.cli.chat.conversation import Conversation
from localspec.cli.chat.display import note
from localspec.errors import InvalidInputError
from localspec.system import files


class _Stamp(NamedTuple):
    modified: int
    size: int


class KeptFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._stamp = _stamp(path)
        self._saved = _contents(Conversation())

    @classmethod
    def new(cls) -> "KeptFile":
        return cls(_unused(_folder() / time.strftime("%Y-%m-%d-%H%M%S.json")))

    @classmethod
    def latest(cls) -> "KeptFile":
        """Of those in the store, or a new one."""
        saved = [(stamp, path) for path in _folder().glob("[!.]*.json") if (stamp := _stamp(path))]
        return cls(max(saved)[1]) if saved else cls.new()

    @property
    def is_in_the_store(self) -> bool:
        return self.path.parent == _folder()

    def open(self) -> Conversation:
        if self._stamp and self._stamp.size:
            conversation = Conversation.load(self.path)
            self._saved = _contents(conversation)
            return conversation
        if not self.is_in_the_store and not os.access(self.path.parent, os.W_OK):
            raise InvalidInputError(f"The chat cannot be saved as {self.path}. Choose a folder that you can write to.")
        return Conversation()

    def save(self, conversation: Conversation) -> None:
        if _contents(conversation) == self._saved or not (self._stamp or conversation.turns):
            return
        if _stamp(self.path) not in (self._stamp, None):
            changed = self.path
            self.path = _unused(changed)
            note(f"Another program changed {changed}, so this chat is now saved in {self.path}.")
        if self.is_in_the_store:
            with files.storage_errors(self.path):
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        conversation.save(self.path)
        self._stamp = _stamp(self.path)
        self._saved = _contents(conversation)


def is_a_chats_name(name: str) -> bool:
    """Rather than a model's."""
    path = files.expand(name)
    return path.suffix.lower() == ".json" or (path.suffix.lower() != ".gguf" and os.path.isfile(path))  # noqa: PTH113


def _contents(conversation: Conversation) -> object:
    return conversation.system, list(conversation.turns), conversation.model, dict(conversation.options)


def _folder() -> Path:
    return files.home() / "chats"


def _stamp(path: Path) -> _Stamp | None:
    with suppress(OSError, ValueError):
        state = path.stat()
        return _Stamp(state.st_mtime_ns, state.st_size)
    return None


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))
