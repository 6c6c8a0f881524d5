"""The tools and the history of a request to the Responses API, as the engine takes them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from localspec.errors import InvalidInputError
from localspec.server.protocols.base import Json, Open, function
from localspec.server.protocols.content import ContentReader, text_of

_DEFAULT_NAMESPACE = "functions"
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Item(Open):
    """There are dozens of types, so only a message's fields are checked."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant", "tool"] = "user"
    content: Any = None


class Origin(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # it takes one text, and not JSON


class Tools:
    """The model sees one flat list of functions."""

    def __init__(self, tools: Sequence[Any]) -> None:
        self._origins: dict[str, Origin] = {}
        self._functions: dict[str, Json] = {}
        for tool, namespace in _flattened(tools):
            if tool.get("type", "function") in ("function", "custom"):
                self._add(tool["function"] if isinstance(tool.get("function"), dict) else tool, namespace)

    def _add(self, tool: Json, namespace: str | None) -> None:
        name = tool.get("name")
        if not name or not isinstance(name, str):
            raise InvalidInputError("tools: each function needs a name.")
        origin = Origin(name, namespace, tool.get("type") == "custom")
        description = tool.get("description") or ""
        form = tool.get("format")
        if isinstance(form, dict) and form.get("definition"):
            description = f"{description}\nThe input must follow this grammar:\n{form['definition']}"
        parameters = _ONE_TEXT if origin.is_custom else tool.get("parameters")
        flat_name = _flat_name(name, namespace)
        self._origins[flat_name] = origin
        self._functions[flat_name] = function(flat_name, description=description, parameters=parameters)

    @property
    def functions(self) -> list[Json]:
        return list(self._functions.values())

    def origin(self, name: str) -> Origin:
        """A model may leave out the namespace."""
        fitting = (origin for origin in self._origins.values() if origin.name == name)
        return self._origins.get(name) or next(fitting, Origin(name))

    def choice(self, given: str | Json | None) -> str | Json | None:
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("tools"), list):
            return given | {"tools": [self.choice(each) if isinstance(each, dict) else each for each in given["tools"]]}
        if not isinstance(given.get("name"), str):
            return given
        origin = self.origin(_flat_name(given["name"], given.get("namespace")))
        return function(_flat_name(origin.name, origin.namespace))


def _flattened(tools: Sequence[Any]) -> Iterator[tuple[Json, str | None]]:
    for tool in (tool for tool in tools if isinstance(tool, dict)):
        if tool.get("type") == "namespace" and isinstance(tool.get("tools"), list):
            yield from ((member, str(tool.get("name"))) for member in tool["tools"] if isinstance(member, dict))
        else:
            yield tool, None


def _flat_name(name: object, namespace: object) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else str(name)


def found_tools(items: Sequence[Item]) -> list[Any]:
    """Those that items bring, such as the result of a search for tools."""
    brought = (item.extra("tools") for item in items if item.type in ("tool_search_output", "additional_tools"))
    return [tool for tools in brought if isinstance(tools, list) for tool in tools]


def messages(instructions: str | None, items: Sequence[Item], reader: ContentReader, *, has_tools: bool) -> list[Json]:
    """All instructions become one leading system message, and an assistant's items in a row become one turn."""
    system = [instructions]
    turns: list[Json] = []
    for item in items:
        if item.type == "item_reference":
            raise InvalidInputError("This server stores no items. Send them whole, as with store set to false.")
        if item.type == "message" and item.role in ("system", "developer"):
            system.append(text_of(item.content))
        elif item.type == "message" and item.role != "assistant":
            turns.append(reader.message(item.role, item.content, is_newest=item is items[-1] and not has_tools))
        elif item.type.endswith("_output"):
            turns.append(_result(item, reader))
        elif item.type in ("message", "reasoning", "function_call") or item.extra("call_id"):
            if not turns or turns[-1]["role"] != "assistant":
                turns.append({"role": "assistant", "content": [], "tool_calls": []})
            _add_to_turn(turns[-1], item)
    turns = [turn | {"content": "".join(turn["content"])} if turn["role"] == "assistant" else turn for turn in turns]
    joined = "\n\n".join(filter(None, system))
    return [{"role": "system", "content": joined}, *turns] if joined else turns


def _result(item: Item, reader: ContentReader) -> Json:
    names = [str(tool.get("name")) for tool, _ in _flattened(found_tools([item]))]
    turn = reader.message("tool", item.extra("output"))
    return turn | {"content": turn["content"] or ", ".join(names), "tool_call_id": item.extra("call_id")}


def _add_to_turn(turn: Json, item: Item) -> None:
    if item.type == "message":
        turn["content"].append(text_of(item.content))
    elif item.type == "reasoning":
        turn["reasoning_content"] = text_of(item.content)
    else:
        name = _flat_name(item.extra("name") or item.type.removesuffix("_call"), item.extra("namespace"))
        arguments = item.extra("arguments") or item.extra("action") or item.extra("operation")
        arguments = {"input": item.extra("input")} if item.type == "custom_tool_call" else arguments
        turn["tool_calls"].append({"id": item.extra("call_id"), **function(name, arguments=arguments)})
