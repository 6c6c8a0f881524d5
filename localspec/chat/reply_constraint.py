"""Chooses what holds a reply: a grammar, a thinking budget, suppressed tokens, or nothing."""

import json
from collections.abc import Iterator, Mapping

import llguidance

from localspec.chat.constraints import Suppression, ThinkingBudget, Unconstrained
from localspec.chat.formats.parser import Expectation
from localspec.chat.formats.reply_grammar import Demands, reply_grammar
from localspec.chat.grammars import gbnf, json_schema
from localspec.chat.grammars.compiler import GrammarCompiler, is_valid
from localspec.chat.grammars.limits import Source
from localspec.chat.grammars.tool_schema import ToolSchema
from localspec.contracts.text import Constraint, Tokenizer
from localspec.data.request import Settings
from localspec.errors import InvalidInputError


class ReplyConstraints:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiler = GrammarCompiler(tokenizer)

    def constraint(self, expected: Expectation, settings: Settings) -> Constraint | None:
        """A model is left free to call tools in its own way, unless it must call one or the answer is held too."""
        demands = Demands(
            must_call=bool(expected.tools) and settings.tool_choice != "auto",
            may_repeat=settings.parallel_tool_calls and not settings.named_tool,
        )
        constraint: Constraint | None = None
        if expected.is_held or demands.must_call or (expected.tools and expected.format.holds_calls):
            situation = (expected.format, expected.open_thought, expected.may_think, expected.is_continued, demands)
            key = (
                *situation,
                settings.grammar,
                json.dumps([settings.json_schema, settings.tools, list(expected.tools)]),
            )
            constraint = self._compiler.matcher(key, lambda: self._compile(expected, settings, demands))
        if settings.thinking_budget is not None and (expected.thoughts or expected.open_thought):
            inner = constraint or Unconstrained(self._tokenizer.size)
            constraint = ThinkingBudget(inner, self._tokenizer, expected, settings.thinking_budget)
        if self._tokenizer.suppressed:
            constraint = Suppression(constraint or Unconstrained(self._tokenizer.size), self._tokenizer)
        return constraint

    def _compile(self, expected: Expectation, settings: Settings, demands: Demands) -> llguidance.LLMatcher:
        """An answer's schema is enforced or refused. A tool's is loosened, since an agent sends it on every turn."""
        answer = {"answer": _answer(settings)} if expected.is_held else {}
        if answer and expected.tools:
            self._compiler.compile({"reply": Source("start: @answer", 0), **answer})
        errors = []
        for tools in _loosened(expected.tools):
            try:
                return self._compiler.compile({"reply": reply_grammar(expected, tools, demands), **answer})
            except InvalidInputError as error:
                errors.append(error)
        raise errors[-1]


def _answer(settings: Settings) -> Source:
    if settings.json_schema is None:
        return gbnf.to_lark(settings.grammar)
    expression = json_schema.to_lark(settings.json_schema)
    return Source(f"start: {expression.text}", expression.size)


def _loosened(tools: Mapping[str, ToolSchema]) -> Iterator[Mapping[str, ToolSchema]]:
    """The tools as given, then with an outline for each that is at fault, and then with any arguments."""
    yield tools
    if tools:
        yield {name: _enforceable(schema) for name, schema in tools.items()}
        yield dict.fromkeys(tools, ToolSchema())


def _enforceable(schema: ToolSchema) -> ToolSchema:
    try:
        source = json_schema.to_lark(schema.standalone() | {"type": "object"}, lenient=True)
    except InvalidInputError:
        return ToolSchema(schema.outline())
    return schema if is_valid(Source(f"start: {source.text}", source.size)) else ToolSchema(schema.outline())
