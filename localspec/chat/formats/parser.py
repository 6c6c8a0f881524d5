"""Splits a streamed reply into thinking, answer and calls, at a constant cost for each token."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from localspec.chat.formats.call_reader import CallReader, Start, starts_of
from localspec.chat.formats.description import Format, Span
from localspec.chat.formats.markup import AHEAD, NAME, Found, markers, tags
from localspec.chat.formats.stream import MalformedError, Reading, Stream
from localspec.chat.grammars.tool_schema import ToolSchema
from localspec.data.events import CallText, ToolCall

# Models think in these even when their template does not name them.
UNNAMED_THOUGHTS = (Span("<think>", "</think>"), Span("[THINK]", "[/THINK]"), Span("◁think▷", "◁/think▷"))


class Part(NamedTuple):
    text: str = ""
    thinking: str = ""
    call_text: CallText | None = None
    tool_call: ToolCall | None = None


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What a reply can hold, given its prompt and its request."""

    format: Format
    tools: Mapping[str, ToolSchema] = field(default_factory=dict)
    open_thought: Span | None = None  # the prompt ends inside it
    may_think: bool = True  # false if the prompt has closed the thinking
    is_continued: bool = False  # the prompt ends inside the answer
    is_held: bool = False  # a grammar holds the answer, so nothing in it is markup

    @classmethod
    def of_raw_text(cls, is_held: bool = True) -> "Expectation":
        return cls(format=Format(name="raw"), may_think=False, is_continued=True, is_held=is_held)

    @property
    def thoughts(self) -> tuple[Span, ...]:
        """Those that the reply may open."""
        if not self.is_held and not self.is_continued:
            return (*self.format.thoughts, *UNNAMED_THOUGHTS)
        return self.format.thoughts[:1] if self.may_think and not self.open_thought else ()


class _Channel:
    """The answer or the thinking. White space next to markup is dropped, so it is held until more comes."""

    def __init__(self, emit: Callable[[str], object]) -> None:
        self._emit = emit
        self._space: list[str] = []
        self._has_text = False
        self._is_interrupted = False

    def write(self, text: str) -> None:
        shown = text.rstrip()
        if shown:
            self._emit("".join(self._space) + shown)
            self._space = []
            self._has_text = True
            self._is_interrupted = False
        if len(shown) < len(text):
            self._space.append(text[len(shown) :])

    def interrupt(self, separator: str = "\n") -> None:
        """If text comes again, some white space stays between."""
        self._space = (self._space or [separator]) if self._has_text else []
        self._is_interrupted = True

    def finish(self) -> None:
        if not self._is_interrupted:
            self._emit("".join(self._space))


_State = Callable[[], Reading["_State | None"]]


