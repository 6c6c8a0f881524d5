"""A chat's turns, the part of them that fits the context, and the saved form."""

import base64
import json
import sys
from bisect import bisect_left
from collections.abc import Callable
from pathlib import Path
from typing import Any

from localspec.data.checks import check_choice, check_json_size, check_text, checked_object, invalid
from localspec.data.declarations import options_of
from localspec.data.images import MAX_IMAGES, Image, from_base64
from localspec.data.messages import Message, as_messages
from localspec.data.request import Settings
from localspec.errors import ContextOverflowError, InvalidInputError, StorageError
from localspec.system import files

# What /set can change for a reply. Token ids belong to one model, and a conversation does not.
REPLY_OPTIONS = {name: each for name, each in options_of(Settings).items() if each.has_flag and name != "logit_bias"}
_FORMAT = "localspec-chat"
_VERSION = 2
_ROLES = ("system", "user", "assistant")
# The share of the room left in use after turns are dropped. Dropping makes the model read the rest again, so it
# is done seldom.
_SHARE_AFTER_DROPPING = 0.7


class Conversation:
    def __init__(self, system: str | None = None) -> None:
        self.system = system
        self.turns: list[Message] = []
        self.model: str | None = None  # a name, or an absolute path
        self.options: dict[str, Any] = {}  # for a reply, as /set left them
        self.dropped = 0  # the oldest turns, which the model no longer sees but /save still writes

    def messages(self, first: int | None = None) -> list[Message]:
        """For the model. A reply that never got to its answer is left out, or it would teach it to say nothing."""
        turns = self.turns[self.dropped if first is None else first :]
        answered = [turn for turn in turns if turn["role"] != "assistant" or turn["content"] or "tool_calls" in turn]
        return self._system_turn() + answered

    def last_question(self) -> int | None:
        return next((at for at in reversed(range(len(self.turns))) if self.turns[at]["role"] == "user"), None)

    def fit(self, count_tokens: Callable[[list[Message]], int], context_size: int, reply_room: int) -> int:
        """Drops the oldest turns if the reply needs their room, and returns how many messages went."""

        def size(first: int) -> int:
            messages = self.messages(first)
            if sum(len(message.get("images", ())) for message in messages) > MAX_IMAGES:
                return sys.maxsize
            try:
                return count_tokens(messages)
            except ContextOverflowError:
                return sys.maxsize

        room = context_size - reply_room
        starts = [at for at in range(self.dropped, len(self.turns)) if self.turns[at]["role"] == "user"]
        if starts in ([], [self.dropped]) or size(self.dropped) <= room:
            return 0
        if size(starts[-1]) >= context_size:  # nothing is dropped for a message that cannot fit anyway
            raise ContextOverflowError(
                f"This message has {count_tokens(self.messages(starts[-1])):,} tokens and the context holds "
                f"{context_size:,}. Shorten it, or raise --ctx-size."
            )
        fitting = bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: size(at) <= _SHARE_AFTER_DROPPING * room)
        before = self.dropped
        self.dropped = starts[fitting]
        return self.dropped - before

    def save(self, path: Path) -> None:
        document = {"format": _FORMAT, "version": _VERSION, "model": self.model, "options": self.options}
        document["messages"] = self._system_turn() + self.turns
        text = json.dumps(document, ensure_ascii=False, indent=2, default=_in_base64) + "\n"
        data = text.encode("utf-8", "backslashreplace")
        if len(data) > files.MAX_TEXT_BYTES:
            raise StorageError(
                f"The chat is not saved: it is over the limit of {files.MAX_TEXT_BYTES >> 20} MiB, and would not open "
                "again. Take its images back with /undo, or start a new one with /clear."
            )
        with files.replacing(path) as partial:
            partial.write_bytes(data)

    @classmethod
    def load(cls, path: Path) -> "Conversation":
        check_json_size(str(path), text := files.read_text(path))
        conversation = cls()
        try:
            document = _migrated(json.loads(text))
            turns = _turns(document.get("messages"))
            conversation.options = _options(document.get("options") or {})
            conversation.model = document.get("model") or None
            check_text("model", conversation.model or "")
        except json.JSONDecodeError as error:
            raise InvalidInputError(f"{path} is not a chat that /save wrote: it is not JSON ({error}).") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidInputError(f"{path} is not a chat that /save wrote: {str(error).rstrip('.')}.") from error
        if turns and turns[0]["role"] == "system":
            conversation.system = turns.pop(0)["content"] or None
        conversation.turns = turns
        return conversation

    def _system_turn(self) -> list[Message]:
        return [{"role": "system", "content": self.system}] if self.system else []


def _in_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def _migrated(document: object) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'it has no "format": "{_FORMAT}"')
    version = document.get("version")
    if version in (1, "1"):  # it has no model, options or images
        return {"messages": _without_images(document.get("messages"))}
    if version not in (_VERSION, str(_VERSION)):
        raise ValueError(f"it has version {version!r} and this localspec reads up to {_VERSION}; try upgrading")
    return document


def _without_images(saved: Any) -> list[Any]:
    if not isinstance(saved, list):
        raise invalid("messages", "a list", saved)
    return [{**message, "images": None} if isinstance(message, dict) else message for message in saved]


def _turns(saved: Any) -> list[Message]:
    # `as_messages` would take an image's text for a path, and open it.
    turns = [] if saved == [] else as_messages(_without_images(saved))
    for at, turn in enumerate(turns):
        turn["role"] = turn["role"].lower()
        if turn["role"] not in _ROLES:
            raise ValueError(f"the role {turn['role'][:40]!r} is none of {', '.join(_ROLES)}")
        if images := saved[at].get("images"):
            if not isinstance(images, list) or len(images) > MAX_IMAGES or not all(isinstance(i, str) for i in images):
                raise invalid(f"messages[{at}].images", f"a list of at most {MAX_IMAGES} images in base64", images)
            turn["images"] = [from_base64(f"an image in messages[{at}]", image) for image in images]
    return turns


def _options(saved: object) -> dict[str, Any]:
    options = checked_object("options", saved)
    for name in options:
        check_choice("an option's name", name, [*REPLY_OPTIONS, "json_schema"])
    Settings().updated(options)
    return options
