"""Conversations and tools, checked and put into one form. Private: `Message` is exported by name."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from localspec.data.checks import checked_object, invalid

MAX_MESSAGES = 100_000
MAX_TOOLS = 512


class _Turn(TypedDict):
    role: str
    content: str


class Message(_Turn, total=False):
    """One turn of a conversation. The keys beyond `role` and `content` are those of OpenAI's chat API."""

    tool_calls: Sequence[Mapping[str, Any]]
    tool_call_id: str
    name: str
    reasoning_content: str


def as_messages(messages: str | Sequence[Mapping[str, Any]]) -> list[Message]:
    if isinstance(messages, str):
        messages = [Message(role="user", content=messages)]
    if not isinstance(messages, Sequence) or not 0 < len(messages) <= MAX_MESSAGES:
        raise invalid("messages", f"a string or a list of 1 to {MAX_MESSAGES:,} messages", messages)
    return [_checked_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _checked_message(name: str, message: object) -> Message:
    calls = message.get("tool_calls") if isinstance(message, Mapping) else None
    if calls and isinstance(message, Mapping) and message.get("content") is None:
        message = {**message, "content": ""}
    if not isinstance(message, Mapping) or not all(isinstance(message.get(k), str) for k in ("role", "content")):
        raise invalid(name, "an object with a 'role' and a 'content', both strings", message)
    checked = Message(role=message["role"], content=message["content"])
    for key in "tool_call_id", "name", "reasoning_content":
        if message.get(key) and isinstance(message[key], str):
            checked[key] = message[key]
    if calls:
        if not isinstance(calls, list | tuple):
            raise invalid(f"{name}.tool_calls", "a list", calls)
        checked["tool_calls"] = [_checked_call(f"{name}.tool_calls[{at}]", call) for at, call in enumerate(calls)]
    return checked


def _checked_call(name: str, call: object) -> dict[str, Any]:
    """Templates want the arguments as an object, and OpenAI's clients send them as text."""
    function = _function_of(name, call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    # A model's own broken call comes back in the history, and must not end the conversation.
    arguments = arguments if isinstance(arguments, Mapping) else {"arguments": arguments}
    checked = {"name": function["name"], "arguments": checked_object(f"{name}'s arguments", arguments, math.inf)}
    identifier = call.get("id") if isinstance(call, Mapping) else None
    return {"id": str(identifier or ""), "type": "function", "function": checked}


def checked_tools(tools: object) -> tuple[dict[str, Any], ...]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise invalid("tools", f"a list of at most {MAX_TOOLS} tools", tools)
    functions = []
    for index, tool in enumerate(tools):
        function = _function_of(f"tools[{index}]", tool)
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(parameters, Mapping):
            raise invalid(f"tools[{index}]'s parameters", "a JSON Schema object", parameters)
        functions.append(
            {"name": function["name"], "description": str(function.get("description") or ""), "parameters": parameters}
        )
    listed = checked_object("tools", {"": functions})[""] if functions else []
    return tuple({"type": "function", "function": function} for function in listed)


def _function_of(name: str, holder: object) -> Mapping[str, Any]:
    function = holder.get("function") if isinstance(holder, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name") or not isinstance(function["name"], str):
        raise invalid(name, "an object with a 'function' that has a 'name'", holder)
    return function