class ReplyParser:
    """With no expectation, all is answer."""

    def __init__(self, expected: Expectation | None = None) -> None:
        self.is_broken = False  # a call went wrong after it had begun, and the rest is of no use
        self._stream = Stream()
        self._parts: list[Part] = []
        self._answer = _Channel(lambda text: self._parts.append(Part(text=text)))
        self._thinking = _Channel(lambda text: self._parts.append(Part(thinking=text)))
        self._expected = expected or Expectation.of_raw_text()
        self._starts = starts_of(self._expected.format.calls if self._expected.tools else ())
        self._noise = () if self._expected.is_held else self._expected.format.noise
        self._thoughts = _by_opener(self._expected.thoughts)
        self._wrappers = _by_opener([self._expected.format.answer, *self._expected.format.asides])
        self._span = self._expected.open_thought or self._expected.format.answer  # the one being read
        self._has_seen_markup = False
        self._reading = self._read()

    def feed(self, text: str) -> list[Part]:
        self._stream.extend(text)
        next(self._reading, None)
        parts = _joined(self._parts)
        self._parts = []
        return parts

    def finish(self, *, is_cut: bool = False) -> list[Part]:
        self._stream.is_over = True
        self._stream.is_cut = is_cut
        return self.feed("")

    def _read(self) -> Reading[None]:
        state: _State | None = self._in_thought if self._expected.open_thought else self._between
        if self._expected.is_continued:
            state = self._in_text
        while state:
            state = yield from state()
        self._thinking.finish()
        self._answer.finish()

    def _between(self) -> Reading[_State | None]:
        """Where any part of a reply can start."""
        closers = [] if self._expected.is_held else [thought.closer for thought in self._expected.format.thoughts]
        skipped = [closer.strip() for closer in (*closers, self._expected.format.answer.closer, *self._noise)]
        space = yield from self._stream.spaces()
        found = yield from self._stream.match(markers([*self._starts, *self._thoughts, *self._wrappers, *skipped]))
        if not self._has_seen_markup and (not found or found.markup in self._starts):
            self._answer.write(space)
        if not found:
            self._span = self._expected.format.answer
            return self._in_text
        self._has_seen_markup = True
        return (yield from self._after(found, self._starts))

    def _after(self, found: Found, starts: Mapping[str, Start]) -> Reading[_State | None]:
        if found.markup in starts:
            return (yield from self._calls(starts[found.markup], found))
        self._answer.interrupt()
        if found.markup in self._thoughts:
            self._span = self._thoughts[found.markup]
            return self._in_thought
        if found.markup not in self._wrappers:
            return self._between
        self._span = self._wrappers[found.markup]
        if not self._expected.is_held:
            yield from self._stream.spaces()
        return self._in_text

    def _in_text(self) -> Reading[_State | None]:
        closer = self._span.closer.strip()
        starts = self._inner_starts()
        if not tags(closer):  # it could be text, unless a call follows
            starts |= {closer + markup: start for markup, start in self._starts.items() if closer}
            closer = ""
        openers = [opener for opener in (*self._thoughts, *self._wrappers) if opener.startswith(self._noise)]
        wanted = markers([] if self._expected.is_held else [*starts, *openers, closer, *self._noise])
        if not wanted:
            self._answer.finish()
            yield from self._stream.until(wanted, lambda text: self._parts.append(Part(text=text)))
            self._answer.interrupt()
            return None
        while found := (yield from self._stream.until(wanted, self._answer.write)):
            if found.markup not in self._noise or found.markup == closer:
                return (yield from self._after(found, starts))
            self._answer.interrupt(separator="")
        return None

    def _in_thought(self) -> Reading[_State | None]:
        closer = self._span.closer.strip()
        starts = {} if self._expected.is_held else self._inner_starts()
        wrappers = [opener for opener in self._wrappers if opener.startswith(self._noise)]
        wanted = markers([closer, *starts, *wrappers, *self._noise])
        self._has_seen_markup = True
        if self._expected.is_held:
            self._thoughts = {}
        yield from self._stream.spaces()
        while found := (yield from self._stream.until(wanted, self._thinking.write)):
            if found.markup in starts:
                if (yield from self._calls_in_thought(found, closer)):
                    return self._between
            elif found.markup == closer or found.markup in wrappers:
                self._thinking.interrupt()
                return (yield from self._after(found, {}))
        return None

    def _inner_starts(self) -> dict[str, Start]:
        """Those that can be told from the text around them."""
        return {markup: start for markup, start in self._starts.items() if not markup.startswith((NAME, AHEAD))}

    def _calls(self, start: Start, found: Found) -> Reading[_State | None]:
        mark = self._stream.mark()
        reader = CallReader(self._stream, self._expected.tools, lambda call: self._parts.append(_part_of(call)))
        try:
            yield from reader.read(start, found)
        except MalformedError:
            is_unfinished = not start.is_doubtful and not (yield from self._stream.peek())
            if not reader.has_begun and not is_unfinished:
                self._answer.write(self._without_noise(found.text + self._stream.since(mark)))
                return self._in_text
            self.is_broken = True
        self._answer.interrupt()
        self._has_seen_markup = True
        return None if self.is_broken else self._between

    def _calls_in_thought(self, found: Found, closer: str) -> Reading[bool]:
        """Calls count only if the reply ends with them. Otherwise they were part of the thought.

        Returns whether the thought is over.
        """
        mark = self._stream.mark()
        held: list[Part] = []
        reader = CallReader(self._stream, self._expected.tools, lambda call: held.append(_part_of(call)))
        following: Found | None = found
        try:
            while following and following.markup != closer:
                yield from reader.read(self._starts[following.markup], following)
                yield from self._stream.spaces()
                following = yield from self._stream.match(markers([closer, *self._inner_starts()]))
        except MalformedError:
            following = None
            held = []
        written = found.text + self._stream.since(mark).removesuffix(following.text if following else "")
        if following:
            yield from self._stream.spaces()
        if held and not (yield from self._stream.peek()) and not self._stream.is_cut:
            self._thinking.interrupt()
            self._parts += held
            return True
        self._thinking.write(self._without_noise(written))
        if following:
            self._thinking.interrupt()
        return following is not None

    def _without_noise(self, text: str) -> str:
        for tag in self._noise:
            text = text.replace(tag, "")
        return text


def _by_opener(spans: Iterable[Span]) -> dict[str, Span]:
    by_opener: dict[str, Span] = {}
    for span in spans:
        if span.opener:
            by_opener.setdefault(span.opener.strip(), span)
    return by_opener


def _part_of(call: CallText | ToolCall) -> Part:
    return Part(call_text=call) if isinstance(call, CallText) else Part(tool_call=call)


def _joined(parts: list[Part]) -> list[Part]:
    """Makes one of neighbours of the same kind, and drops those that are empty."""

    def kind(part: Part) -> object:
        return bool(part.text), part.call_text and part.call_text.id, part.tool_call and part.tool_call.id

    joined = []
    for _, group in itertools.groupby(filter(any, parts), kind):
        run = list(group)
        part = run[0]._replace(text="".join(each.text for each in run), thinking="".join(each.thinking for each in run))
        if part.call_text:
            arguments = "".join(each.call_text.arguments for each in run if each.call_text)
            part = part._replace(call_text=replace(part.call_text, arguments=arguments))
        if not part.call_text or part.call_text.arguments:
            joined.append(part)
    return joined
