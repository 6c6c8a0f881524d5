"""What a caller asks for, checked as it is made."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_origin

from localspec.data.checks import MAX_SCHEMA_LENGTH, check_choice, check_integer, check_number, checked_object, invalid
from localspec.data.declarations import SWITCH, TEXT, UNCHECKED, Declared, Kind, integer, number, option, options_of
from localspec.data.messages import Message, checked_tools
from localspec.errors import InvalidInputError

LOSSLESS_RULES = ("exact", "rejection")
MAX_DRAFT_TOKENS = 32
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
BANNING_BIAS = -100  # OpenAI's lowest bias, which means "never"

DraftTokens = int | Literal["auto"]


def parse_accept(rule: object) -> tuple[str, float]:
    """A rule's name, and its number if it is a lossy one."""
    if rule in LOSSLESS_RULES:
        return str(rule), 0
    name, _, limit = rule.partition(":") if isinstance(rule, str) else ("", "", "")
    with suppress(ValueError):
        if name == "top-k" and 1 <= int(limit) < 2**31:
            return name, int(limit)
        if name in ("threshold", "lenience", "divergence") and 0 <= float(limit) <= 1:
            return name, float(limit)
    wanted = "one of exact, rejection, top-k:K (from 1), or threshold:P, lenience:L or divergence:D (from 0 to 1)"
    raise invalid("accept", wanted, rule)


def _checked_accept(_name: str, rule: object) -> object:
    parse_accept(rule)
    return rule


def _checked_draft_tokens(name: str, count: object) -> object:
    if count != "auto":
        check_integer(name, count, 0, MAX_DRAFT_TOKENS, alternative="'auto' or ")
    return count


def _parse_draft_tokens(text: str) -> DraftTokens:
    try:
        return "auto" if text.lower() == "auto" else int(text)
    except ValueError:
        raise ValueError(f"{text!r} is neither 'auto' nor a whole number.") from None


