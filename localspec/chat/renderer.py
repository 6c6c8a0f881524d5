"""Renders any conversation through one template, so that nothing in it is refused or lost."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from localspec.chat import history
from localspec.chat.formats.families import family_of
from localspec.chat.formats.families.family import Variables
from localspec.chat.formats.learning import GENERAL_CALLS, learn
from localspec.chat.formats.markup import atoms
from localspec.chat.grammars.tool_schema import ToolSchema
from localspec.chat.habits import TEXT, speaker_for
from localspec.chat.special_text import new_mark
from localspec.chat.template import ChatTemplate, Turn
from localspec.errors import InvalidInputError

Tools = Sequence[dict[str, Any]]

_USUAL_EFFORTS = ("low", "medium", "high")
# What to try, in order. A template is given an unusual effort only if it names that one.
_EFFORTS = {
    "none": ("none", "no_think", "minimal", "low"),
    "minimal": ("minimal", "low"),
    "medium": ("medium", "high"),
    "xhigh": ("xhigh", "max", "high"),
    "max": ("max", "xhigh", "high"),
}


class Renderer:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._speaker = speaker_for(template, family_of(template.source))
        self._habits = self._speaker.habits
        learnt = learn(self._speaker)
        self._has_own_calls = bool(learnt.calls)
        general = replace(learnt, name="general", calls=(GENERAL_CALLS,), holds_calls=True)
        self.format = learnt if learnt.calls else general
        self._mark = new_mark()

    def framing(self) -> str:
        """The markup of a plain conversation."""
        user = {"role": "user", "content": TEXT}
        turns = [user, self._speaker.answer(TEXT), user]
        system = [{"role": "system", "content": TEXT}] if self._habits.keeps_system else []
        return self._speaker.probe(*system, *turns, tools=[])

    def thinking_variables(self, think: bool | None, effort: str | None) -> Variables:
        """In the words that this template reads."""
        variables: dict[str, Any] = {} if think is None else {"enable_thinking": think}
        variables |= self._speaker.family.when_thinking if think else {}
        effort = "none" if think is False else effort
        source = self.template.source
        for word in _EFFORTS.get(effort, (effort,)) if effort and "reasoning_effort" in source else ():
            is_known = word in _USUAL_EFFORTS or f'"{word}"' in source or f"'{word}'" in source
            if is_known and self._speaker.opening(reasoning_effort=word):
                return variables | {"reasoning_effort": word}
        return variables

    def render(self, turns: Sequence[Turn], tools: Tools, variables: Variables) -> str:
        """The prompt that asks for the assistant's next turn."""
        turns = history.with_results_linked(turns, self._speaker.family.call_id, self._habits.wants_short_ids)
        errors = []
        for form, listed in self._attempts(turns, tools, variables):
            try:
                return self._render(form, {"tools": listed, **variables} if listed else variables)
            except InvalidInputError as error:
                errors.append(error)
        raise errors[0]

    def _attempts(self, turns: list[Turn], tools: Tools, variables: Variables) -> Iterator[tuple[list[Turn], Tools]]:
        """A conversation and the tools to list, each plainer than the last."""
        listed = tools if self._habits.lists_tools and self._has_own_calls else []
        yield self._fitted(turns, [] if listed else tools), listed
        listed = self._listable(listed, variables)
        described = [] if listed else tools
        form = self._fitted(turns, described)
        if tools:
            yield form, listed
        form = history.with_later_systems_as_user(history.with_leading_systems_joined(form))
        yield history.alternating(history.with_results_as_text(form, only_lone_ones=True), self._mark), listed
        form = history.with_results_as_text(history.with_calls_as_text(form, self.format.calls[0]))
        yield history.alternating(form, self._mark), listed
        yield history.alternating(history.with_system_in_a_user_turn(form), self._mark), listed

    def _listable(self, tools: Tools, variables: Variables) -> Tools:
        """Templates that spell out a schema fail on much that JSON Schema allows. None if even outlines fail."""
        for form in tools, [_outlined(tool) for tool in tools]:
            with suppress(InvalidInputError):
                self._speaker.render([{"role": "user", "content": TEXT}], {"tools": form, **variables})
                return form
        return []

    def _fitted(self, turns: list[Turn], described: Tools) -> list[Turn]:
        """With what the template is known to lose put where it is kept."""
        habits = self._habits
        calls = self.format.calls[0]
        if described:
            turns = history.with_tools_described(turns, described, calls)
        if not habits.keeps_second_system:
            turns = history.with_leading_systems_joined(turns)
        if not habits.keeps_later_system:
            turns = history.with_later_systems_as_user(turns)
        if not (habits.writes_calls and self._has_own_calls):
            turns = history.with_calls_as_text(turns, calls)
        elif not habits.writes_several_calls:
            turns = history.with_one_call_at_a_time(turns)
        if not (habits.writes_results and self._has_own_calls):
            turns = history.with_results_as_text(turns)
        elif not habits.writes_lone_results:
            turns = history.with_results_as_text(turns, only_lone_ones=True)
        if not habits.keeps_system:
            return history.with_system_in_a_user_turn(turns)
        if not habits.keeps_system_after_results and turns[-1]["role"] != "user":
            return history.with_system_in_a_user_turn(turns, pick=max)
        return turns

    def _render(self, turns: list[Turn], variables: Variables) -> str:
        texts: dict[str, str] = {}
        if self._habits.misplaces_text:
            turns = [self._with_text_set_aside(turn, texts) for turn in turns]
        prompt = self._speaker.render(turns, variables)
        return self._without_fillers(self._with_texts_put_back(prompt, texts) if texts else prompt)

    def _with_text_set_aside(self, turn: Turn, texts: dict[str, str]) -> Turn:
        """A mark in the first call's name shows where the text belongs."""
        if not (turn.get("tool_calls") and turn["content"]):
            return turn
        mark = f"{self._mark}_{len(texts)}_"
        texts[mark] = turn["content"]
        first, *others = turn["tool_calls"]
        marked = {**first, "function": {**first["function"], "name": mark + first["function"]["name"]}}
        return {**turn, "content": "", "tool_calls": [marked, *others]}

    def _with_texts_put_back(self, prompt: str, texts: dict[str, str]) -> str:
        calls = self.format.calls[0]
        opener = atoms((calls.opener + calls.head).lstrip())[0]
        *pieces, last = re.split(f"({self._mark}_[0-9]+_)", prompt)
        rewritten = []
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=True):
            before, found, after = piece.rpartition(opener)
            rewritten += [before, texts.pop(mark, ""), found, after]
        return "".join([*rewritten, last])

    def _without_fillers(self, prompt: str) -> str:
        """An answer that was put in only to satisfy the template would teach the model to say nothing. Where a turn has
        no header, as in Mistral's templates, it can go altogether."""
        if self._mark in prompt and self._speaker.opening() == self._speaker.opening(is_open=False):
            prompt = prompt.replace(self._mark + self._speaker.reply(TEXT).partition(TEXT)[2], "")
        return prompt.replace(self._mark, "")


def _outlined(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    return {
        **tool,
        "function": {**function, "parameters": ToolSchema(function["parameters"]).outline(for_a_template=True)},
    }
