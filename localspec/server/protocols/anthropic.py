"""Anthropic's Messages API."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import BaseModel, Field

from localspec.data import wire
from localspec.data.events import CallText, Event, Reply
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from localspec.errors import ContextOverflowError
from localspec.server.ipc import Tokenize, Tokens
from localspec.server.offers import Offer
from localspec.server.protocols import base
from localspec.server.protocols.base import Json, Many, Open, Reasoning, Translation, function, given
from localspec.server.protocols.content import ContentReader, text_of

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


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | Many[Json]


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(BaseModel):
    schema_: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None
    effort: str | None = None


class _Thinking(BaseModel):
    type: str
    budget_tokens: int | None = None


class _Body(Open):
    messages: Annotated[Many[_Message], Field(min_length=1)]
    system: str | Many[Json] | None = None
    stream: bool | None = None
    stop_sequences: Many[str] | None = None
    tools: Many[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None


class Messages(Translation):
    def __init__(self, raw: Any, defaults: Settings, model_name: str, reads_images: bool = False) -> None:
        body = base.parse(_Body, raw)
        self.requests = [_request(body, defaults, reads_images)]
        self.is_streamed = bool(body.stream)
        self._identity = {"id": base.new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._blocks = 0
        self._open_block = ""  # its kind, or a call's id

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        blocks = [_block(kind, text) for kind, text in (("thinking", reply.thinking), ("text", reply.text)) if text]
        content = [*blocks, *map(_tool_use, base.calls_of(reply))]
        usage = _usage(reply.usage.prompt_tokens, reply.usage.completion_tokens)
        return {**self._identity, "content": content, **_ending(reply), "usage": usage, **wire.extras(reply)}

    def opening(self, prompt_tokens: int) -> str:
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(prompt_tokens, 0)}
        return _event("message_start", message={**self._identity, **message})

    def ping(self) -> str:
        return _event("ping")

    def chunks(self, index: int, event: Event) -> str:
        if call := event.call_text:
            block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            return self._open(call.id, block) + self._delta(
                {"type": "input_json_delta", "partial_json": call.arguments}
            )
        if event.tool_call:
            return self._close()
        kind = "thinking" if event.thinking else "text"
        text = event.thinking or event.text
        return self._open(kind, _block(kind, "")) + self._delta({"type": f"{kind}_delta", kind: text}) if text else ""

    def closing(self, replies: Sequence[Reply]) -> str:
        (reply,) = replies
        usage = _usage(reply.usage.prompt_tokens, reply.usage.completion_tokens)
        delta = _event("message_delta", delta=_ending(reply), usage=usage, **wire.extras(reply))
        return self._close() + delta + _event("message_stop")

    def failure(self, error: Exception) -> str:
        return base.server_sent(error_body(error), named=True)

    def _open(self, name: str, block: Json) -> str:
        if name == self._open_block:
            return ""
        closing = self._close()
        self._open_block = name
        return closing + _event("content_block_start", index=self._blocks, content_block=block)

    def _delta(self, delta: Json) -> str:
        return _event("content_block_delta", index=self._blocks, delta=delta)

    def _close(self) -> str:
        if not self._open_block:
            return ""
        self._blocks += 1
        self._open_block = ""
        return _event("content_block_stop", index=self._blocks - 1)


def count_tokens(raw: Any, offer: Offer) -> tuple[Tokenize, Callable[[Tokens], Json]]:
    request = _request(base.parse(_Body, raw), offer.settings, offer.reads_images)
    return Tokenize(request, with_pieces=False), lambda answer: {"input_tokens": len(answer.tokens)}


def error_body(error: Exception) -> Json:
    # Clients look for these words, and then shorten the conversation.
    message = f"prompt is too long. {error}" if isinstance(error, ContextOverflowError) else base.message_of(error)
    kind = _ERROR_TYPES.get(base.status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _request(body: _Body, defaults: Settings, reads_images: bool) -> Request:
    choice = body.tool_choice or _ToolChoice()
    output = body.output_config or _OutputConfig()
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
        reasoning_effort=output.effort,
        json_schema=output.format and output.format.schema_,
    )
    own |= Reasoning(max_tokens=body.thinking.budget_tokens if body.thinking else None).settings()
    system = "\n\n".join(
        text for text in map(text_of, _blocks(body.system or [])) if not text.startswith(_BILLING_BLOCK)
    )
    turns = [{"role": "system", "content": system}] if system else []
    reader = ContentReader(reads_images)
    for message in body.messages:
        turns += _turns(message, reader, is_newest=message is body.messages[-1] and not body.tools)
    messages = as_messages(turns)
    continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return Request(messages, defaults.updated(body.settings() | own), continues=continues)


def _blocks(content: str | list[Json]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _turns(message: _Message, reader: ContentReader, *, is_newest: bool) -> Iterator[Json]:
    """Each tool's result is a turn of its own."""
    blocks = _blocks(message.content)
    texts = []
    calls = []
    thinking = None
    for block in blocks:
        kind = block.get("type")
        if kind == "tool_result":
            yield reader.message("tool", block.get("content")) | {"tool_call_id": block.get("tool_use_id")}
        elif kind == "tool_use":
            calls.append({"id": block.get("id"), **function(block.get("name"), arguments=block.get("input"))})
        elif kind in ("thinking", "redacted_thinking"):
            thinking = block.get("thinking") or thinking
        else:
            texts.append(block)
    if texts or calls or not blocks:
        turn = reader.message(message.role, texts, is_newest=is_newest)
        yield turn | {"tool_calls": calls, "reasoning_content": thinking}


def _block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text, **({"signature": ""} if kind == "thinking" else {})}


def _tool_use(call: CallText) -> Json:
    """An unfinished call has the members that are whole, which is what Anthropic's clients make of its stream."""
    arguments = pydantic_core.from_json(call.arguments, allow_partial=True)
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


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
