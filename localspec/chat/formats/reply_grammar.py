"""The grammar of a whole reply: any thinking, and then calls or a held answer."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from localspec.chat.formats.description import Calls
from localspec.chat.formats.markup import NAME, as_lark, tags
from localspec.chat.formats.parser import Expectation
from localspec.chat.grammars.limits import Source
from localspec.chat.grammars.rules import ANY_TEXT, Rules
from localspec.chat.grammars.tool_schema import ToolSchema

_SPACE = r"/[ \n]{1,4}/?"


class Demands(NamedTuple):
    must_call: bool = False
    may_repeat: bool = False


def reply_grammar(expected: Expectation, tools: Mapping[str, ToolSchema], demands: Demands) -> Source:
    """A held answer is the grammar named `answer`. With neither that nor a call demanded, text is free, and a call is
    held once it has begun."""
    rules = Rules()
    form = expected.format
    if not expected.is_held and not demands.must_call:
        options = [ANY_TEXT]
        for calls in form.calls:
            for trigger in tags(calls.opener)[:1]:
                rest = _calls_rule(rules, calls, calls.opener.partition(trigger)[2], tools, demands)
                options.append(f"{rules.text_through(trigger)} {rest}")
        return rules.source(" | ".join(options))
    options = []
    if not demands.must_call:
        options.append(f"{_spaced('' if expected.is_continued else form.answer.opener)} @answer")
    if tools and (demands.must_call or not expected.is_continued):
        exact = [calls for calls in form.calls if not calls.is_only_read]
        # Some models close their turn with a tag before they end.
        ending = f"{rules.any_of(map(as_lark, form.noise))}?" if form.noise and not expected.is_held else ""
        options += [f"{_calls_rule(rules, calls, calls.opener, tools, demands)} {ending}" for calls in exact]
    return rules.source(f"{_thought_rule(rules, expected)} ({' | '.join(options)})")


def _thought_rule(rules: Rules, expected: Expectation) -> str:
    thought = expected.open_thought or next(iter(expected.format.thoughts), None)
    if not thought or not expected.may_think:
        return ""
    rest = f"{rules.text_through(thought.closer.strip())} {_SPACE}"
    return rest if expected.open_thought else f"({_spaced(thought.opener.rstrip())} {rest})?"


def _calls_rule(rules: Rules, calls: Calls, opener: str, tools: Mapping[str, ToolSchema], demands: Demands) -> str:
    arguments = {name: rules.add(calls.notation.rule(rules, schema)) for name, schema in tools.items()}

    def call_rule(before: str) -> str:
        """Some formats name the tool in what comes before its call too."""
        return rules.any_of(
            f"{_spaced(before + layout.head, _as_written(calls, name))} {rule} {as_lark(layout.tail)}"
            for layout in (calls, calls.without_id())
            for name, rule in arguments.items()
        )

    def call_after(before: str) -> str:
        return call_rule(before) if NAME in before else f"{_spaced(before)} {call_rule('')}"

    more = f"({call_after(calls.separator)})*" if calls.separator is not None and demands.may_repeat else ""
    return f"{call_after(opener)} {more} {as_lark(calls.closer)}"


def _as_written(calls: Calls, name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1] if calls.is_json_object else name


def _spaced(markup: str, name: str = "") -> str:
    """White space at its start may have gone to the thought's end, so it can be left out."""
    rest = markup.lstrip()
    space = f"({as_lark(markup[: len(markup) - len(rest)])})? " if rest != markup else ""
    return space + as_lark(rest, {NAME: name})
