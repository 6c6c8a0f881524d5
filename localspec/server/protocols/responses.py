"""OpenAI's Responses API, without stored state: each request brings its whole history."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic_core
from pydantic import BaseModel, Field

from localspec.data import wire
from localspec.data.events import CallText, Event, Reply
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from localspec.errors import InvalidInputError
from localspec.server.protocols import base, openai
from localspec.server.protocols.base import Json, Many, Open, Reasoning, Translation, given
from localspec.server.protocols.content import ContentReader, text_of
from localspec.server.protocols.responses_input import Item, Tools, found_tools, messages

# By kind of item: its id's prefix, and the type of its one part.
_TEXT_ITEMS = {"reasoning": ("rs_", "reasoning_text"), "message": ("msg_", "output_text")}


class _Format(BaseModel):
    type: str = "text"
    schema_: Json | None = Field(default=None, alias="schema")


class _Text(BaseModel):
    format: _Format | None = None


class _Body(Open):
    input: str | Many[Item]
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: int | None = None
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: Reasoning | None = None


class Responses(Translation):
    streams_an_overflow = True

    def __init__(self, raw: Any, defaults: Settings, model_name: str, reads_images: bool = False) -> None:
        body = base.parse(_Body, raw)
        if body.extra("previous_response_id") or body.extra("conversation"):
            raise InvalidInputError("This server stores no responses. Send the whole history in input.")
        items = [Item(content=body.input)] if isinstance(body.input, str) else body.input
        form = (body.text and body.text.format) or _Format()
        own = given(
            max_tokens=body.max_output_tokens,
            json_schema=base.schema_of(form.type, form.schema_),
            parallel_tool_calls=body.parallel_tool_calls,
        )
        self._tools = Tools([*(body.tools or ()), *found_tools(items)])
        own |= openai.tool_settings(self._tools.functions, self._tools.choice(body.tool_choice))
        settings = defaults.updated(body.settings() | own | (body.reasoning or Reasoning()).settings())
        history = messages(body.instructions, items, ContentReader(reads_images), has_tools=bool(body.tools))
        self.requests = [Request(as_messages(history), settings)]
        self.is_streamed = bool(body.stream)
        self._response: Json = {
            "id": base.new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": settings.parallel_tool_calls,
        }
        self._items: list[Json] = []
        self._open_text: list[str] | None = None  # of the last item, while it is being written
        self._numbers = itertools.count()

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        texts = {"reasoning": reply.thinking, "message": reply.text}
        self._items = [_text_item(kind, text) for kind, text in texts.items() if text]
        for call in base.calls_of(reply):
            self._items.append(self._call_item(call))
            _fill_call(self._items[-1], call.arguments, is_finished=call is not reply.unfinished_call)
        return self._finished(reply)

    def opening(self, prompt_tokens: int) -> str:
        return self._event("created", response=self._response) + self.ping()

    def ping(self) -> str:
        """Codex counts only events as signs of life."""
        return self._event("in_progress", response=self._response)

    def chunks(self, index: int, event: Event) -> str:
        if event.call_text:
            return "".join(self._write_call(event.call_text))
        if event.tool_call:
            return "".join(self._close())
        if text := event.thinking or event.text:
            return "".join(self._write_text("reasoning" if event.thinking else "message", text))
        return ""

    def closing(self, replies: Sequence[Reply]) -> str:
        ending = "".join(self._close(is_finished=not replies[0].unfinished_call))
        response = self._finished(replies[0])
        return ending + self._event(response["status"], response=response)

    def failure(self, error: Exception) -> str:
        details = {"code": openai.error_code(error) or "server_error", "message": str(error)}
        return self._event("failed", response={**self._response, "status": "failed", "error": details})

    def _write_text(self, kind: str, text: str) -> Iterator[str]:
        if self._open_text is None or self._items[-1]["type"] != kind:
            yield from self._close()
            item = _text_item(kind, "")
            self._items.append(item)
            self._open_text = []
            yield self._item_event("output_item.added", item={**item, "status": "in_progress", "content": []})
            yield self._item_event("content_part.added", content_index=0, part=item["content"][0])
        self._open_text.append(text)
        yield self._item_event(f"{_TEXT_ITEMS[kind][1]}.delta", content_index=0, delta=text, logprobs=[])

    def _write_call(self, piece: CallText) -> Iterator[str]:
        if self._open_text is None or self._items[-1].get("call_id") != piece.id:
            yield from self._close()
            self._items.append(self._call_item(piece))
            self._open_text = []
            yield self._item_event("output_item.added", item=self._items[-1])
        self._open_text.append(piece.arguments)
        if self._items[-1]["type"] == "function_call":
            yield self._item_event("function_call_arguments.delta", delta=piece.arguments)

    def _close(self, *, is_finished: bool = True) -> Iterator[str]:
        if self._open_text is None:
            return
        item = self._items[-1]
        text = "".join(self._open_text)
        self._open_text = None
        if item["type"] in _TEXT_ITEMS:
            part = item["content"][0]
            part["text"] = text
            yield self._item_event(f"{part['type']}.done", content_index=0, text=text, logprobs=[])
            yield self._item_event("content_part.done", content_index=0, part=part)
        elif item["type"] == "function_call":
            _fill_call(item, text, is_finished=is_finished)
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=text)
        else:
            _fill_call(item, text, is_finished=is_finished)
            yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        yield self._item_event("output_item.done", item=item)

    def _call_item(self, call: CallText) -> Json:
        """As it starts."""
        origin = self._tools.origin(call.name)
        item = {"call_id": call.id, "status": "in_progress", **given(name=origin.name, namespace=origin.namespace)}
        if origin.is_custom:
            return {"id": base.new_id("ctc_"), "type": "custom_tool_call", **item, "input": ""}
        return {"id": base.new_id("fc_"), "type": "function_call", **item, "arguments": ""}

    def _item_event(self, kind: str, **fields: Any) -> str:
        return self._event(kind, output_index=len(self._items) - 1, item_id=self._items[-1]["id"], **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return base.server_sent(
            {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, named=True
        )

    def _finished(self, reply: Reply) -> Json:
        counts = reply.usage
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens},
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": counts.thinking_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        ending: Json = {"status": "completed"}
        if reply.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**self._response, **ending, "output": self._items, "usage": usage, **wire.extras(reply)}


def _text_item(kind: str, text: str) -> Json:
    prefix, part = _TEXT_ITEMS[kind]
    item = {"id": base.new_id(prefix), "type": kind, "status": "completed"}
    if kind == "reasoning":
        return {**item, "summary": [], "content": [{"type": part, "text": text}]}
    return {**item, "role": "assistant", "content": [{"type": part, "text": text, "annotations": []}]}


def _fill_call(item: Json, arguments: str, *, is_finished: bool) -> None:
    item["status"] = "completed" if is_finished else "incomplete"
    if item["type"] == "function_call":
        item["arguments"] = arguments
    else:
        # Whatever the model named its one argument. An unfinished text is left out, so that it is never run.
        item["input"] = text_of(list(pydantic_core.from_json(arguments, allow_partial=True).values()))
