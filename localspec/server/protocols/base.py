"""What the protocols share."""

import json
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from localspec.data.checks import invalid
from localspec.data.declarations import options_of
from localspec.data.events import Event, Logprob, Reply
from localspec.data.request import BANNING_BIAS, Request, Settings
from localspec.errors import InvalidInputError, Kind, LocalspecError

Json = dict[str, Any]
_Item = TypeVar("_Item")
# A list that is checked only up to its first fault. Pydantic would otherwise describe each of a million.
Many = Annotated[list[_Item], Field(fail_fast=True)]

# Fields that every protocol takes as `Settings` has them. They are checked there.
_SETTINGS = [name for name, option in options_of(Settings).items() if option.on_routes]
_STATUSES: dict[Kind, int] = {"invalid_input": 400, "context_overflow": 400, "busy": 429, "unavailable": 503}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_LOWEST_LOGPROB = -9999


class Translation(ABC):
    """One HTTP request: what it asks of the engine, and the shapes of its answer."""

    requests: list[Request]
    is_streamed: bool
    stream_type = "text/event-stream"
    ping = ": ping\n\n"

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json: ...

    def opening(self, prompt_tokens: int) -> str:
        return ""

    @abstractmethod
    def chunks(self, index: int, event: Event) -> str: ...

    @abstractmethod
    def closing(self, replies: Sequence[Reply]) -> str: ...

    @abstractmethod
    def failure(self, error: Exception) -> str:
        """The end of a stream that has begun."""


class Open(BaseModel):
    """An object that may have fields of any other name."""

    model_config = ConfigDict(extra="allow")

    def extra(self, name: str) -> Any:
        return (self.model_extra or {}).get(name)

    def settings(self) -> Json:
        options = {name: self.extra(name) for name in _SETTINGS if self.extra(name) is not None}
        # llama-server's and Ollama's clients send -1 for "no limit" and for "any seed".
        return options | {name: None for name in ("max_tokens", "seed") if options.get(name) == -1}


class Part(Open):
    type: str
    text: str = ""


Body = TypeVar("Body", bound=BaseModel)


def parse(shape: type[Body], body: Any) -> Body:
    try:
        return shape.model_validate(body)
    except ValidationError as error:
        # Of the ways that a union was tried, the one that got furthest is the one that was meant.
        worst = max(error.errors(), key=lambda fault: len(fault["loc"]))
        place = ".".join(str(step)[:60] for step in worst["loc"] if "[" not in str(step) and step not in ("str", "int"))
        problem = "Input should be an object" if worst["type"] == "model_type" else worst["msg"]
        raise InvalidInputError(f"{place or 'The body'}: {problem}.") from error


def text_of(content: str | Sequence[Part] | None, separator: str = "\n") -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if other := next((part.type for part in content if part.type not in _TEXT_PARTS), None):
        raise unsupported(other)
    return separator.join(part.text for part in content)


def unsupported(kind: str) -> InvalidInputError:
    return InvalidInputError(f"Content of type {kind[:40]!r} is not supported. Send text only.")


def given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def function(name: object, **fields: Any) -> Json:
    """A tool, a call or a choice of tool, in the form that the engine takes."""
    return {"type": "function", "function": {"name": name, **fields}}


def schema_of(kind: str, schema: Json | None) -> Json | None:
    """For OpenAI's formats."""
    if kind not in ("text", "json_object", "json_schema") or (kind == "json_schema" and schema is None):
        raise InvalidInputError("The response format must be text, json_object, or json_schema with a schema.")
    return None if kind == "text" else {"type": "object"} if schema is None else schema


def bias_of(bias: Json | None) -> Mapping[int, float] | None:
    try:
        amounts = {int(token): float(amount) for token, amount in (bias or {}).items()}
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid("logit_bias", "an object from token ids to numbers", bias) from error
    return {token: -math.inf if amount <= BANNING_BIAS else amount for token, amount in amounts.items()} or None


def logprob_entries(logprobs: Sequence[Logprob]) -> list[Json]:
    def entry(of: Logprob) -> Json:
        text = of.piece.decode(errors="replace")
        return {"token": text, "logprob": max(of.logprob, _LOWEST_LOGPROB), "bytes": list(of.piece)}

    return [{**entry(logprob), "top_logprobs": [entry(other) for other in logprob.top]} for logprob in logprobs]


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def server_sent(data: Json, *, named: bool = False) -> str:
    return (f"event: {data['type']}\n" if named else "") + f"data: {json.dumps(data)}\n\n"


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return _STATUSES.get(error.kind, 500) if isinstance(error, LocalspecError) else 500


def message_of(error: Exception) -> str:
    return error.detail if isinstance(error, HTTPException) else str(error)
