"""OpenAI's chat completions, and what its other routes share with them."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from localspec.data import wire
from localspec.data.events import CallText, Event, Reply
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from localspec.errors import ContextOverflowError
from localspec.server.ipc import Loaded
from localspec.server.library import UnknownModelError
from localspec.server.offers import Offer
from localspec.server.protocols import base
from localspec.server.protocols.base import Json, Many, Open, Reasoning, Translation, given, server_sent
from localspec.server.protocols.content import Content, ContentReader, text_of

MAX_CHOICES = 16
_ROLES = {"developer": "system", "function": "tool"}
_LANGUAGES = ("source_lang_code", "target_lang_code")


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _JsonSchema(BaseModel):
    schema_: Json | None = Field(default=None, alias="schema")


class _ResponseFormat(_JsonSchema):
    type: str = "text"
    json_schema: _JsonSchema | None = None


class CompletionBody(Open):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_completion_tokens: int | None = None
    logit_bias: Json | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    response_format: _ResponseFormat | None = None

    def settings(self) -> Json:
        form = self.response_format or _ResponseFormat()
        schema = base.schema_of(form.type, (form.json_schema or form).schema_)
        own = given(logit_bias=base.bias_of(self.logit_bias), json_schema=schema, max_tokens=self.max_completion_tokens)
        return super().settings() | own | ({"max_tokens": None} if self.max_completion_tokens == -1 else {})


class _Message(Open):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None


class _Prediction(BaseModel):
    type: Literal["content"]
    content: str | Many[Json]


class _ChatBody(CompletionBody):
    messages: Annotated[Many[_Message], Field(min_length=1)]
    prediction: _Prediction | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    token_sources: bool | None = None


class Choices(Translation):
    """The frame around the choices of a chat or text completion."""

    def __init__(self, body: CompletionBody, model_name: str, prefix: str, kinds: tuple[str, str]) -> None:
        self.is_streamed = bool(body.stream)
        self._choices = body.n or 1
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._identity = {"id": base.new_id(prefix), "created": int(time.time()), "model": model_name}
        self._whole_kind, self._chunk_kind = kinds

    def closing(self, replies: Sequence[Reply]) -> str:
        usage = self._chunk([], usage=self._usage(replies), **wire.extras(*replies)) if self._wants_usage else ""
        return f"{usage}data: [DONE]\n\n"

    def failure(self, error: Exception) -> str:
        return server_sent(error_body(error))

    def _framed(self, choices: list[Json], replies: Sequence[Reply]) -> Json:
        frame = {**self._identity, "object": self._whole_kind, "choices": choices}
        return {**frame, "usage": self._usage(replies), **wire.extras(*replies)}

    def _chunk(self, choices: list[Json], **more: Any) -> str:
        return server_sent({**self._identity, "object": self._chunk_kind, "choices": choices, **more})

    def _usage(self, replies: Sequence[Reply]) -> Json:
        return wire.usage(*replies, choices=self._choices)


class ChatCompletion(Choices):
    def __init__(self, raw: Any, defaults: Settings, model_name: str, reads_images: bool = False) -> None:
        body = base.parse(_ChatBody, raw)
        super().__init__(body, model_name, "chatcmpl-", ("chat.completion", "chat.completion.chunk"))
        own = given(
            prediction=body.prediction and text_of(body.prediction.content, ""),
            logprobs=(body.top_logprobs or 0) if body.logprobs else None,
            parallel_tool_calls=body.parallel_tool_calls,
        )
        if isinstance(body.extra("reasoning"), dict):  # as OpenRouter's clients send it
            own |= base.parse(Reasoning, body.extra("reasoning")).settings()
        own |= Reasoning(effort=body.reasoning_effort).settings()
        settings = defaults.updated(body.settings() | own | tool_settings(body.tools or [], body.tool_choice))
        if languages := _languages(body.messages[-1].content):
            settings = settings.updated({"chat_template_kwargs": {**settings.chat_template_kwargs, **languages}})
        reader = ContentReader(reads_images)
        newest = None if body.tools else body.messages[-1]
        messages = as_messages([_message(message, reader, message is newest) for message in body.messages])
        continues = bool(body.continue_final_message)
        self.requests = [Request(messages, settings, continues=continues, choice=at) for at in range(self._choices)]
        self._has_logprobs = settings.logprobs is not None
        self._has_sources = body.token_sources
        self._call_ids: defaultdict[int, list[str]] = defaultdict(list)  # by choice

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            calls = list(map(_call, base.calls_of(reply)))
            message = {"role": "assistant", "content": reply.text or (None if calls else "")}
            message |= given(reasoning_content=reply.thinking or None, tool_calls=calls or None)
            choices.append(self._choice(index, reply, reply.finish_reason) | {"message": message})
        return self._framed(choices, replies)

    def opening(self, prompt_tokens: int) -> str:
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return "".join(self._chunk([{"index": index, **start}]) for index in range(self._choices))

    def chunks(self, index: int, event: Event) -> str:
        delta = given(content=event.text or None, reasoning_content=event.thinking or None)
        if event.call_text:
            delta["tool_calls"] = [self._call_delta(self._call_ids[index], event.call_text)]
        if not (delta or event.logprobs or event.reply):
            return ""
        choice = self._choice(index, event, event.reply.finish_reason if event.reply else None) | {"delta": delta}
        if self._has_sources:
            choice |= {"source": event.source, "drafted": event.drafted, "accepted": event.accepted}
        return self._chunk([choice], **(wire.extras(event.reply) if event.reply else {}))

    def _call_delta(self, identifiers: list[str], piece: CallText) -> Json:
        """Only a call's first piece names it. Clients would join a name that came again."""
        if identifiers[-1:] == [piece.id]:
            return {"index": len(identifiers) - 1, "function": {"arguments": piece.arguments}}
        identifiers.append(piece.id)
        return {"index": len(identifiers) - 1, **_call(piece)}

    def _choice(self, index: int, holder: Event | Reply, finish_reason: str | None) -> Json:
        logprobs = {"content": base.logprob_entries(holder.logprobs)} if self._has_logprobs else None
        return {"index": index, "logprobs": logprobs, "finish_reason": finish_reason}


