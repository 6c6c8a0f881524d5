"""What a caller asks for, checked as it is made. Private: `Message` and `RequestOptions` are exported by name."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypedDict, cast

from localspec.errors import InvalidInputError

ACCEPT_RULES = ("exact", "rejection")
MOST_DRAFT_TOKENS = 32
MOST_STOPS = 64
LONGEST_STOP = 1024
MOST_MESSAGES = 100_000

DraftTokens = int | Literal["auto"]


class Message(TypedDict):
    """One turn of a conversation."""

    role: str
    content: str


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
        check_choice("accept", self.accept, ACCEPT_RULES)
        check_choice("lookup_history", self.lookup_history, (True, False))
        check_text("prediction", self.prediction)
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))
        object.__setattr__(self, "stop", _checked_stops(self.stop))

    def updated(self, options: Mapping[str, Any]) -> "Settings":
        names = [known.name for known in fields(self)]
        for name in options:
            check_choice("an option's name", name, names)
        return Settings(**{**vars(self), **options})


@dataclass(frozen=True)
class Request:
    """`prompt` is a conversation for the chat template, or raw text to continue."""

    prompt: str | list[Message]
    settings: Settings


def as_messages(messages: str | Sequence[Message]) -> list[Message]:
    if isinstance(messages, str):
        messages = [Message(role="user", content=messages)]
    if not isinstance(messages, Sequence) or not 0 < len(messages) <= MOST_MESSAGES:
        raise _invalid("messages", f"a string or a list of 1 to {MOST_MESSAGES:,} messages", messages)
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
            raise _invalid(f"messages[{index}]", "an object with a 'role' and a 'content', both strings", message)
    return [Message(role=message["role"], content=message["content"]) for message in cast(Sequence[Message], messages)]


def check_number(name: str, value: object, lowest: float, highest: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value <= highest:
        raise _invalid(name, f"a number from {lowest} to {highest}", value)


def check_integer(name: str, value: object, lowest: int, highest: int = 2**31 - 1, alternative: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise _invalid(name, f"{alternative}a whole number from {lowest} to {highest}", value)


def check_text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise _invalid(name, "a string", value)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise _invalid(name, f"one of {', '.join(map(str, choices))}", value)


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise _invalid("logit_bias", "a mapping from token ids to numbers", bias)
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
        raise _invalid("stop", f"up to {MOST_STOPS} strings of at most {LONGEST_STOP} characters", stops)
    return tuple(filter(None, listed))


def _invalid(name: str, wanted: str, value: object) -> InvalidInputError:
    return InvalidInputError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")
