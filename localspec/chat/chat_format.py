"""One template with one tokenizer: from a conversation to a prompt, and to what its reply can hold."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from localspec.chat.formats.description import Span
from localspec.chat.formats.markup import tags
from localspec.chat.formats.parser import UNNAMED_THOUGHTS, Expectation
from localspec.chat.grammars.tool_schema import ToolSchema
from localspec.chat.renderer import Renderer
from localspec.chat.special_text import SpecialText
from localspec.chat.template import CHATML, CHATML_STOP, ChatTemplate, Turn
from localspec.contracts.text import Tokenizer
from localspec.data.messages import Message
from localspec.data.request import Settings


class ChatPrompt(NamedTuple):
    parts: list[str]  # no special token spans two
    expected: Expectation


class ChatFormat:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._renderer = Renderer(template)
        learnt = self._renderer.format
        ends = {text for text, token in tokenizer.controls.items() if tokenizer.is_end(token)}
        stops = (*learnt.stops, *([CHATML_STOP] if template.source is CHATML else []))
        form = replace(learnt.before([*ends, *stops]), stops=stops)
        markup = "\n".join([*form.markup(), *(tag for span in UNNAMED_THOUGHTS for tag in span)])
        # The parser must see these, and since they would show no text otherwise, none of them is ever text.
        hidden = [text for text in tokenizer.controls if text in markup and text not in ends]
        tokenizer.spell_out(hidden)
        self.format = replace(form, noise=tuple(dict.fromkeys([*form.noise, *hidden])))

    def prompt(self, messages: Sequence[Message], settings: Settings, continues: bool) -> ChatPrompt:
        special = _NOTHING_SPECIAL if settings.parse_special else self._special_text
        turns = [special.marked_turn(cast(Turn, message)) for message in messages]
        prefill = turns.pop()["content"] if continues else ""
        functions = [tool["function"] for tool in settings.callable_tools]
        think = settings.think
        if think is None and settings.reasoning_effort:
            think = settings.reasoning_effort != "none"
        variables = {
            **self._renderer.thinking_variables(think, settings.reasoning_effort),
            **special.marked(settings.chat_template_kwargs),
        }
        text = self._renderer.render(turns, special.marked(settings.tools) if functions else [], variables)
        open_thought = next((span for span in self.format.thoughts if _ends_with(text, span.opener)), None)
        # Some templates start the thinking whatever they are told.
        if open_thought and (continues or variables.get("enable_thinking") is False):
            text += open_thought.closer
            open_thought = None
        expected = Expectation(
            format=self.format,
            tools={function["name"]: ToolSchema(function["parameters"]) for function in functions},
            open_thought=open_thought,
            may_think=not continues and not any(self._is_closed(text, span) for span in self.format.thoughts),
            is_continued=continues,
            is_held=settings.holds_the_answer,
        )
        if continues:
            text += self.format.answer.opener + prefill
        return ChatPrompt(special.parts(text), expected)

    def _is_closed(self, prompt: str, thought: Span) -> bool:
        """Where every part of a reply has a header, any prompt ends as a thought does."""
        if not _ends_with(prompt, thought.closer):
            return False
        before = prompt.rstrip().removesuffix(thought.closer.strip())
        return not self.format.answer.opener or _ends_with(before, thought.opener)

    @functools.cached_property
    def _special_text(self) -> SpecialText:
        """Added tokens are mostly ordinary text, such as runs of spaces, but some models mark their turns with them."""
        thinking_tags = {tag for span in self.format.thoughts for tag in tags("".join(span))}
        framing = set(tags(self._renderer.framing()))
        inline_tags = set() if self.format.answer.opener else thinking_tags
        added = self._tokenizer.added.keys()
        everywhere = self._tokenizer.controls.keys() | (added & (framing - inline_tags))
        if self.format.answer.opener:
            everywhere |= added & set(self.format.noise)
        return SpecialText(everywhere, added & set(tags(self._renderer.template.source)), inline_tags)


_NOTHING_SPECIAL = SpecialText((), (), ())


def _ends_with(prompt: str, markup: str) -> bool:
    return prompt.rstrip().endswith(markup.strip())
