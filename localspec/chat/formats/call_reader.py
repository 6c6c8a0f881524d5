"""Reads calls, from the markup that starts the first to the end of the last."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from localspec.chat.formats.description import Calls
from localspec.chat.formats.markup import AHEAD, ARGUMENTS, NAME, Found, markers, tags
from localspec.chat.formats.notations.literals import LiteralReader, as_json
from localspec.chat.formats.stream import MalformedError, Reading, Send, Stream
from localspec.chat.grammars.tool_schema import ToolSchema
from localspec.data.events import CallText, ToolCall

Emit = Callable[[CallText | ToolCall], object]

_NAME_KEY = re.compile(f'"([^"]+)": ?"{NAME}"')
_ARGUMENTS_KEY = re.compile(f'"([^"]+)": ?{ARGUMENTS}')
_USUAL_ARGUMENTS_KEYS = ("arguments", "parameters")


class Start(NamedTuple):
    calls: Calls
    is_doubtful: bool = False  # it could be prose or data, so it counts only if it names a tool


def starts_of(all_calls: Sequence[Calls]) -> dict[str, Start]:
    """By markup. Each looks ahead at the start of the arguments, so that a mere mention of a call is not one."""
    starts: dict[str, Start] = {}
    for calls in all_calls:
        for markup, is_doubtful in (*_starts(calls), *_starts(calls.without_id())):
            starts.setdefault(markup, Start(calls, is_doubtful))
    return starts


def _starts(calls: Calls) -> Iterator[tuple[str, bool]]:
    if calls.is_json_object:
        opener = calls.opener.strip().removesuffix("[").strip()
        yield from ((opener + AHEAD + bracket, not opener) for bracket in "{[")
        return
    for markup in _heads(calls, calls.opener + calls.head):
        yield markup, not tags(markup) or markup.endswith(AHEAD + calls.tail)
    # Models forget the opener, and sometimes all that comes before the tag with the name.
    for head in calls.head, calls.head[max(calls.head.rfind("<", 0, calls.head.rfind(NAME)), 0) :]:
        if head.lstrip().startswith("<"):
            yield from ((markup, True) for markup in _heads(calls, head))


def _heads(calls: Calls, head: str) -> list[str]:
    return [head.strip() + AHEAD + start for start in calls.notation.starts(calls.tail)]


class CallReader:
    def __init__(self, stream: Stream, tools: Mapping[str, ToolSchema], emit: Emit) -> None:
        self.has_begun = False  # whether anything was emitted
        self._stream = stream
        self._tools = tools
        self._emit = emit

    def read(self, start: Start, found: Found) -> Reading[None]:
        """Raises `MalformedError`. Until a call `has_begun`, that only means that the text was none."""
        calls = start.calls
        heads = (
            [AHEAD + "{"]
            if calls.is_json_object
            else _heads(calls, calls.head) + _heads(calls, calls.without_id().head)
        )
        if calls.is_json_object:
            yield from self._stream.spaces()
            yield from self._stream.accept("[")
            yield from self._stream.spaces()
        following: Found | None = found
        if calls.is_json_object and not start.is_doubtful and (yield from self._stream.peek()) == "]":
            following = yield from self._next_head(calls, heads)  # the list is empty
        while following:
            if calls.is_json_object:
                yield from _JsonCall(self, self._stream, calls, start.is_doubtful).read()
            else:
                yield from self.send_call(following.name, start.is_doubtful, self._arguments(calls, following.name))
            following = yield from self._next_head(calls, heads)

    def send_call(
        self, name: object, is_doubtful: bool, read_arguments: Callable[[Send], Reading[None]]
    ) -> Reading[None]:
        if not name or not isinstance(name, str) or (is_doubtful and not self.has_begun and name not in self._tools):
            raise MalformedError
        self.has_begun = True
        identifier = f"call_{secrets.token_hex(12)}"
        pieces = []

        def send(text: str) -> None:
            pieces.append(text)
            self._emit(CallText(id=identifier, name=name, arguments=text))

        yield from read_arguments(send)
        self._emit(ToolCall(id=identifier, name=name, arguments=json.loads("".join(pieces))))

    def _arguments(self, calls: Calls, name: str) -> Callable[[Send], Reading[None]]:
        ends = [calls.tail, *tags(calls.tail + calls.closer)]
        schema = self._tools.get(name) or ToolSchema()
        return lambda send: calls.notation.read(self._stream, schema, ends, send)

    def _next_head(self, calls: Calls, heads: list[str]) -> Reading[Found | None]:
        """Skips the markup after a call, of which any part may be missing."""
        parts = [calls.separator or "", calls.closer, *([] if calls.is_json_object else [calls.tail])]
        closers = [calls.closer.strip(), *tags(calls.closer)[-1:]]
        signs = ",;]" if calls.is_json_object else ""
        wanted = markers([*heads, *map(str.strip, parts), *tags("".join(parts)), *signs])
        while True:
            yield from self._stream.spaces()
            found = yield from self._stream.match(wanted, in_markup=True)
            if not found or found.markup in heads:
                return found
            if found.markup in closers:
                return None


class _JsonCall:
    """An object with a name and arguments. They are sent on as they come if the name is first, and else at the end."""

    def __init__(self, reader: CallReader, stream: Stream, calls: Calls, is_doubtful: bool) -> None:
        self._reader = reader
        self._stream = stream
        self._is_doubtful = is_doubtful
        self._name_keys = {"name", *_NAME_KEY.findall(calls.call)}
        self._arguments_keys = {*_USUAL_ARGUMENTS_KEYS, *_ARGUMENTS_KEY.findall(calls.call)}
        self._name: object = None
        self._arguments: object = {}
        self._is_sent = False

    def read(self) -> Reading[None]:
        try:
            yield from self._members()
        except MalformedError:
            if not self._is_sent:  # after the arguments, a lost bracket does no harm
                raise
        if not self._is_sent:
            yield from self._send(self._held_arguments())

    def _members(self, may_be_wrapped: bool = True) -> Reading[None]:
        literals = LiteralReader(self._stream, lambda _: None)
        yield from self._stream.spaces()
        if not (yield from self._stream.accept("{")):
            raise MalformedError
        is_first = True
        while (yield from literals.has_more("}", is_first)):
            key = yield from literals.key()
            yield from self._stream.spaces()
            if key == "function" and may_be_wrapped and (yield from self._stream.peek()) == "{":
                yield from self._members(may_be_wrapped=False)
            else:
                yield from self._member(key)
            is_first = False

    def _member(self, key: str) -> Reading[None]:
        is_an_object = (yield from self._stream.peek()) == "{"
        if NAME in self._arguments_keys and is_an_object and not self._name:
            self._name = key
            self._arguments_keys.add(key)
        if key in self._arguments_keys and is_an_object and self._name and not self._is_sent:
            yield from self._send(lambda send: LiteralReader(self._stream, send).value())
        elif key in self._arguments_keys:
            self._arguments = yield from self._value()
        elif key in self._name_keys:
            self._name = yield from self._value()
        elif self._is_doubtful and not self._is_sent and key not in ("type", "id"):
            raise MalformedError  # an answer in JSON, which need not wait any longer
        else:
            yield from self._value()

    def _send(self, read_arguments: Callable[[Send], Reading[None]]) -> Reading[None]:
        yield from self._reader.send_call(self._name, self._is_doubtful, read_arguments)
        self._is_sent = True

    def _value(self) -> Reading[Any]:
        pieces: list[str] = []
        yield from LiteralReader(self._stream, pieces.append).value()
        return json.loads("".join(pieces))

    def _held_arguments(self) -> Callable[[Send], Reading[None]]:
        """Some models write them as a string of JSON."""
        held = self._arguments or {}
        text = as_json(held) if isinstance(held, str) else json.dumps(held, ensure_ascii=False)
        if not text or not text.startswith("{"):
            raise MalformedError

        def read(send: Send) -> Reading[None]:
            send(text)
            yield from ()

        return read
