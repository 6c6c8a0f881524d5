"""From a request to the prompt's tokens, the grammar that holds the reply, and the way to read the reply."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from localspec.chat import history, tool_syntax
from localspec.chat.grammar import GrammarCompiler, from_gbnf, json_rule
from localspec.chat.splitter import Splitter, Thinking
from localspec.chat.template import CHATML, CHATML_STOP, ChatTemplate
from localspec.chat.tool_rules import ANY_TEXT, Rules, quoted
from localspec.chat.tool_syntax import Tools
from localspec.contracts.text import Constraint, Tokenizer
from localspec.data.messages import Message
from localspec.data.request import Request, Settings
from localspec.errors import ContextOverflowError, InvalidInputError

# Text with more characters than this for each token of context is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 64
_CHARACTERS_TRIED_FIRST = 4
_THINKINGS = (
    Thinking("<think>", "</think>"),
    Thinking("<|channel>thought", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
)
_SPACE = r"/[ \n]{1,4}/?"


@dataclass
class Prepared:
    tokens: list[int]
    stops: Sequence[str]
    splitter: Splitter = field(default_factory=Splitter)
    constraint: Constraint | None = None


class Prompter:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, context_size: int) -> None:
        self.template = template
        self._tokenizer = tokenizer
        self._context_size = context_size
        self.thinking = next((thinking for thinking in _THINKINGS if thinking.closer in template.source), None)
        self._native_syntax = tool_syntax.syntax_of(template.source)
        self._syntax = syntax = self._native_syntax or tool_syntax.QWEN
        thinking_markers = (self.thinking.opener.removesuffix("thought"), self.thinking.closer) if self.thinking else ()
        tokenizer.spell_out([syntax.opener, syntax.closer, *syntax.markers, *thinking_markers])

    def tokens(self, request: Request) -> list[int]:
        """The prompt, however long."""
        prompt = request.prompt
        if isinstance(prompt, tuple):
            if not all(0 <= token < self._tokenizer.size for token in prompt):
                raise InvalidInputError(f"The prompt's token ids must be from 0 to {self._tokenizer.size - 1}.")
            return list(prompt)
        if not isinstance(prompt, str):
            return self.tokenize(self._render(prompt, request))
        if request.suffix is None:
            return self.tokenize(prompt)
        if not (markers := self._tokenizer.fill_in_markers):
            raise InvalidInputError("This model has no fill-in-the-middle tokens, so it cannot take a suffix.")
        before, after = (self.tokenize(text, is_prompt=False) for text in (prompt, request.suffix))
        return [*self.tokenize(""), markers[0], *before, markers[1], *after, markers[2]]

    def prepare(self, request: Request) -> Prepared:
        settings = request.settings
        if not isinstance(request.prompt, list):
            self._refuse_early(request.prompt if isinstance(request.prompt, str) else "")
            return Prepared(self._fitting(self.tokens(request)), settings.stop, constraint=self._constraint(settings))
        text = self._render(request.prompt, request)
        tools = _callable_tools(settings)
        self._refuse_early(text)
        tokens = self._fitting(self.tokenize(text))
        thinking = self.thinking
        if thinking and (request.continues or text.rstrip().endswith(thinking.closer)):
            thinking = None
        is_thinking = bool(thinking and text.rstrip().endswith(thinking.opener))
        own_stops = CHATML_STOP if self.template.source is CHATML else None, self._syntax.stop
        return Prepared(
            tokens,
            [*filter(None, own_stops), *settings.stop],
            Splitter(thinking, is_thinking, self._syntax if tools else None, tools),
            self._constraint(settings, tools, thinking, is_thinking),
        )

    def _render(self, messages: list[Message], request: Request) -> str:
        settings = request.settings
        turns = cast(list[history.Turn], messages)
        turns, prefill = (turns[:-1], turns[-1]["content"]) if request.continues else (turns, "")
        tools = list(settings.tools) if _callable_tools(settings) else []
        variables: dict[str, Any] = {} if settings.think is None else {"enable_thinking": settings.think}
        variables |= settings.chat_template_kwargs
        if not self._native_syntax:
            turns = history.with_tools_as_text(turns, tools)
        elif tools:
            variables["tools"] = tools
        text = self.template.render(history.with_short_ids(turns) if self._syntax.short_ids else turns, variables)
        # Some templates start the thinking whatever they are told.
        must_not_think = request.continues or variables.get("enable_thinking") is False
        if must_not_think and self.thinking and text.rstrip().endswith(self.thinking.opener):
            text += f"\n{self.thinking.closer}\n\n"
        return text + prefill

    def _constraint(
        self,
        settings: Settings,
        tools: Tools | None = None,
        thinking: Thinking | None = None,
        is_thinking: bool = False,
    ) -> Constraint | None:
        """A model is left free to call tools in its own syntax, unless it must call one or the answer is held too."""
        answer = from_gbnf(settings.grammar) if settings.grammar else None
        if settings.json_schema is not None:
            answer = f"start: {json_rule(settings.json_schema)}"
        must_call = bool(tools) and settings.tool_choice != "auto"
        if not (answer or must_call or (tools and not self._native_syntax)):
            return None
        rules = Rules()
        options = ["@answer"] if answer and not must_call else []
        if tools:
            calls = self._calls_rule(rules, tools, settings)
            opener = self._syntax.opener
            if answer or must_call:
                options.append(f"{'' if self._syntax.is_bare else quoted(opener)} {calls}")
            else:
                options += [ANY_TEXT, f"{rules.text_through(opener)} {calls}"]
        start = f"({' | '.join(options)})"
        if thinking and ANY_TEXT not in options:
            thought = f"{rules.text_through(thinking.closer)} {_SPACE}"
            start = f"{thought} {start}" if is_thinking else f"({quoted(thinking.opener)} {thought})? {start}"
        return self._compiler.compile({"reply": rules.grammar(start), **({"answer": answer} if answer else {})})

    def _calls_rule(self, rules: Rules, tools: Tools, settings: Settings) -> str:
        """What follows the first opener."""
        syntax = self._syntax
        (opening, closing) = self._syntax.brackets
        call = rules.add(" | ".join(syntax.rule(rules, name, schema) for name, schema in tools.items()))
        may_repeat = syntax.separator and settings.parallel_tool_calls and not settings.named_tool
        more = f"({quoted(syntax.separator or '')} {call})*" if may_repeat else ""
        return f"{quoted(opening)} {call} {more} {quoted(closing + syntax.closer)}"

    @functools.cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._tokenizer)

    def tokenize(self, text: str, is_prompt: bool = True) -> list[int]:
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * self._context_size:
            raise self._overflow(f"{len(text):,} characters")
        return self._tokenizer.tokenize(text, is_prompt=is_prompt)

    def _refuse_early(self, text: str) -> None:
        """Some tokenizers take a minute over a long text, whose start may already be far too much."""
        start = text[: _CHARACTERS_TRIED_FIRST * self._context_size]
        if len(text) > 2 * len(start) and len(self._tokenizer.tokenize(start)) > 1.5 * self._context_size:
            raise self._overflow(f"{len(text):,} characters")

    def _fitting(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InvalidInputError("The prompt is empty. Give the model some text.")
        if len(tokens) >= self._context_size:
            raise self._overflow(f"{len(tokens):,} tokens")
        return tokens

    def _overflow(self, size: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"The prompt has {size}, which leaves no room for a reply in a context of {self._context_size:,} "
            "tokens. Shorten it, or raise --ctx-size."
        )


def _callable_tools(settings: Settings) -> dict[str, Mapping[str, Any]]:
    functions = [] if settings.tool_choice == "none" else [tool["function"] for tool in settings.tools]
    return {f["name"]: f["parameters"] for f in functions if settings.named_tool in (None, f["name"])}
