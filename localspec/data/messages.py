"""Conversations and tools, checked and put into one form. Private: `Message` is exported by name."""

import json
import math
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from localspec.data.checks import checked_object, invalid
from localspec.data.events import Reply, ToolCall
from localspec.data.images import IMAGE_PLACE, MAX_IMAGES, ImageSource, as_image, from_base64
from localspec.errors import InvalidInputError

MAX_MESSAGES = 100_000
MAX_TOOLS = 512


class _Turn(TypedDict):
    role: str
    content: str


class Message(_Turn, total=False):
    """One turn of a conversation. `images` are paths or bytes, and the other keys are those of OpenAI's chat API."""

    tool_calls: Sequence[Mapping[str, Any] | ToolCall]
    tool_call_id: str
    name: str
    reasoning_content: str
    images: Sequence[ImageSource]


def as_messages(messages: str | Sequence[Mapping[str, Any] | Reply]) -> list[Message]:
    if isinstance(messages, str):
        messages = [Message(role="user", content=messages)]
    if not isinstance(messages, Sequence) or not 0 < len(messages) <= MAX_MESSAGES:
        raise invalid("messages", f"a string or a list of 1 to {MAX_MESSAGES:,} messages", messages)
    checked = [_checked_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
    if sum(len(message.get("images", ())) for message in checked) > MAX_IMAGES:
        raise InvalidInputError(f"The conversation is over the limit of {MAX_IMAGES} images. Leave some out.")
    return checked


def _checked_message(name: str, message: object) -> Message:
    if isinstance(message, Reply):
        turn = {"content": message.text, "reasoning_content": message.thinking, "tool_calls": message.tool_calls}
        message = {"role": "assistant", **turn}
    if isinstance(message, Mapping) and "content" in message and not isinstance(message["content"], str):
        message = _with_content_as_text(name, message)
    calls = message.get("tool_calls") if isinstance(message, Mapping) else None
    if calls and isinstance(message, Mapping) and message.get("content") is None:
        message = {**message, "content": ""}
    if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
        raise invalid(name, "an object with a 'role' and a 'content', both strings", message)
    checked = Message(role=message["role"], content=message["content"])
    for key in "tool_call_id", "name", "reasoning_content":
        if message.get(key) and isinstance(message[key], str):
            checked[key] = message[key]
    if images := message.get("images"):
        if not isinstance(images, list | tuple) or len(images) > MAX_IMAGES:
            raise invalid(f"{name}.images", f"a list of at most {MAX_IMAGES} images", images)
        checked["images"] = [as_image(f"{name}.images[{at}]", image) for at, image in enumerate(images)]
    if calls:
        if not isinstance(calls, list | tuple):
            raise invalid(f"{name}.tool_calls", "a list", calls)
        checked["tool_calls"] = [_checked_call(f"{name}.tool_calls[{at}]", call) for at, call in enumerate(calls)]
    return checked


def _with_content_as_text(name: str, message: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a tool's result as the function gave it, or a list of parts as in OpenAI's chat API."""
    content = message["content"]
    if message.get("role") == "tool":
        from pydantic_core import to_json

        with suppress(ValueError):  # it holds itself
            return {**message, "content": to_json(content, serialize_unknown=True).decode()}
    if not isinstance(content, list):
        return message
    texts = []
    images = []
    for index, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "image_url", "image_url": str(url) | {"url": str(url)}} if not message.get("images"):
                texts.append(IMAGE_PLACE)
                images.append(from_base64(f"{name}.content[{index}]", url))
            case _:
                raise invalid(f"{name}.content[{index}]", "a part of type text or image_url", part)
    return {**message, "content": "\n".join(texts), "images": images or message.get("images")}


def _checked_call(name: str, call: object) -> dict[str, Any]:
    """A model's own broken call comes back in the history, and must not end the conversation."""
    if isinstance(call, ToolCall):
        call = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise invalid(name, "an object with a 'function'", call)
    checked = {"name": str(function.get("name") or "unknown"), "arguments": _arguments(function.get("arguments") or {})}
    return {"id": str(call.get("id") or ""), "type": "function", "function": checked}


def _arguments(given: object) -> dict[str, Any]:
    """Templates want an object, and OpenAI's clients send text."""
    with suppress(ValueError, RecursionError):
        value = json.loads(given) if isinstance(given, str) else given
        return checked_object("arguments", value if isinstance(value, Mapping) else {"arguments": value}, math.inf)
    return {"arguments": given if isinstance(given, str) else reprlib.repr(given)}


def checked_tools(tools: object) -> tuple[dict[str, Any], ...]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise invalid("tools", f"a list of at most {MAX_TOOLS} tools", tools)
    functions = []
    for index, tool in enumerate(tools):
        if callable(tool):
            from localspec.data.python_types import tool_of

            tool = tool_of(f"tools[{index}]", tool)
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not function.get("name") or not isinstance(function["name"], str):
            raise invalid(f"tools[{index}]", "an object with a 'function' that has a 'name'", tool)
        parameters = function.get("parameters")
        if not parameters or not isinstance(parameters, Mapping):
            parameters = {"type": "object", "properties": {}}
        functions.append(
            {"name": function["name"], "description": str(function.get("description") or ""), "parameters": parameters}
        )
    listed = checked_object("tools", {"": functions})[""] if functions else []
    return tuple({"type": "function", "function": function} for function in listed)