def _checked_bias(name: str, bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise invalid(name, "a mapping from token ids to numbers", bias)
    for token, amount in bias.items():
        check_integer(f"a token id in {name}", token, 0)
        if amount != -math.inf:
            check_number(f"{name}[{token}]", amount, -1000, 1000)
    return dict(bias)


def _parse_bias(texts: Sequence[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, _, bias in (text.partition("=") for text in texts)}
    except ValueError:
        raise ValueError("write a token id and a number, as in 198=-5.") from None


def _checked_stops(name: str, stops: object) -> tuple[str, ...]:
    listed = [stops] if isinstance(stops, str) else stops
    if (
        not isinstance(listed, Sequence)
        or len(listed) > MAX_STOPS
        or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in listed)
    ):
        raise invalid(name, f"up to {MAX_STOPS} strings of at most {MAX_STOP_LENGTH} characters", stops)
    return tuple(filter(None, listed))


def _checked_grammar(name: str, grammar: object) -> str:
    if not isinstance(grammar, str) or len(grammar) > MAX_SCHEMA_LENGTH:
        raise invalid(name, f"a string of at most {MAX_SCHEMA_LENGTH:,} characters", grammar)
    return grammar


def _checked_schema(name: str, schema: object) -> dict[str, Any]:
    if isinstance(schema, type) or get_origin(schema):
        from localspec.data.python_types import schema_of

        schema = schema_of(name, schema)
    return checked_object(name, schema)


_OBJECT = Kind(checked_object)
_PENALTY = number(-100, 100)
_EVERYWHERE = {"has_variable": True, "on_routes": True}


@dataclass(frozen=True, kw_only=True)
class Settings(Declared):
    """The options for a reply. The sampling defaults are llama.cpp's."""

    lookup_history: bool = option(
        True,
        SWITCH,
        "Let lookup use the replies to earlier requests too, which are held in memory only. On by default.",
        on_routes=True,
    )
    draft_tokens: DraftTokens = option(
        "auto",
        Kind(_checked_draft_tokens, _parse_draft_tokens),
        f"auto (default) drafts while it pays; 0 is plain decoding; 1 to {MAX_DRAFT_TOKENS} force that length.",
        "auto|N",
        **_EVERYWHERE,
    )
    accept: str = option(
        "exact",
        Kind(_checked_accept, str.lower),
        "exact (default) keeps a seed's text; rejection keeps the distribution. Lossy: top-k:K, threshold:P, "
        "lenience:L, divergence:D.",
        "RULE",
        on_routes=True,
    )
    think: bool | None = option(
        None, SWITCH, "Turn a thinking model's thinking on or off. Default: as its template has it."
    )
    reasoning_effort: str | None = option(
        None,
        TEXT,
        "How hard to think, for a template that asks: none, minimal, low, medium, high, xhigh or max.",
        "EFFORT",
    )
    thinking_budget: int | None = option(
        None, integer(0), "Close the thinking after this many tokens. Default: no limit.", "N", on_routes=True
    )
    parse_special: bool = option(
        False, SWITCH, "Let text in a message that spells a special token be that token. Off by default."
    )
    temperature: float = option(
        0.8,
        number(0, 100),
        "0 always takes the likeliest token. Applied after the next three, as in llama.cpp.",
        "T",
        **_EVERYWHERE,
    )
    top_k: int = option(40, integer(-1), "Sample from the K likeliest tokens; 0 for all.", "K", **_EVERYWHERE)
    top_p: float = option(0.95, number(0, 1), "Sample from the likeliest tokens that add up to P.", "P", **_EVERYWHERE)
    min_p: float = option(0.05, number(0, 1), "Leave out tokens under P times the likeliest.", "P", **_EVERYWHERE)
    repeat_penalty: float = option(
        1.0, number(0.01, 100), "Divides the logits of the last 64 tokens, prompt included.", "X", on_routes=True
    )
    presence_penalty: float = option(0.0, _PENALTY, "Subtracted from tokens already in the reply.", "X", on_routes=True)
    frequency_penalty: float = option(0.0, _PENALTY, "The same, for each time they are in it.", "X", on_routes=True)
    logit_bias: Mapping[int, float] = option(
        {},
        Kind(_checked_bias, _parse_bias, repeats=True),
        "Added to a token's logit; -inf bans it. Repeatable.",
        "ID=X",
    )
    seed: int | None = option(
        None, integer(-(2**63), 2**64 - 1), "Default: a fresh one for each reply.", "N", **_EVERYWHERE
    )
    max_tokens: int | None = option(
        None, integer(1), "Default: until the model stops or the context is full.", "N", **_EVERYWHERE
    )
    stop: Sequence[str] = option(
        (),
        Kind(_checked_stops, tuple, repeats=True),
        f"End the reply before this text. Up to {MAX_STOPS}, of {MAX_STOP_LENGTH:,} characters each.",
        "TEXT",
        on_routes=True,
        hint="str | Sequence[str]",
    )
    prediction: str = option("", TEXT, "Text that the answer should mostly repeat. It only adds speed.", has_flag=False)
    json_schema: Mapping[str, Any] | None = option(
        None,
        Kind(_checked_schema),
        "A JSON Schema that the answer must follow.",
        has_flag=False,
        on_routes=True,
        hint="Mapping[str, Any] | type[Any] | None",
    )
    grammar: str = option(
        "", Kind(_checked_grammar), "A GBNF grammar that the answer must follow.", has_flag=False, on_routes=True
    )
    tools: Sequence[Mapping[str, Any]] = option(
        (),
        Kind(lambda _name, tools: checked_tools(tools)),
        "Functions that the model may call: typed Python functions, or objects as in OpenAI's chat API.",
        has_flag=False,
        hint="Sequence[Mapping[str, Any] | Callable[..., Any]]",
    )
    tool_choice: str | Mapping[str, Any] = option(
        "auto", UNCHECKED, "auto (default), none, required, or an object that names a function.", has_flag=False
    )
    parallel_tool_calls: bool = option(
        True, SWITCH, "Whether a reply may hold several calls. On by default.", has_flag=False
    )
    logprobs: int | None = option(
        None,
        integer(0, MAX_LOGPROBS),
        f"Give each token's log-probability, and those of this many of the likeliest, up to {MAX_LOGPROBS}.",
        has_flag=False,
    )
    chat_template_kwargs: Mapping[str, Any] = option(
        {}, _OBJECT, "Variables for the chat template.", has_flag=False, on_routes=True
    )
    chosen: frozenset[str] = frozenset()  # the options that were given, even if at their defaults

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.json_schema is not None and self.grammar:
            raise InvalidInputError("A reply can follow a JSON Schema or a grammar, not both. Leave one out.")
        if self.named_tool is None and self.tool_choice not in ("auto", "none", "required"):
            raise invalid("tool_choice", "auto, none, required or an object that names a function", self.tool_choice)
        names = [tool["function"]["name"] for tool in self.tools]
        if self.named_tool not in (None, *names) or (self.tool_choice == "required" and not names):
            raise InvalidInputError(f"tool_choice asks for {self.named_tool or 'a tool'}, and tools has no such one.")

    @property
    def is_lossy(self) -> bool:
        return self.accept not in LOSSLESS_RULES

    @property
    def named_tool(self) -> str | None:
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        return name if isinstance(name, str) else None

    @property
    def callable_tools(self) -> list[Mapping[str, Any]]:
        tools = () if self.tool_choice == "none" else self.tools
        return [tool for tool in tools if self.named_tool in (None, tool["function"]["name"])]

    @property
    def holds_the_answer(self) -> bool:
        return self.json_schema is not None or bool(self.grammar)

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        for name in options:
            check_choice("an option's name", name, list(options_of(Settings)))
        return Settings(**{**vars(self), **options, "chosen": self.chosen.union(options)})

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        """With a model's own defaults for the options that were not given. One that is not valid is left out."""
        settings = self
        for name, value in defaults.items():
            if name not in self.chosen and getattr(self, name) == options_of(Settings)[name].default:
                with suppress(InvalidInputError):
                    settings = Settings(**{**vars(settings), name: value})
        return settings


@dataclass(frozen=True)
class Request:
    """`prompt` is a conversation for the chat template, or raw text or tokens to continue."""

    prompt: str | list[Message] | tuple[int, ...]
    settings: Settings
    suffix: str | None = None  # the text after the reply, for fill-in-the-middle
    continues: bool = False  # whether the last message is the start of the reply
    choice: int = 0

    def __post_init__(self) -> None:
        if self.continues and (not isinstance(self.prompt, list) or len(self.prompt) < 2):
            raise InvalidInputError("The message to continue is the only one. Put the user's before it.")
