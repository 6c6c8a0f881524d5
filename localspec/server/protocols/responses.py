"""OpenAI's Responses API, without stored state: each request brings its whole history."""

import itertools
import json
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from localspec.data import wire
from localspec.data.events import Event, Reply, ToolCall
from localspec.data.messages import as_messages
from localspec.data.request import Request, Settings
from localspec.errors import InvalidInputError
from localspec.server.protocols import base, openai
from localspec.server.protocols.base import Json, Many, Open, Part, Translation, function, given, text_of

# By kind of item: its id's prefix, and the type of its one part.
_TEXT_ITEMS = {"reasoning": ("rs_", "reasoning_text"), "message": ("msg_", "output_text")}


class _Item(BaseModel):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | Many[Part] | None = None
    output: str | Many[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | Json | None = None


class _Format(BaseModel):
    type: str = "text"
    schema_: Json | None = Field(default=None, alias="schema")


class _Text(BaseModel):
    format: _Format | None = None


class _Reasoning(BaseModel):
    effort: str | None = None


class _Body(Open):
    input: str | Many[_Item]
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: int | None = None
    tools: Many[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None


class Responses(Translation):
    def __init__(self, raw: Any, defaults: Settings, model_name: str) -> None:
        body = base.parse(_Body, raw)
        if body.extra("previous_response_id") or body.extra("conversation"):
            raise InvalidInputError("This server stores no responses. Send the whole history in input.")
        form = (body.text and body.text.format) or _Format()
        effort = body.reasoning and body.reasoning.effort
        own = given(
            max_tokens=body.max_output_tokens,
            json_schema=base.schema_of(form.type, form.schema_),
            parallel_tool_calls=body.parallel_tool_calls,
            think=None if effort is None else effort != "none",
        )
        choice = _nested(body.tool_choice) if isinstance(body.tool_choice, dict) else body.tool_choice
        tools = openai.tool_settings([_nested(tool) for tool in body.tools or ()], choice)
        settings = defaults.updated(body.settings() | own | tools)
        self.requests = [Request(as_messages(_messages(body)), settings)]
        self.is_streamed = bool(body.stream)
        self._response: Json = {
            **{"id": base.new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": model_name},
            **{"error": None, "incomplete_details": None, "instructions": body.instructions, "tools": body.tools or []},
            **{"tool_choice": body.tool_choice or "auto", "parallel_tool_calls": settings.parallel_tool_calls},
        }
        self._items: list[Json] = []
        self._open_text: list[str] | None = None  # of the last item, while it is being written
        self._numbers = itertools.count()

    def whole(self, replies: Sequence[Reply]) -> Json:
        (reply,) = replies
        texts = {"reasoning": reply.thinking, "message": reply.text}
        self._items = [_text_item(kind, text) for kind, text in texts.items() if text] + list(
            map(_call_item, reply.tool_calls)
        )
        return self._finished(reply)

    def opening(self, prompt_tokens: int) -> str:
        response = {**self._response, "status": "in_progress", "output": []}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def chunks(self, index: int, event: Event) -> str:
        if event.tool_call:
            return "".join([*self._close(), *self._call(_call_item(event.tool_call))])
        if text := event.thinking or event.text:
            return "".join(self._write("reasoning" if event.thinking else "message", text))
        return ""

    def closing(self, replies: Sequence[Reply]) -> str:
        ending = "".join(self._close())
        response = self._finished(replies[0])
        return ending + self._event(response["status"], response=response)

    def failure(self, error: Exception) -> str:
        failed = {"status": "failed", "output": [], "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response={**self._response, **failed})

    def _write(self, kind: str, text: str) -> Iterator[str]:
        if self._open_text is None or self._items[-1]["type"] != kind:
            yield from self._close()
            self._items.append(item := _text_item(kind, ""))
            self._open_text = []
            yield self._item_event("output_item.added", item={**item, "status": "in_progress", "content": []})
            yield self._item_event("content_part.added", content_index=0, part=item["content"][0])
        self._open_text.append(text)
        yield self._item_event(f"{_TEXT_ITEMS[kind][1]}.delta", content_index=0, delta=text, logprobs=[])

    def _close(self) -> Iterator[str]:
        if self._open_text is None:
            return
        part = self._items[-1]["content"][0]
        part["text"] = "".join(self._open_text)
        self._open_text = None
        yield self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
        yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._item_event("output_item.done", item=self._items[-1])

    def _call(self, item: Json) -> Iterator[str]:
        self._items.append(item)
        yield self._item_event("output_item.added", item={**item, "status": "in_progress", "arguments": ""})
        yield self._item_event("function_call_arguments.delta", delta=item["arguments"])
        yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        yield self._item_event("output_item.done", item=item)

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


def _nested(flat: Json) -> Json:
    return {"type": "function", "function": flat} if flat.get("type") == "function" and "function" not in flat else flat


def _messages(body: _Body) -> list[Json]:
    """All instructions become one leading system message, and an assistant's items in a row become one turn."""
    system = [body.instructions]
    turns = list[Json]()
    for item in [_Item(content=body.input)] if isinstance(body.input, str) else body.input:
        if item.type == "message" and item.role in ("system", "developer"):
            system.append(text_of(item.content))
        elif item.type == "message" and item.role == "user":
            turns.append({"role": "user", "content": text_of(item.content)})
        elif item.type == "function_call_output":
            turns.append({"role": "tool", "content": text_of(item.output), "tool_call_id": item.call_id})
        elif item.type in ("message", "function_call", "reasoning"):
            if not turns or turns[-1]["role"] != "assistant":
                turns.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_to_turn(turns[-1], item)
        elif item.type == "item_reference":
            raise InvalidInputError("This server stores no items. Send them whole, as with store set to false.")
    turns = [turn | {"content": "".join(turn["content"])} if turn["role"] == "assistant" else turn for turn in turns]
    instructions = "\n\n".join(filter(None, system))
    return [{"role": "system", "content": instructions}, *turns] if instructions else turns


def _add_to_turn(turn: Json, item: _Item) -> None:
    if item.type == "function_call":
        turn["tool_calls"].append({"id": item.call_id, **function(item.name, arguments=item.arguments)})
    elif item.type == "message":
        turn["content"].append(text_of(item.content))
    elif isinstance(item.content, list):
        turn["reasoning_content"] = "\n".join(part.text for part in item.content)


def _text_item(kind: str, text: str) -> Json:
    prefix, part = _TEXT_ITEMS[kind]
    item = {"id": base.new_id(prefix), "type": kind, "status": "completed"}
    if kind == "reasoning":
        return {**item, "summary": [], "content": [{"type": part, "text": text}]}
    return {**item, "role": "assistant", "content": [{"type": part, "text": text, "annotations": []}]}


def _call_item(call: ToolCall) -> Json:
    item = {"id": base.new_id("fc_"), "type": "function_call", "status": "completed", "call_id": call.id}
    return {**item, "name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
