"""What a template needs, and what it loses, found by rendering small conversations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from localspec.chat.formats.families.family import Family, Variables
from localspec.chat.formats.markup import INDEX, NAME, filled
from localspec.chat.template import ChatTemplate, Turn
from localspec.errors import InvalidInputError

# Words that no template holds, and that none changes.
QUESTION = "QzQuestion"
TEXT = "QzText"
THOUGHT = "QzThought"
NAMES = ("QzFirst", "QzSecond")
IDS = ("Qz0000IdA", "Qz0000IdB")
KEYS = ("QzKeyA", "QzKeyB")
STRING = "QzString"
_RESULT = "QzResult"
_RULES = ("QzRuleA", "QzRuleB")
_DESCRIPTION = "QzDescription"
_THINKING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_USER = {"role": "user", "content": QUESTION}


@dataclass(frozen=True, kw_only=True)
class Habits:
    wants_parts: bool = False  # content must be a list
    wants_arguments_as_text: bool = False
    wants_short_ids: bool = False
    wants_thinking_key: bool = False  # even where there was no thinking
    thinking_key: str = _THINKING_KEYS[0]
    lists_tools: bool = False
    writes_calls: bool = False
    writes_several_calls: bool = False
    misplaces_text: bool = False  # text beside a call comes after the result, or takes the call's place
    writes_results: bool = False
    writes_lone_results: bool = False  # those that follow no call
    keeps_system: bool = False
    keeps_system_after_results: bool = False
    keeps_second_system: bool = False
    keeps_later_system: bool = False

    def spelled(self, turn: Turn) -> Turn:
        """With the keys and types that the template reads."""
        turn = dict(turn)
        if turn["role"] == "assistant" and (turn.get("reasoning_content") or self.wants_thinking_key):
            turn[self.thinking_key] = turn.get("reasoning_content", "")
        if self.wants_parts:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        if self.wants_arguments_as_text and "tool_calls" in turn:
            turn["tool_calls"] = [_with_arguments_as_text(call) for call in turn["tool_calls"]]
        return turn


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


@dataclass(frozen=True)
class Speaker:
    """A template, and how to address it."""

    template: ChatTemplate
    family: Family
    habits: Habits = Habits()

    def render(self, turns: Sequence[Turn], variables: Variables, *, is_open: bool = True) -> str:
        variables = {**self.family.more_variables(variables), **variables}
        spelled = self.family.rewrite(list(map(self.habits.spelled, turns)), variables)
        return self.template.render(spelled, variables, is_open=is_open)

    def having(self, **habits: Any) -> "Speaker":
        return replace(self, habits=replace(self.habits, **habits))

    def probe(self, *turns: Turn, is_open: bool = True, **variables: Any) -> str:
        """With thinking on and two tools. Empty if the template fails."""
        variables = {"enable_thinking": True, **self.family.when_thinking, "tools": _tools(), **variables}
        try:
            return self.render(turns, variables, is_open=is_open)
        except InvalidInputError:
            return ""

    def opening(self, **variables: Any) -> str:
        """What follows the user's text in a prompt."""
        return self.probe(_USER, **variables).rpartition(QUESTION)[2]

    def reply(self, text: str = "", thought: str = "", arguments: Sequence[dict[str, Any]] = ()) -> str:
        """What follows the user's text when the assistant has answered."""
        return self.probe(_USER, self.answer(text, thought, arguments), is_open=False).rpartition(QUESTION)[2]

    def answer(self, text: str = "", thought: str = "", arguments: Sequence[dict[str, Any]] = ()) -> Turn:
        """With a call for each of the `arguments`."""
        calls = [
            {"id": self._call_id(at), "type": "function", "function": {"name": NAMES[at], "arguments": dict(each)}}
            for at, each in enumerate(arguments)
        ]
        optional = {"reasoning_content": thought, "tool_calls": calls}
        return {"role": "assistant", "content": text, **{key: value for key, value in optional.items() if value}}

    def result(self, at: int = 0) -> Turn:
        return {"role": "tool", "content": _RESULT, "tool_call_id": self._call_id(at), "name": "QzTool"}

    def _call_id(self, at: int) -> str:
        return filled(self.family.call_id, {NAME: NAMES[at], INDEX: str(at)}) or IDS[at]


