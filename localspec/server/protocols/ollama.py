"""Ollama's /api/chat and /api/generate."""

import json
import math
import re
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, Literal

from localspec.data import wire
from localspec.data.checks import check_json_size, invalid
from localspec.data.events import Event, Reply, ToolCall
from localspec.data.images import IMAGE_PLACE
from localspec.data.messages import Message, as_messages
from localspec.data.options import MAX_CONTEXT
from localspec.data.request import Request, Settings
from localspec.errors import InvalidInputError
from localspec.server.offers import Terms
from localspec.server.protocols import base
from localspec.server.protocols.base import Json, Many, Open, Reasoning, Translation, given
from localspec.server.protocols.content import Content, ContentReader, text_of

NANOSECONDS = 10**9
# The units of Go's durations, the longer spellings first.
_UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_AMOUNT = re.compile(rf"(\d+\.?\d*|\.\d+)({'|'.join(_UNITS)}|$)", re.ASCII)
_MAX_DURATION_LENGTH = 64
_FOREVER_SECONDS = 10**9


class _Options(Open):
    num_predict: int | None = None
    num_ctx: int | None = None


class ModelBody(Open):
    """Any request that needs its model loaded."""

    options: _Options | None = None
    keep_alive: Any = None

    def terms(self) -> Terms:
        context_size = (self.options and self.options.num_ctx) or 0
        keep_alive = None if self.keep_alive in (None, "") else _seconds(self.keep_alive)
        return Terms(min(max(context_size, 0), MAX_CONTEXT), keep_alive)


class _Body(ModelBody):
    stream: bool | None = None
    format: Literal["json", ""] | Json | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def settings(self) -> Json:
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
    images: Any = None


class _ChatBody(_Body):
    messages: Many[_Message] | None = None
    tools: Many[Json] | None = None


class _GenerateBody(_Body):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    raw: bool | None = None
    context: Any = None
    images: Any = None


class _Ollama(Translation):
    """With no prompt, a request only asks that the model be loaded, or with a keep_alive of 0 unloaded."""

    stream_type = "application/x-ndjson"

    def __init__(self, body: _Body, model_name: str) -> None:
        self.is_streamed = body.stream is not False
        self.terms = body.terms()
        self._model_name = model_name

    @abstractmethod
    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json: ...

    def whole(self, replies: Sequence[Reply]) -> Json:
        if not replies:
            reason = "unload" if self.terms.keep_alive == 0 else "load"
            return {**self._line(Event(), ()), "done": True, "done_reason": reason}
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
        load = int(NANOSECONDS * self.load_seconds)
        prefill = int(NANOSECONDS * reply.timings.prompt_seconds)
        decode = int(NANOSECONDS * reply.timings.writing_seconds)
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "total_duration": load + prefill + decode,
            "load_duration": load,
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
    def __init__(self, raw: Any, defaults: Settings, model_name: str, reads_images: bool = False) -> None:
        body = base.parse(_ChatBody, raw)
        super().__init__(body, model_name)
        settings = defaults.updated(body.settings() | given(tools=body.tools))
        self.requests = []
        self._calls = 0
        if body.messages:
            reader = ContentReader(reads_images)
            newest = None if body.tools else body.messages[-1]
            messages = as_messages([_message(message, reader, message is newest) for message in body.messages])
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
    def __init__(self, raw: Any, defaults: Settings, model_name: str, reads_images: bool = False) -> None:
        body = base.parse(_GenerateBody, raw)
        super().__init__(body, model_name)
        question = ContentReader(reads_images).message("user", _with_images(body.prompt, body.images), is_newest=True)
        settings = defaults.updated(body.settings())
        self.requests = []
        if body.suffix or (body.raw and body.prompt):
            if body.images:
                raise InvalidInputError("Images need the chat template. Leave out raw and suffix.")
            self.requests = [Request(body.prompt or "", settings, body.suffix or None)]
        elif body.prompt or body.images:
            messages = _messages_in(body.context)
            if body.system:
                messages = [
                    Message(role="system", content=body.system),
                    *(m for m in messages if m["role"] != "system"),
                ]
            self.requests = [Request([*messages, *as_messages([question])], settings)]

    def _content(self, text: str, thinking: str, calls: Sequence[ToolCall]) -> Json:
        return {"response": text, **given(thinking=thinking or None)}

    def _ending(self, reply: Reply) -> Json:
        """The context is the conversation, as the bytes of JSON. Unlike tokens, that can be templated again."""
        prompt = self.requests[0].prompt
        if not isinstance(prompt, list):
            return super()._ending(reply)
        turns = [*prompt, Message(role="assistant", content=reply.text)]
        conversation = json.dumps(list(map(_only_text, turns)), ensure_ascii=False)
        return super()._ending(reply) | {"context": list(conversation.encode(errors="replace"))}


def _messages_in(context: Any) -> list[Message]:
    """One that another server made is ignored."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        text = bytes(context).decode() if isinstance(context, list) else ""
        check_json_size("context", text)
        if isinstance(conversation := json.loads(text), list):
            return as_messages(list(map(_only_text, conversation)))
    return []


def _only_text(message: Any) -> Json:
    """A context carries no images. It comes back from the client, whose strings there would be taken for paths."""
    return {"role": message["role"], "content": text_of(message["content"]).replace(IMAGE_PLACE, "")}


def _seconds(duration: object) -> float:
    """A negative one means for ever."""
    seconds = duration
    if isinstance(duration, str) and len(duration) <= _MAX_DURATION_LENGTH:
        text = duration.strip().lower()
        unsigned = text.removeprefix("-").removeprefix("+")
        amounts = _AMOUNT.findall(unsigned)
        if amounts and "".join(map("".join, amounts)) == unsigned:
            sign = -1 if text.startswith("-") else 1
            seconds = sign * sum(float(number) * _UNITS[unit or "s"] for number, unit in amounts)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise invalid("keep_alive", 'a number of seconds, or a duration such as "10m" or "1h30m"', duration)
    return seconds if 0 <= seconds < _FOREVER_SECONDS else math.inf


def error_body(error: Exception) -> Json:
    return {"error": base.message_of(error)}


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(timezone.utc) if seconds is None else datetime.fromtimestamp(seconds, timezone.utc)
    return moment.isoformat().replace("+00:00", "Z")


def _message(message: _Message, reader: ContentReader, is_newest: bool) -> Json:
    renamed = {"name": message.extra("tool_name"), "reasoning_content": message.extra("thinking")}
    own = reader.message(message.role, _with_images(message.content, message.images), is_newest=is_newest)
    return {**(message.model_extra or {}), **renamed, **own}


def _with_images(content: Content, images: Any) -> Any:
    """As parts, the images first."""
    if not images:
        return content
    parts = [{"type": "image", "data": data} for data in (images if isinstance(images, list) else [images])]
    return [*parts, content] if content else parts
