"""A chat's turns, the part of them that fits the context, and the saved form."""

import json
import sys
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path

from localspec.data.checks import check_json_size
from localspec.data.messages import Message, as_messages
from localspec.errors import ContextOverflowError, InvalidInputError
from localspec.system import files

_FORMAT = "localspec-chat"
_VERSION = 1
_ROLES = ("system", "user", "assistant")
# The share of the room left in use after turns are dropped. Dropping makes the model read the rest again, so it
# is done seldom.
_SHARE_AFTER_DROPPING = 0.7


class Conversation:
    def __init__(self, system: str | None = None) -> None:
        self.system = system
        self.turns: list[Message] = []
        self._dropped = 0  # the oldest turns, which the model no longer sees but /save still writes

    def add(self, role: str, content: str) -> None:
        self.turns.append({"role": role, "content": content})

    def messages(self, first: int | None = None) -> list[Message]:
        system: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        return system + self.turns[self._dropped if first is None else first :]

    def fit(self, count_tokens: Callable[[list[Message]], int], context_size: int, reply_room: int) -> int:
        """Drops the oldest turns if the reply needs their room, and returns how many messages went."""

        def size(first: int) -> int:
            try:
                return count_tokens(self.messages(first))
            except ContextOverflowError:
                return sys.maxsize

        room = context_size - reply_room
        starts = [at for at in range(self._dropped, len(self.turns)) if self.turns[at]["role"] == "user"]
        if size(self._dropped) <= room:
            return 0
        if size(starts[-1]) >= context_size:  # nothing is dropped for a message that cannot fit anyway
            count_tokens(self.messages(starts[-1]))
            raise ContextOverflowError(
                f"This message has {size(starts[-1]):,} tokens and the context holds {context_size:,}. "
                "Shorten it, or raise --ctx-size."
            )
        fitting = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: size(at) <= _SHARE_AFTER_DROPPING * room)
        before = self._dropped
        self._dropped = starts[fitting]
        return self._dropped - before

    def save(self, path: Path) -> None:
        document = {"format": _FORMAT, "version": _VERSION, "messages": self.messages(0)}
        with files.replacing(path) as partial:
            partial.write_text(json.dumps(document, ensure_ascii=False, indent=2) + "\n", "utf-8", "backslashreplace")

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        check_json_size(str(path), text := files.read_text(path))
        try:
            document = json.loads(text)
            if not isinstance(document, dict) or document.get("format") != _FORMAT:
                raise ValueError(f'it has no "format": "{_FORMAT}"')
            version = document.get("version")
            if version not in (_VERSION, str(_VERSION)):
                raise ValueError(f"it has version {version!r} and this localspec reads {_VERSION}; try upgrading")
            messages = [] if document.get("messages") == [] else as_messages(list(document.get("messages", ())))
            for message in messages:
                message["role"] = message["role"].lower()
                if message["role"] not in _ROLES:
                    raise ValueError(f"the role {message['role'][:40]!r} is none of {', '.join(_ROLES)}")
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidInputError(f"{path} is not a chat that /save wrote: {str(error).rstrip('.')}.") from error
        conversation = cls(messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None)
        conversation.turns = messages
        return conversation