def tool_settings(tools: Sequence[Json], choice: str | Json | None) -> Json:
    """Tools that a provider would run itself, such as web search, are left out."""
    tools = [tool for tool in tools if tool.get("type", "function") == "function"]
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = base.parse(_AllowedTools, choice.get("allowed_tools", choice))
        names = {_name_in(tool) for tool in allowed.tools}
        tools = [tool for tool in tools if _name_in(tool) in names]
        choice = allowed.mode
    return given(tools=tools, tool_choice=choice)


class _AllowedTools(BaseModel):
    mode: str = "auto"
    tools: Many[Json]


def model(offer: Offer, running: Loaded | None) -> Json:
    return {
        "id": offer.name,
        "object": "model",
        "created": int(offer.modified),
        "owned_by": "localspec",
        "max_model_len": running.info.context_size if running else offer.default_context,
        "aliases": list(offer.aliases),
        "capabilities": offer.capabilities,
        "status": {"value": "loaded" if running else "unloaded"},
    }


def error_body(error: Exception) -> Json:
    status = base.status_of(error)
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(status, "invalid_request_error")
    return {
        "error": {
            "message": base.message_of(error),
            "type": "server_error" if status >= 500 else kind,
            "param": None,
            "code": error_code(error),
        }
    }


def error_code(error: Exception) -> str | None:
    if isinstance(error, UnknownModelError):
        return "model_not_found"
    return "context_length_exceeded" if isinstance(error, ContextOverflowError) else None


def _name_in(tool: Json) -> str:
    return str((tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name"))


def _languages(content: Content) -> Json:
    """TranslateGemma's clients put them in the text part."""
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return {key: part[key] for part in parts for key in _LANGUAGES if key in part}


def _message(message: _Message, reader: ContentReader, is_newest: bool) -> Json:
    calls = message.extra("tool_calls")
    if message.extra("function_call") and not calls:  # the form from before there were tools
        calls = [{"function": message.extra("function_call")}]
    return {
        **(message.model_extra or {}),
        **reader.message(_ROLES.get(message.role, message.role), message.content, is_newest=is_newest),
        "reasoning_content": message.extra("reasoning_content") or message.extra("reasoning"),
        "tool_calls": list(map(_as_function_call, calls)) if isinstance(calls, list) else calls,
    }


def _as_function_call(call: Any) -> Any:
    """A custom tool takes one text."""
    custom = call.get("custom") if isinstance(call, dict) else None
    if not isinstance(custom, dict):
        return call
    return call | base.function(custom.get("name"), arguments={"input": custom.get("input")})


def _call(call: CallText) -> Json:
    return {"id": call.id, **base.function(call.name, arguments=call.arguments)}
