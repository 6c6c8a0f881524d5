"""OpenAI's chat completions: wire format to `Request`, and `Event`s to wire format."""

import json
import math
import secrets
import time
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from localspec import wire
from localspec.errors import ContextOverflowError, InvalidInputError
from localspec.events import Event, Reply
from localspec.request import Message, Request, Settings, as_messages

# Fields that are `Settings` as they stand, and are checked there.
_SETTINGS = (
    "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty",
    "seed", "max_tokens", "stop", "draft_tokens", "accept", "lookup_history",
)  # fmt: skip
# OpenAI's lowest bias means "never".
_BAN = -100


class _Part(BaseModel):
    type: str
    text: str = ""


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None


class _Prediction(BaseModel):
    type: Literal["content"]
    content: str | list[_Part]


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _ResponseFormat(BaseModel):
    type: str = "text"


class _Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[_Message], Field(min_length=1)]
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_completion_tokens: int | None = None
    logit_bias: dict[int, float] | None = None
    prediction: _Prediction | None = None
    n: int | None = None
    logprobs: bool | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    response_format: _ResponseFormat | None = None


class ChatCompletion:
    """One request to /v1/chat/completions, and the shapes of its answer."""

    def __init__(self, raw: bytes, defaults: Settings, model_name: str) -> None:
        try:
            body = _Body.model_validate_json(raw)
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidInputError(f"{'.'.join(map(str, first['loc'])) or 'The body'}: {first['msg']}.") from error
        _refuse_unsupported(body)
        self.request = Request(as_messages([_message(m) for m in body.messages]), defaults.updated(_options(body)))
        self.is_streamed = bool(body.stream)
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._identity = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}

    def whole(self, reply: Reply) -> dict[str, Any]:
        message = {"role": "assistant", "content": reply.text}
        return {
            **self._identity,
            "object": "chat.completion",
            "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reply.finish_reason}],
            "usage": wire.usage(reply),
            "timings": wire.timings(reply),
        }

    def opening(self) -> str:
        return self._chunk([_choice({"role": "assistant", "content": ""})])

    def chunks(self, event: Event) -> str:
        if not (reply := event.reply):
            return self._chunk([_choice({"content": event.text})])
        last, timings = [_choice({}, reply.finish_reason)], wire.timings(reply)
        if self._wants_usage:
            return self._chunk(last) + self._chunk([], usage=wire.usage(reply), timings=timings) + "data: [DONE]\n\n"
        return self._chunk(last, timings=timings) + "data: [DONE]\n\n"

    def _chunk(self, choices: list[dict[str, Any]], **more: Any) -> str:
        return server_sent({**self._identity, "object": "chat.completion.chunk", "choices": choices, **more})


def server_sent(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def models(name: str, created: int) -> dict[str, Any]:
    return {"object": "list", "data": [{"id": name, "object": "model", "created": created, "owned_by": "localspec"}]}


def error_body(error: Exception, status: int) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error),
            "type": "server_error" if status >= 500 else "invalid_request_error",
            "param": None,
            "code": "context_length_exceeded" if isinstance(error, ContextOverflowError) else None,
        }
    }


def _choice(delta: dict[str, str], finish_reason: str | None = None) -> dict[str, Any]:
    return {"index": 0, "delta": delta, "finish_reason": finish_reason}


def _message(message: _Message) -> Message:
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": _text(message.content or "", "\n")}


def _text(content: str | list[_Part], separator: str) -> str:
    if isinstance(content, str):
        return content
    if other := next((part.type for part in content if part.type != "text"), None):
        raise InvalidInputError(f"Content of type {other[:40]!r} is not supported. Send text only.")
    return separator.join(part.text for part in content)


def _options(body: _Body) -> dict[str, Any]:
    extra = body.model_extra or {}
    options = {name: extra[name] for name in _SETTINGS if extra.get(name) is not None}
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    # llama-server's clients send -1 for "no limit" and for "any seed".
    options |= {name: None for name in ("max_tokens", "seed") if options.get(name) == -1}
    if body.prediction:
        options["prediction"] = _text(body.prediction.content, "")
    if body.logit_bias:
        options["logit_bias"] = {token: -math.inf if bias <= _BAN else bias for token, bias in body.logit_bias.items()}
    return options


def _refuse_unsupported(body: _Body) -> None:
    """Ignoring these would give an answer that looks right and is not what was asked for."""
    asked = {
        "n": body.n not in (None, 1),
        "logprobs": body.logprobs,
        "tools": body.tools and body.tool_choice != "none",
        "response_format": body.response_format and body.response_format.type != "text",
    }
    if name := next((name for name, is_asked in asked.items() if is_asked), None):
        raise InvalidInputError(f"`{name}` is not supported. Leave it out.")
