"""A loaded model, with what a chat needs beyond the public `Model`."""

import os
from collections.abc import Generator, Mapping
from typing import Any

from localspec.api.model import Model
from localspec.data.events import Event
from localspec.data.messages import Message, as_messages
from localspec.data.options import LoadOptions
from localspec.data.request import Request, Settings
from localspec.errors import ModelError


def is_on_disk(name: str) -> bool:
    from localspec.hub.discover import discover
    from localspec.hub.names import find

    return os.path.isfile(name) or find(name, discover()) is not None  # noqa: PTH113


class ChatModel(Model):
    def __init__(self, options: LoadOptions, defaults: Settings, system: str) -> None:
        """`system` is for a conversation that has no system message."""
        super().__init__(options, defaults)
        if self.info.task != "generate":
            self.close()
            raise ModelError(
                f"{self.info.name} is {'an embedding' if self.info.task == 'embed' else 'a reranking'} model, which "
                "writes no text. Use it with `localspec serve`, and chat with another from `localspec list`."
            )
        self.options = options
        self.system = system
        self._as_loaded = self._defaults
        self.reads_images = self.info.projector_path is not None
        with self._shared.in_use() as engine:
            self.can_think = engine.prompter.can_think
            self.template = engine.prompter.template.source

    @property
    def settings(self) -> Settings:
        """Those in force, the model's own defaults included."""
        return self._defaults

    def set_options(self, options: Mapping[str, Any]) -> None:
        """In place of those set before. Counting tokens goes by them too."""
        self._defaults = self._as_loaded.updated(options)

    def prompt_tokens(self, messages: list[Message]) -> int:
        return self.count_tokens(self._as_sent(messages))

    def reply_to(self, messages: list[Message], *, continues: bool) -> Generator[Event, None, None]:
        return self._shared.stream(Request(as_messages(self._as_sent(messages)), self._defaults, continues=continues))

    def _as_sent(self, messages: list[Message]) -> list[Message]:
        if self.system and not any(message["role"] == "system" for message in messages[:1]):
            messages = [Message(role="system", content=self.system), *messages]
        # An earlier model of the conversation may have read images.
        return messages if self.reads_images else [{**message, "images": ()} for message in messages]
