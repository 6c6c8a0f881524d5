"""The description of a format."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from localspec.chat.formats.markup import ARGUMENTS, ID, INDEX, NAME, filled, tags
from localspec.chat.formats.stream import Reading, Send, Stream
from localspec.chat.grammars.rules import Rules
from localspec.chat.grammars.tool_schema import ToolSchema

# In a JSON object the id is a member. Elsewhere it follows a tag of its own.
_ID_MARKUP = re.compile(rf', "\w+": "{ID}"|"\w+": "(?:{ID}|{INDEX})", |\[\w+\]{ID}')


class Span(NamedTuple):
    opener: str = ""
    closer: str = ""


class Notation(Protocol):
    """A way to write a call's arguments."""

    @property
    def name(self) -> str: ...

    @property
    def markup(self) -> Sequence[str]: ...

    def starts(self, tail: str) -> Sequence[str]:
        """What the arguments can start with. `tail` comes after them."""

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def read(self, stream: Stream, schema: ToolSchema, ends: Sequence[str], send: Send) -> Reading[None]:
        """Sends them on as JSON while they are written, and never text that JSON cannot start with. One of the `ends`
        follows them. Raises `MalformedError`."""

    def rule(self, rules: Rules, schema: ToolSchema) -> str:
        """A Lark expression."""


@dataclass(frozen=True, kw_only=True)
class Calls:
    """They are written as `opener`, each `call` with a `separator` between, and `closer`.

    `call` has slots for the name and the arguments. If it is a JSON object, its members are read in any order.
    """

    opener: str = ""
    call: str
    separator: str | None = None  # None if a reply holds only one
    closer: str = ""
    notation: Notation
    is_only_read: bool = False  # a model that must call is not offered it

    @property
    def is_json_object(self) -> bool:
        return self.call.startswith("{")

    @property
    def head(self) -> str:
        return self.call.partition(ARGUMENTS)[0]

    @property
    def tail(self) -> str:
        return self.call.partition(ARGUMENTS)[2]

    def without_id(self) -> "Calls":
        """Models often leave out the id that their template writes."""
        return replace(self, call=_ID_MARKUP.sub("", self.call))

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        texts = [
            filled(
                self.without_id().call, {NAME: name, ID: str(at), INDEX: str(at), ARGUMENTS: self.notation.write(each)}
            )
            for at, (name, each) in enumerate(calls)
        ]
        separator = self.closer + self.opener if self.separator is None else self.separator
        return filled(self.opener, {NAME: calls[0][0]}) + separator.join(texts) + self.closer


@dataclass(frozen=True, kw_only=True)
class Format:
    """Of the `thoughts` and the `calls`, the first is the template's own, and the others are read too."""

    name: str
    thoughts: tuple[Span, ...] = ()
    answer: Span = Span()  # noqa: RUF009 - it cannot change
    asides: tuple[Span, ...] = ()  # what else may stand around text for the user
    calls: tuple[Calls, ...] = ()
    holds_calls: bool = False  # the model strays from its form, so a grammar takes over once a call has begun
    noise: tuple[str, ...] = ()  # tags that are never text
    stops: tuple[str, ...] = ()

    def markup(self) -> Iterator[str]:
        for span in *self.thoughts, self.answer, *self.asides:
            yield from span
        for calls in self.calls:
            yield from (calls.opener, calls.call, calls.separator or "", calls.closer, *calls.notation.markup)
        yield from (*self.noise, *self.stops)

    def before(self, ends: Collection[str]) -> "Format":
        """Without what follows a text that ends the reply, which no reply can hold."""

        def cut(markup: str) -> str:
            return min((markup.partition(end)[0] for end in ends), key=len, default=markup)

        def cut_calls(calls: Calls) -> Calls:
            is_reachable = calls.separator is not None and cut(calls.separator) == calls.separator
            return replace(
                calls, separator=calls.separator if is_reachable else None, closer=cut(calls.closer).rstrip()
            )

        return replace(self, calls=tuple(map(cut_calls, self.calls)))

    def summary(self) -> str:
        thinking = f"thinking after {self.thoughts[0].opener.strip()}" if self.thoughts else "no thinking"
        calls = self.calls[0]
        start = next(iter(tags(calls.opener + calls.head)), calls.opener.strip())
        where = f" after {start}" if start else ""
        return " ".join(f"{self.name}; {thinking}; calls{where}, with {calls.notation.name} arguments".split())
