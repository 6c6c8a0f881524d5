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
from localspec.data.events import CallText, Event, Logprob, Reply
from localspec.data.request import BANNING_BIAS, Request, Settings
from localspec.errors import InvalidInputError, Kind, LocalspecError
from localspec.server.library import UnknownModelError
from localspec.server.offers import Terms

Json = dict[str, Any]
_Item = TypeVar("_Item")
# A list that is checked only up to its first fault. Pydantic would otherwise describe each of a million.
Many = Annotated[list[_Item], Field(fail_fast=True)]

# Fields that every protocol takes as `Settings` has them. They are checked there.
_SETTINGS = [name for name, option in options_of(Settings).items() if option.on_routes]
# As llama-server and vLLM name it.
_BUDGET_FIELDS = ("thinking_budget_tokens", "reasoning_budget_tokens", "thinking_token_budget")
_STATUSES: dict[Kind, int] = {"invalid_input": 400, "context_overflow": 400, "busy": 429, "unavailable": 503}
_LOWEST_LOGPROB = -9999


class Translation(ABC):
    """One HTTP request: what it asks of the engine, and the shapes of its answer."""

    requests: list[Request]
    is_streamed: bool
    stream_type = "text/event-stream"
    files: Sequence[tuple[str, str]] | None = None  # as in `ipc.Generate`
    terms = Terms()
    load_seconds = 0.0  # that it waited for its model
    streams_an_overflow = False  # its clients look for one among the events, and not in the status

    @abstractmethod
    def whole(self, replies: Sequence[Reply]) -> Json | list[Json]: ...

    def opening(self, prompt_tokens: int) -> str:
        return ""

    def ping(self) -> str:
        """What keeps a silent stream open."""
        return ": ping\n\n"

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
        budgets = (self.extra(name) for name in _BUDGET_FIELDS if self.extra(name) is not None)
        options = given(thinking_budget=next(budgets, None))
        options |= {name: self.extra(name) for name in _SETTINGS if self.extra(name) is not None}
        # llama-server's and Ollama's clients send -1 for "no limit" and for "any seed".
        return options | {name: None for name in ("max_tokens", "seed", "thinking_budget") if options.get(name) == -1}


class Reasoning(BaseModel):
    effort: str | None = None
    max_tokens: int | None = None

    def settings(self) -> Json:
        think = None if self.effort is None else self.effort != "none"
        budget = None if self.max_tokens == -1 else self.max_tokens
        return given(think=think, reasoning_effort=self.effort, thinking_budget=budget)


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


def calls_of(reply: Reply) -> list[CallText]:
    """With any that is unfinished, since a stream has already sent its start."""
    finished = [
        CallText(id=call.id, name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False))
        for call in reply.tool_calls
    ]
    return [*finished, *filter(None, [reply.unfinished_call])]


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
    if isinstance(error, UnknownModelError):
        return 404
    return _STATUSES.get(error.kind, 500) if isinstance(error, LocalspecError) else 500


def message_of(error: Exception) -> str:
    return error.detail if isinstance(error, HTTPException) else str(error)
