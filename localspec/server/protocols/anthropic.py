"""Anthropic's Messages API."""

import json
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from localspec.data import wire
from localspec.data.events import Event, Reply, ToolCall
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from localspec.errors import ContextOverflowError
from localspec.server.ipc import Tokenize
from localspec.server.protocols import base
from localspec.server.protocols.base import Json, Many, Open, Part, Translation, function, given, text_of

# Claude Code starts its system prompt with this, and changes it for each request, which would defeat the cache.
_BILLING_BLOCK = "x-anthropic-billing-header"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _Block(Part):
    content: str | Many[Part] | None = None


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Many[_Block]


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(BaseModel):
    schema_: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None


class _Body(Open):
    messages: Annotated[Many[_Message], Field(min_length=1)]
    system: str | Many[Part] | None = None
    stream: bool | None = None
    stop_sequences: Many[str] | None = None
    tools: Many[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: Part | None = None
    output_config: _OutputConfig | None = None


class Messages(Translation):
    ping = base.server_sent({"type": "ping"}, named=True)

    def __init__(self, raw: Any, defaults: Settings, model_name: str) -> None:
        body = base.parse(_Body, raw)
        self.requests = [_request(body, defaults)]
        self.is_streamed = bool(body.stream)
        self._identity = {"id": base.new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._blocks = 0
        self._open_kind = ""

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        blocks = [_block(kind, text) for kind, text in (("thinking", reply.thinking), ("text", reply.text)) if text]
        content = [*blocks, *map(_tool_use, reply.tool_calls)]
        usage = _usage(reply.usage.prompt_tokens, reply.usage.completion_tokens)
        return {**self._identity, "content": content, **_ending(reply), "usage": usage, **wire.extras(reply)}

    def opening(self, prompt_tokens: int) -> str:
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(prompt_tokens, 0)}
        return _event("message_start", message={**self._identity, **message})

    def chunks(self, index: int, event: Event) -> str:
        if call := event.tool_call:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments, ensure_ascii=False)}
            return self._open({**_tool_use(call), "input": {}}) + self._delta(delta) + self._close()
        kind, text = ("thinking", event.thinking) if event.thinking else ("text", event.text)
        opening = self._open(_block(kind, "")) if text and kind != self._open_kind else ""
        return opening + self._delta({"type": f"{kind}_delta", kind: text}) if text else ""

    def closing(self, replies: Sequence[Reply]) -> str:
        (reply,) = replies
        usage = _usage(reply.usage.prompt_tokens, reply.usage.completion_tokens)
        delta = _event("message_delta", delta=_ending(reply), usage=usage, **wire.extras(reply))
        return self._close() + delta + _event("message_stop")

    def failure(self, error: Exception) -> str:
        return base.server_sent(error_body(error), named=True)

    def _open(self, block: Json) -> str:
        closing = self._close()
        self._open_kind = block["type"]
        return closing + _event("content_block_start", index=self._blocks, content_block=block)

    def _delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=self._blocks, delta=delta)

    def _close(self) -> str:
        if not self._open_kind:
            return ""
        self._blocks = self._blocks + 1
        self._open_kind = ""
        return _event("content_block_stop", index=self._blocks - 1)


def count_tokens(raw: Any, defaults: Settings) -> tuple[Tokenize, Callable[[Sized], Json]]:
    return Tokenize(_request(base.parse(_Body, raw), defaults)), lambda tokens: {"input_tokens": len(tokens)}


def error_body(error: Exception) -> Json:
    # Clients look for these words, and then shorten the conversation.
    message = f"prompt is too long. {error}" if isinstance(error, ContextOverflowError) else base.message_of(error)
    kind = _ERROR_TYPES.get(base.status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _request(body: _Body, defaults: Settings) -> Request:
    choice = body.tool_choice or _ToolChoice()
    form = body.output_config and body.output_config.format
    own = given(
        stop=body.stop_sequences,
        # Tools with no schema are those that Anthropic runs itself.
        tools=[
            function(tool.get("name"), description=tool.get("description"), parameters=tool["input_schema"])
            for tool in body.tools or ()
            if "input_schema" in tool
        ],
        tool_choice=_TOOL_CHOICES.get(choice.type) or function(choice.name),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        think=body.thinking.type != "disabled" if body.thinking else bool(defaults.think),
        json_schema=form and form.schema_,
    )
    parts = [Part(type="text", text=body.system)] if isinstance(body.system, str) else body.system or []
    system = text_of([part for part in parts if not part.text.startswith(_BILLING_BLOCK)], "\n\n")
    turns = [{"role": "system", "content": system}] if system else []
    messages = as_messages([*turns, *(turn for message in body.messages for turn in _turns(message))])
    continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return Request(messages, defaults.updated(body.settings() | own), continues=continues)


def _turns(message: _Message) -> Iterator[Json]:
    """Each tool's result is a turn of its own."""
    blocks = [_Block(type="text", text=message.content)] if isinstance(message.content, str) else message.content
    texts = []
    calls = []
    thinking = None
    for block in blocks:
        if block.type == "tool_result":
            yield {"role": "tool", "content": text_of(block.content), "tool_call_id": block.extra("tool_use_id")}
        elif block.type == "tool_use":
            calls.append({"id": block.extra("id"), **function(block.extra("name"), arguments=block.extra("input"))})
        elif block.type in ("thinking", "redacted_thinking"):
            thinking = block.extra("thinking")
        else:
            texts.append(block)
    if texts or calls or not blocks:
        yield {"role": message.role, "content": text_of(texts), "tool_calls": calls, "reasoning_content": thinking}


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text, **({"signature": ""} if kind == "thinking" else {})}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _ending(reply: Reply) -> Json:
    reason = "stop_sequence" if reply.stop_text and not reply.tool_calls else _STOP_REASONS[reply.finish_reason]
    return {"stop_reason": reason, "stop_sequence": reply.stop_text if reason == "stop_sequence" else None}


def _usage(prompt_tokens: int, written: int) -> Json:
    """Clients add the cache's counts to input_tokens, which a stream must state before the cache is consulted."""
    return {
        "input_tokens": prompt_tokens,
        "output_tokens": written,
        "cache_read_input_tokens": 0,
        "cache_creation_input_tokens": 0,
    }


def _event(kind: str, **fields: Any) -> str:
    return base.server_sent({"type": kind, **fields}, named=True)
