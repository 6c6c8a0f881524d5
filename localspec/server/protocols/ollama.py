"""Ollama's /api/chat and /api/generate."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, Literal

from localspec.data import wire
from localspec.data.checks import check_json_size
from localspec.data.events import Event, Reply, ToolCall
from localspec.data.messages import Message, as_messages
from localspec.data.request import Request, Settings
from localspec.server.protocols import base
from localspec.server.protocols.base import Json, Many, Open, Reasoning, Translation, given
from localspec.server.protocols.content import Content, note, text_of, unsupported

_NANOSECONDS = 10**9


class _Options(Open):
    num_predict: int | None = None


class _Body(Open):
    stream: bool | None = None
    options: _Options | None = None
    format: Literal["json", ""] | Json | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def settings(self) -> Json:
        """num_ctx and keep_alive are ignored: they are set when the server starts."""
        options = self.options or _Options()
        own = given(
            json_schema={"type": "object"} if self.format == "json" else self.format or None,
            think=None if self.think is None else bool(self.think),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
        )
        if self.think and isinstance(self.think, str):
            own |= Reasoning(effort=self.think).settings()
        if options.num_predict is not None:
            own["max_tokens"] = options.num_predict if options.num_predict > 0 else None
        return super().settings() | options.settings() | own


class _Message(Open):
    role: Literal["system", "user", "assistant", "tool"]
    content: Content = None


class _ChatBody(_Body):
    messages: Many[_Message] | None = None
    tools: Many[Json] | None = None


class _GenerateBody(_Body):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: Any = None


class _Ollama(Translation):
    """With no prompt, a request only asks that the model be loaded."""

    stream_type = "application/x-ndjson"

    def __init__(self, body: _Body, model_name: str) -> None:
        self.is_streamed = body.stream is not False
        self._model_name = model_name

    @abstractmethod
    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json: ...

    def whole(self, replies: Sequence[Reply]) -> Json:
        if not replies:
            return {**self._line(Event(), ()), "done": True, "done_reason": "load"}
        return self._line(replies[0], replies[0].tool_calls) | self._ending(replies[0])

    def ping(self) -> str:
        return ""  # lines of JSON have no comments

    def chunks(self, index: int, event: Event) -> str:
        if event.call_text and not event.logprobs:  # arguments are an object here, so a call is sent whole
            return ""
        line = self._line(event, [event.tool_call] if event.tool_call else ())
        return json.dumps(line | (self._ending(event.reply) if event.reply else {})) + "\n"

    def closing(self, replies: Sequence[Reply]) -> str:
        return ""

    def failure(self, error: Exception) -> str:
        return json.dumps(error_body(error)) + "\n"

    def _ending(self, reply: Reply) -> Json:
        prefill = int(_NANOSECONDS * reply.timings.prompt_seconds)
        decode = int(_NANOSECONDS * reply.timings.writing_seconds)
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "total_duration": prefill + decode,
            "load_duration": 0,
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": prefill,
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": max(decode, 1),  # clients divide by it
            **wire.extras(reply),
        }

    def _line(self, holder: Event | Reply, calls: Sequence[ToolCall]) -> Json:
        content = self._content(holder.text, holder.thinking, calls)
        frame = {"model": self._model_name, "created_at": timestamp(), "done": False}
        return frame | content | given(logprobs=base.logprob_entries(holder.logprobs) or None)


class Chat(_Ollama):
    def __init__(self, raw: Any, defaults: Settings, model_name: str) -> None:
        body = base.parse(_ChatBody, raw)
        super().__init__(body, model_name)
        settings = defaults.updated(body.settings() | given(tools=body.tools))
        self.requests = []
        self._calls = 0
        if body.messages:
            if body.messages[-1].role == "user" and not body.tools:
                _refuse_images(body.messages[-1])
            messages = as_messages([_message(message) for message in body.messages])
            continues = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
            self.requests = [Request(messages, settings, continues=continues)]

    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        listed = [
            {"id": call.id, "function": {"index": at, "name": call.name, "arguments": call.arguments}}
            for at, call in enumerate(calls, self._calls)
        ]
        self._calls += len(calls)
        return {
            "message": {
                "role": "assistant",
                "content": text,
                **given(thinking=thinking or None, tool_calls=listed or None),
            }
        }


class Generate(_Ollama):
    def __init__(self, raw: Any, defaults: Settings, model_name: str) -> None:
        body = base.parse(_GenerateBody, raw)
        super().__init__(body, model_name)
        _refuse_images(body)
        settings = defaults.updated(body.settings())
        self.requests = []
        if body.suffix or (body.raw and body.prompt):
            self.requests = [Request(body.prompt or "", settings, body.suffix or None)]
        elif body.prompt:
            messages = _messages_in(body.context)
            if body.system:
                messages = [
                    Message(role="system", content=body.system),
                    *(m for m in messages if m["role"] != "system"),
                ]
            self.requests = [Request([*messages, Message(role="user", content=body.prompt)], settings)]

    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        return {"response": text, **given(thinking=thinking or None)}

    def _ending(self, reply: Reply) -> Json:
        """The context is the conversation, as the bytes of JSON. Unlike tokens, that can be templated again."""
        prompt = self.requests[0].prompt
        if not isinstance(prompt, list):
            return super()._ending(reply)
        conversation = json.dumps([*prompt, Message(role="assistant", content=reply.text)], ensure_ascii=False)
        return super()._ending(reply) | {"context": list(conversation.encode(errors="replace"))}


def _messages_in(context: Any) -> list[Message]:
    """One that another server made is ignored."""
    with suppress(ValueError, TypeError, RecursionError):
        text = bytes(context).decode() if isinstance(context, list) else ""
        check_json_size("context", text)
        if isinstance(conversation := json.loads(text), list):
            return as_messages(conversation)
    return []


def error_body(error: Exception) -> Json:
    return {"error": base.message_of(error)}


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(timezone.utc) if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat().replace("+00:00", "Z")


def _message(message: _Message) -> Json:
    renamed = {"name": message.extra("tool_name"), "reasoning_content": message.extra("thinking")}
    content = "\n".join(filter(None, [text_of(message.content), message.extra("images") and note("image")]))
    return {**(message.model_extra or {}), **renamed, "role": message.role, "content": content}


def _refuse_images(holder: Open) -> None:
    if holder.extra("images"):
        raise unsupported("image")
