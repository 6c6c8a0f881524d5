"""A conversation and the model that it is held with, whether for one answer or many."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from localspec.cli.chat.attachments import Attachment, is_an_image, named_files, question_of, read_attachment
from localspec.cli.chat.choice import Choice
from localspec.cli.chat.conversation import Conversation
from localspec.cli.chat.display import Shown, View, note, show_reply
from localspec.cli.chat.keeping import KeptFile
from localspec.cli.chat.model import ChatModel
from localspec.cli.model_options import announce
from localspec.data.events import Event
from localspec.data.messages import Message
from localspec.errors import InvalidInputError
from localspec.system import files

_REPLY_ROOM = 1024
Show = Callable[[Generator[Event, None, None], View, int], Shown]


class Session:
    def __init__(self, choice: Choice, conversation: Conversation, view: View, kept: KeptFile | None) -> None:
        self.choice = choice
        self.conversation = conversation
        self.view = view
        self.kept = kept
        self.attachments: list[Attachment] = []  # for the next message
        self._model: ChatModel | None = None

    @property
    def model(self) -> ChatModel:
        """Loaded on first use, and again after a switch that failed."""
        return self._model or self.load(self.choice)

    def load(self, choice: Choice) -> ChatModel:
        """The earlier model goes first, since both may not fit in memory."""
        configured = choice.configured()
        self.close()
        model = ChatModel(*configured)
        model.set_options(self.conversation.options)
        self._model = model
        self.choice = choice
        announce(model.info, model.settings)
        self.take_up(self.conversation)
        return model

    def switch_to(self, name: str) -> None:
        """Without the options that name files or tokens of the earlier model."""
        from localspec.backend.header import read_header
        from localspec.hub.names import resolve

        named = [each for each in ("draft", "mmproj") if getattr(self.choice.options, each) != "none"]
        choice = self.choice.without("lora", "chat_template", *named).with_option("model", name)
        choice = choice._replace(settings=replace(choice.settings, logit_bias={}))
        options = choice.configured().options
        # Before the loaded model goes, so that a slip of the finger does not cost it.
        read_header(resolve(options.model, with_head=options.draft == "auto"), skim=True)
        self.load(choice)

    def take_up(self, conversation: Conversation) -> None:
        model = self.model
        model.set_options(conversation.options)
        self.conversation = conversation
        conversation.dropped = 0
        conversation.model = _lasting_name(model)
        if not model.reads_images and any("images" in turn for turn in conversation.turns):
            note(f"{model.info.name} does not read images, so it sees only the text of this conversation.")

    def set_options(self, options: Mapping[str, Any]) -> None:
        """In place of those set before."""
        self.model.set_options(options)
        self.conversation.options = dict(options)

    def check_readable(self, attachments: Sequence[Attachment]) -> None:
        for name, content in attachments:
            if not isinstance(content, str) and not self.model.reads_images:
                raise InvalidInputError(
                    f"{self.model.info.name} does not read images, so {name} cannot be attached. Use a vision model, "
                    "with its mmproj file beside it or named in --mmproj."
                )

    def attach(self, paths: Sequence[Path]) -> None:
        """All of them, or none."""
        attachments = [read_attachment(path) for path in paths]
        self.check_readable(attachments)
        self.attachments += attachments

    def with_its_files_attached(self, text: str) -> str:
        rest, paths = named_files(text, images=self.model.reads_images, marked=self.view.is_interactive)
        if paths:
            self.attach(paths)
            note(f"Attached {', '.join(path.name for path in paths)}.")
        elif self.view.is_interactive and any(map(is_an_image, named_files(text, images=True, marked=False)[1])):
            note(f"{self.model.info.name} does not read images, so it gets only the file's name.")
        return rest

    def ask(self, text: str, show: Show = show_reply) -> Shown:
        question = question_of(text, self.attachments)
        self.attachments = []
        return self.answer([*self.conversation.turns, question], show)

    def answer(self, turns: list[Message], show: Show = show_reply) -> Shown:
        """Makes these the conversation, and adds a reply or goes on with the last. A failure changes nothing."""
        model = self.model
        conversation = self.conversation
        size = model.info.context_size
        continues = turns[-1]["role"] == "assistant"
        before = conversation.turns, conversation.dropped
        conversation.turns = turns
        try:
            reply_room = min(model.settings.max_tokens or _REPLY_ROOM, size // 4)
            if conversation.fit(model.prompt_tokens, size, reply_room):
                note(
                    f"The context of {size:,} tokens is full: the model no longer sees the oldest "
                    f"{conversation.dropped} messages. {self.view.spelled('ctx_size')} N makes more room."
                )
            shown = show(model.reply_to(conversation.messages(), continues=continues), self.view, size)
        except BaseException:
            conversation.turns, conversation.dropped = before
            raise
        turn = turns.pop().copy() if continues else Message(role="assistant", content="")
        turn["content"] += shown.text
        if shown.thinking:
            turn["reasoning_content"] = turn.get("reasoning_content", "") + shown.thinking
        turns.append(turn)
        return shown

    def save_if_kept(self) -> None:
        if self.kept:
            self.kept.save(self.conversation)

    def close(self) -> None:
        if self._model:
            self._model.close()
            self._model = None


def _lasting_name(model: ChatModel) -> str:
    """One that means the same model in another working folder. Only a name leads to an Ollama model's settings."""
    from localspec.hub.catalog import DEFAULT_MODEL

    name = os.fspath(model.options.model or DEFAULT_MODEL)
    path = model.info.path
    return name if path.is_absolute() and path != files.expand(name) else str(path.absolute())
