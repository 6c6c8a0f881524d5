"""Splits a streamed reply into thinking, answer and tool calls. The result does not depend on how it is cut up."""

import math
import secrets
from collections.abc import Iterator
from typing import NamedTuple

from localspec.chat.stops import unfinished_at
from localspec.chat.tool_syntax import Tools, ToolSyntax
from localspec.data.checks import checked_object
from localspec.data.events import ToolCall


class Thinking(NamedTuple):
    opener: str
    closer: str


class Part(NamedTuple):
    text: str = ""
    thinking: str = ""
    tool_call: ToolCall | None = None


class Splitter:
    """With no arguments, all is answer. White space next to a marker is dropped, so it is held until more comes."""

    def __init__(
        self,
        thinking: Thinking | None = None,
        is_thinking: bool = False,
        syntax: ToolSyntax | None = None,
        tools: Tools | None = None,
    ) -> None:
        self._thinking = thinking
        self._syntax = syntax
        self._tools = tools or {}
        self._state = self._in_thinking if is_thinking else self._at_start
        self._held = ""
        self._is_after_marker = is_thinking
        self._is_over = False
        self._call_opener = ""
        self._searched = 0

    def feed(self, text: str) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        while True:
            state = self._state
            if self._is_after_marker:
                self._held = self._held.lstrip()
                self._is_after_marker = not self._held
            parts += (part for part in state() if any(part))
            if self._state == state:
                return parts

    def finish(self) -> list[Part]:
        self._is_over = True
        return self.feed("")

    def _at_start(self) -> Iterator[Part]:
        start = self._held.lstrip()
        if self._thinking and start.startswith(self._thinking.opener):
            self._held = start[len(self._thinking.opener) :]
            self._state = self._in_thinking
            self._is_after_marker = True
        elif not self._thinking or self._is_over or not self._thinking.opener.startswith(start):
            self._state = self._before_answer
        yield from ()

    def _in_thinking(self) -> Iterator[Part]:
        assert self._thinking
        text, is_closed = self._take_until(self._thinking.closer)
        yield Part(thinking=text)
        if is_closed:
            self._state = self._before_answer
            self._is_after_marker = True

    def _before_answer(self) -> Iterator[Part]:
        start = self._held.lstrip()
        may_be_bare = self._syntax and self._syntax.is_bare
        if may_be_bare and start.startswith("{"):
            self._state = self._in_call
        elif not may_be_bare or start or self._is_over:
            self._state = self._in_answer
        yield from ()

    def _in_answer(self) -> Iterator[Part]:
        if not self._syntax:
            yield Part(self._held)
            self._held = ""
            return
        text, is_opened = self._take_until(self._syntax.opener)
        yield Part(text)
        if is_opened:
            self._state = self._in_call
            self._call_opener = self._syntax.opener
            self._searched = 0

    def _in_call(self) -> Iterator[Part]:
        assert self._syntax
        closer = self._syntax.closer
        # A closer can also stand inside an argument, so the call ends at the first one after which it reads.
        while closer and (end := self._held.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            if calls := self._read(self._held[:end]):
                yield from calls
                self._held = self._held[self._searched :]
                self._state = self._in_answer
                self._is_after_marker = True
                return
        self._searched = max(self._searched, len(self._held) - len(closer))
        if self._is_over:
            yield from self._read(self._held) or [Part(self._call_opener + self._held)]
            self._held = self._call_opener = ""

    def _read(self, text: str) -> list[Part]:
        assert self._syntax
        try:
            # Arguments must survive being sent on, which 1e999 or a thousand brackets would not.
            calls = [
                (name, checked_object(name, found, math.inf)) for name, found in self._syntax.read(text, self._tools)
            ]
        except (ValueError, RecursionError):
            return []
        return [Part(tool_call=ToolCall(id=f"call_{secrets.token_hex(12)}", name=n, arguments=a)) for n, a in calls]

    def _take_until(self, marker: str) -> tuple[str, bool]:
        """The text that is sure to come before the marker, and whether the marker has come."""
        before, found, after = self._held.partition(marker)
        if found or self._is_over:
            self._held = after
            return before.rstrip() if found else before, bool(found)
        sure = before[: unfinished_at(before, marker)].rstrip()
        self._held = before[len(sure) :]
        return sure, False
