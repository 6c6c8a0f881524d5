"""What a caller asks for, checked as it is made. Private: `RequestOptions` is exported by name."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict

from localspec.checks import (
    LARGEST_SCHEMA,
    check_choice,
    check_integer,
    check_number,
    check_text,
    checked_object,
    invalid,
)
from localspec.errors import InvalidInputError
from localspec.messages import Message, checked_tools

LOSSLESS_RULES = ("exact", "rejection")
MOST_DRAFT_TOKENS = 32
MOST_STOPS = 64
LONGEST_STOP = 1024
MOST_LOGPROBS = 20
BANNING_BIAS = -100  # OpenAI's lowest bias, which means "never"


DraftTokens = int | Literal["auto"]


class RequestOptions(TypedDict, total=False):
    """The keyword arguments of `Model.chat`, `stream` and `complete`. docs/python-api.md describes each."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None
    max_tokens: int | None
    stop: str | Sequence[str]
    draft_tokens: DraftTokens
    accept: str
    lookup_history: bool
    prediction: str
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    grammar: str
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    think: bool | None
    chat_template_kwargs: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`RequestOptions` with the defaults filled in. The sampling defaults are llama.cpp's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    draft_tokens: DraftTokens = "auto"
    accept: str = "exact"
    lookup_history: bool = True
    prediction: str = ""
    logprobs: int | None = None
    json_schema: Mapping[str, Any] | None = None
    grammar: str = ""
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    think: bool | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_number("temperature", self.temperature, 0, 100)
        check_integer("top_k", self.top_k, -1)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("repeat_penalty", self.repeat_penalty, 0.01, 100)
        check_number("presence_penalty", self.presence_penalty, -100, 100)
        check_number("frequency_penalty", self.frequency_penalty, -100, 100)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
        if self.draft_tokens != "auto":
            check_integer("draft_tokens", self.draft_tokens, 0, MOST_DRAFT_TOKENS, alternative="'auto' or ")
        parse_accept(self.accept)
        check_choice("lookup_history", self.lookup_history, (True, False))
        check_text("prediction", self.prediction)
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        object.__setattr__(self, "stop", _checked_stops(self.stop))
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MOST_LOGPROBS)
        check_choice("think", self.think, (True, False, None))
        check_choice("parallel_tool_calls", self.parallel_tool_calls, (True, False))
        object.__setattr__(
            self, "chat_template_kwargs", checked_object("chat_template_kwargs", self.chat_template_kwargs)
        )
        self._check_formats()

    @property
    def is_lossy(self) -> bool:
        return self.accept not in LOSSLESS_RULES

    @property
    def named_tool(self) -> str | None:
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        return name if isinstance(name, str) else None

    def _check_formats(self) -> None:
        if not isinstance(self.grammar, str) or len(self.grammar) > LARGEST_SCHEMA:
            raise invalid("grammar", f"a string of at most {LARGEST_SCHEMA:,} characters", self.grammar)
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", checked_object("json_schema", self.json_schema))
            if self.grammar:
                raise InvalidInputError("A reply can follow a JSON Schema or a grammar, not both. Leave one out.")
        object.__setattr__(self, "tools", checked_tools(self.tools))
        if self.named_tool is None and self.tool_choice not in ("auto", "none", "required"):
            raise invalid("tool_choice", "auto, none, required or an object that names a function", self.tool_choice)
        names = [tool["function"]["name"] for tool in self.tools]
        if self.named_tool not in (None, *names) or (self.tool_choice == "required" and not names):
            raise InvalidInputError(f"tool_choice asks for {self.named_tool or 'a tool'}, and tools has no such one.")

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        names = [known.name for known in fields(self)]
        for name in options:
            check_choice("an option's name", name, names)
        return Settings(**{**vars(self), **options})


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


def parse_accept(rule: object) -> tuple[str, float]:
    """A rule's name, and its number if it is a lossy one."""
    if rule in LOSSLESS_RULES:
        return str(rule), 0
    name, _, number = rule.partition(":") if isinstance(rule, str) else ("", "", "")
    with suppress(ValueError):
        if name == "top-k" and 1 <= int(number) < 2**31:
            return name, int(number)
        if name in ("threshold", "lenience", "divergence") and 0 <= float(number) <= 1:
            return name, float(number)
    wanted = "one of exact, rejection, top-k:K (from 1), or threshold:P, lenience:L or divergence:D (from 0 to 1)"
    raise invalid("accept", wanted, rule)


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise invalid("logit_bias", "a mapping from token ids to numbers", bias)
    for token, amount in bias.items():
        check_integer("a token id in logit_bias", token, 0)
        if amount != -math.inf:
            check_number(f"logit_bias[{token}]", amount, -1000, 1000)
    return dict(bias)


def _checked_stops(stops: object) -> tuple[str, ...]:
    listed = [stops] if isinstance(stops, str) else stops
    if (
        not isinstance(listed, Sequence)
        or len(listed) > MOST_STOPS
        or not all(isinstance(stop, str) and len(stop) <= LONGEST_STOP for stop in listed)
    ):
        raise invalid("stop", f"up to {MOST_STOPS} strings of at most {LONGEST_STOP} characters", stops)
    return tuple(filter(None, listed))
