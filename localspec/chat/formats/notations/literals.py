"""Reads a value as JSON, Python or Gemma spells it, and sends it on as JSON while it is written."""

import json
import math
import re
from contextlib import suppress

from localspec.chat.formats.markup import AHEAD, END, KEY, NAME, markers
from localspec.chat.formats.stream import MalformedError, Reading, Send, Stream

GEMMA_QUOTE = '<|"|>'
# A call comes back in the next request, where its arguments may be nested a little deeper than this.
MAX_DEPTH = 56
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^{}\[\](),:="'<\n]*""")
_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_PLAIN_CHARACTERS = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", **{sign: sign for sign in "\"'\\/"}}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_SURROGATES = range(0xD800, 0xE000)
_AFTER_A_KEYWORDS_VALUE = (f",{KEY}=", ",)", f"),{NAME}(", ")]<", f")]{END}", f"){END}")


class LiteralReader:
    def __init__(self, stream: Stream, send: Send) -> None:
        self._stream = stream
        self._send = send

    def value(self, depth: int = 0) -> Reading[None]:
        yield from self._stream.spaces()
        if depth > MAX_DEPTH:
            raise MalformedError
        if (yield from self._stream.accept("{")):
            yield from self._members("}", depth)
        elif (yield from self._stream.accept("[")):
            yield from self._items(depth)
        elif not (yield from self._string(self._send_characters, '"')):
            yield from self._scalar()

    def keywords(self) -> Reading[None]:
        """Python's `(key=value, ...)`."""
        yield from self._stream.spaces()
        if not (yield from self._stream.accept("(")):
            raise MalformedError
        yield from self._members(")", 0)

    def key(self) -> Reading[str]:
        """With the sign that follows it."""
        pieces: list[str] = []
        if not (yield from self._string(pieces.append, "")):
            pieces = [(yield from self._stream.gather(_BARE_KEY)).strip()]
        yield from self._stream.spaces()
        if (yield from self._stream.peek()) not in (":", "="):
            raise MalformedError
        self._stream.take(1)
        return "".join(pieces)

    def has_more(self, closer: str, is_first: bool) -> Reading[bool]:
        """Takes the comma or the closer. A comma may come last."""
        yield from self._stream.spaces()
        has_comma = is_first or (yield from self._stream.accept(","))
        yield from self._stream.spaces()
        if (yield from self._stream.accept(closer)):
            return False
        if not has_comma or not (yield from self._stream.peek()):
            raise MalformedError
        return True

    def _members(self, closer: str, depth: int) -> Reading[None]:
        self._send("{")
        comma = ""
        while (yield from self.has_more(closer, not comma)):
            self._send(member_start((yield from self.key()), comma))
            yield from self._stream.spaces()
            if closer == "}" or not (yield from self._string(self._send_characters, '"', may_hold_its_quote=True)):
                yield from self.value(depth + 1)
            comma = ", "
        self._send("}")

    def _items(self, depth: int) -> Reading[None]:
        self._send("[")
        comma = ""
        while (yield from self.has_more("]", not comma)):
            self._send(comma)
            yield from self.value(depth + 1)
            comma = ", "
        self._send("]")

    def _scalar(self) -> Reading[None]:
        word = yield from self._stream.gather(_SCALAR)
        if self._stream.is_cut and not (yield from self._stream.peek()):
            raise MalformedError
        if word in _CONSTANTS:
            self._send(_CONSTANTS[word])
            return
        try:
            number = json.loads(word)
        except ValueError:
            raise MalformedError from None
        # JSON has no spelling for 1e999 or NaN.
        self._send(json.dumps(number if isinstance(number, int) or math.isfinite(number) else word))

    def _string(self, send: Send, mark: str, may_hold_its_quote: bool = False) -> Reading[bool]:
        """Whether one came. Its characters are sent between two `mark`s."""
        quote = yield from self._stream.peek()
        if quote in _PLAIN_CHARACTERS:
            self._stream.take(1)
            self._send(mark)
            yield from self._quoted(quote, send, may_hold_its_quote)
        elif (yield from self._stream.accept(GEMMA_QUOTE)):
            self._send(mark)
            if not (yield from self._stream.until(markers([GEMMA_QUOTE]), send)):
                raise MalformedError
        else:
            return False
        self._send(mark)
        return True

    def _quoted(self, quote: str, send: Send, may_hold_its_quote: bool) -> Reading[None]:
        """Templates that write Python escape nothing, so there a quote only counts if the call goes on after it."""
        stream = self._stream
        while True:
            yield from stream.run(_PLAIN_CHARACTERS[quote], send)
            if (yield from stream.accept("\\")):
                send((yield from self._escape()))
            elif not (yield from stream.accept(quote)):
                raise MalformedError
            elif not may_hold_its_quote or (
                yield from stream.match(markers(AHEAD + s for s in _AFTER_A_KEYWORDS_VALUE))
            ):
                return
            else:
                send(quote)

    def _escape(self) -> Reading[str]:
        """One that is unknown, such as a regular expression's, is kept as it is."""
        letter = yield from self._stream.peek()
        if letter in _ESCAPED:
            return _ESCAPED[self._stream.take(1)]
        code = yield from self._code_point(letter)
        if code is None:
            return "\\"
        if code not in _SURROGATES:
            return chr(code)
        following = yield from self._stream.peek(6)
        if code < 0xDC00 and re.fullmatch(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}", following):
            return chr(0x10000 + (code - 0xD800 << 10) + int(self._stream.take(6)[2:], 16) - 0xDC00)
        return "\ufffd"

    def _code_point(self, letter: str) -> Reading[int | None]:
        count = _HEX_DIGITS.get(letter, 0)
        digits = (yield from self._stream.peek(1 + count))[1:]
        if not count or not re.fullmatch(f"[0-9a-fA-F]{{{count}}}", digits) or int(digits, 16) > 0x10FFFF:
            return None
        self._stream.take(1 + count)
        return int(digits, 16)

    def _send_characters(self, text: str) -> None:
        self._send(escaped(text))


def as_json(text: str) -> str | None:
    """None if the whole text is not one value."""
    stream = Stream()
    stream.extend(text)
    stream.is_over = True
    pieces: list[str] = []

    def read() -> Reading[None]:
        yield from LiteralReader(stream, pieces.append).value(1)
        yield from stream.spaces()

    with suppress(MalformedError):
        list(read())
        return None if stream.take(1) else "".join(pieces)
    return None


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def member_start(key: str, comma: str) -> str:
    return f'{comma}"{escaped(key)}": '