def _tools() -> list[dict[str, Any]]:
    properties = {key: {"type": "string", "description": "A key"} for key in KEYS}
    parameters = {"type": "object", "properties": properties, "required": []}
    functions = [{"name": name, "description": _DESCRIPTION, "parameters": parameters} for name in NAMES]
    return [{"type": "function", "function": function} for function in functions]


def speaker_for(template: ChatTemplate, family: Family) -> Speaker:
    return _with_system_habits(_with_call_habits(_with_spelling(Speaker(template, family))))


def _with_spelling(speaker: Speaker) -> Speaker:
    if QUESTION not in speaker.probe(_USER) and QUESTION in speaker.having(wants_parts=True).probe(_USER):
        speaker = speaker.having(wants_parts=True)
    if not speaker.reply(TEXT) and speaker.having(wants_thinking_key=True).reply(TEXT):
        speaker = speaker.having(wants_thinking_key=True)
    one_call = [{KEYS[0]: STRING}]
    written = speaker.reply(arguments=one_call)
    # Some templates fail on an object, and some print it as Python does.
    is_misprinted = STRING not in written or str(one_call[0]) in written
    if is_misprinted and STRING in speaker.having(wants_arguments_as_text=True).reply(arguments=one_call):
        speaker = speaker.having(wants_arguments_as_text=True)
    for key in (key for key in _THINKING_KEYS if key in speaker.template.source):
        trying = speaker.having(thinking_key=key)
        if THOUGHT in trying.reply(TEXT, THOUGHT) or THOUGHT in trying.reply("", THOUGHT, one_call):
            return trying
    return speaker


def _with_call_habits(speaker: Speaker) -> Speaker:
    one_call = [{KEYS[0]: STRING}]
    call = speaker.answer(arguments=one_call)
    result = speaker.result()
    writes_calls = speaker.family.writes_calls and STRING in speaker.probe(_USER, call, result)
    writes_lone_results = _RESULT in speaker.probe(_USER, speaker.answer(TEXT), result)
    speaker = speaker.having(
        lists_tools=_DESCRIPTION in speaker.probe(_USER),
        writes_results=writes_lone_results,
        writes_lone_results=writes_lone_results,
    )
    if not writes_calls:
        return speaker
    long_id = f"call_{IDS[0]}"
    with_long_ids = [
        {**call, "tool_calls": [call["tool_calls"][0] | {"id": long_id}]},
        result | {"tool_call_id": long_id},
    ]
    with_text = speaker.probe(_USER, speaker.answer(TEXT, arguments=one_call), result)
    with_two = speaker.probe(_USER, speaker.answer(arguments=one_call * 2), result, speaker.result(1))
    return speaker.having(
        writes_calls=True,
        writes_results=_RESULT in speaker.probe(_USER, call, result),
        wants_short_ids=not speaker.probe(_USER, *with_long_ids),
        writes_several_calls=with_two.count(STRING) >= 2,
        misplaces_text=STRING not in with_text or TEXT in with_text.partition(_RESULT)[2],
    )


def _with_system_habits(speaker: Speaker) -> Speaker:
    first = {"role": "system", "content": _RULES[0]}
    second = {"role": "system", "content": _RULES[1]}
    answer = speaker.answer(TEXT)
    call = speaker.answer(arguments=[{}]) if speaker.habits.writes_calls else answer

    def keeps(*turns: Turn) -> bool:
        prompt = speaker.probe(*turns)
        repeats_the_tools = prompt.count(_DESCRIPTION) > speaker.probe(_USER).count(_DESCRIPTION)
        return all(turn["content"] in prompt for turn in turns if turn["role"] == "system") and not repeats_the_tools

    return speaker.having(
        keeps_system=keeps(first, _USER),
        keeps_system_after_results=not speaker.habits.writes_results or keeps(first, _USER, call, speaker.result()),
        keeps_second_system=keeps(first, second, _USER),
        keeps_later_system=keeps(first, _USER, answer, second, _USER) and keeps(_USER, answer, second, _USER),
    )
