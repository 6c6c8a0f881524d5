"""Ollama's /api/chat and /api/generate."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any, Literal

from localspec.data import wire
from localspec.data.events import Event, Reply, ToolCall
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from localspec.server.protocols import base
from localspec.server.protocols.base import Json, Many, Open, Part, Translation, given, text_of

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
        if options.num_predict is not None:
            own["max_tokens"] = options.num_predict if options.num_predict > 0 else None
        return super().settings() | options.settings() | own


class _Message(Open):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | Many[Part] | None = None


class _ChatBody(_Body):
    messages: Many[_Message] | None = None
    tools: Many[Json] | None = None


class _GenerateBody(_Body):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None


class _Ollama(Translation):
    """With no prompt, a request only asks that the model be loaded."""

    stream_type = "application/x-ndjson"
    ping = ""

    def __init__(self, body: _Body, model_name: str) -> None:
        self.is_streamed = body.stream is not False
        self._model_name = model_name

    @abstractmethod
    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json: ...

    def whole(self, replies: Sequence[Reply]) -> Json:
        if not replies:
            return {**self._line(Event(), ()), "done": True, "done_reason": "load"}
        return self._line(replies[0], replies[0].tool_calls) | _ending(replies[0])

    def chunks(self, index: int, event: Event) -> str:
        line = self._line(event, [event.tool_call] if event.tool_call else ())
        return json.dumps(line | (_ending(event.reply) if event.reply else {})) + "\n"

    def closing(self, replies: Sequence[Reply]) -> str:
        return ""

    def failure(self, error: Exception) -> str:
        return json.dumps(error_body(error)) + "\n"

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
            system = [{"role": "system", "content": body.system}] if body.system else []
            self.requests = [Request(as_messages([*system, {"role": "user", "content": body.prompt}]), settings)]

    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        return {"response": text, **given(thinking=thinking or None)}


def error_body(error: Exception) -> Json:
    return {"error": base.message_of(error)}


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(timezone.utc) if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat().replace("+00:00", "Z")


def _message(message: _Message) -> Json:
    _refuse_images(message)
    renamed = {"name": message.extra("tool_name"), "reasoning_content": message.extra("thinking")}
    return {**(message.model_extra or {}), **renamed, "role": message.role, "content": text_of(message.content)}


def _refuse_images(holder: Open) -> None:
    if holder.extra("images"):
        raise base.unsupported("image")


def _ending(reply: Reply) -> Json:
    reading, writing = (int(_NANOSECONDS * s) for s in (reply.timings.prompt_seconds, reply.timings.writing_seconds))
    return {
        "done": True,
        "done_reason": "length" if reply.finish_reason == "length" else "stop",
        "total_duration": reading + writing,
        "load_duration": 0,
        "prompt_eval_count": reply.usage.prompt_tokens,
        "prompt_eval_duration": reading,
        "eval_count": reply.usage.completion_tokens,
        "eval_duration": max(writing, 1),  # clients divide by it
        **wire.extras(reply),
    }
