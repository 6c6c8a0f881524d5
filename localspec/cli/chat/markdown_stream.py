"""Renders Markdown while it is still being written."""

import time

from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, Segments
from rich.style import Style

from localspec.data.events import Source
from localspec.system.terminal import printable

# Later text can still change the last few lines, so those are redrawn. The rest is printed for good.
_LIVE_LINES = 6
_REDRAW_SECONDS = 0.05
# Drawing shares the cores with the model, so it gets at most this share of the time.
_DRAWING_SHARE = 0.03


class MarkdownStream:
    def __init__(self, console: Console, *, is_dim: bool = False) -> None:
        self._console = console
        self._style = Style(dim=True) if is_dim else None
        self._text = ""  # of the blocks that are not yet wholly printed
        self._printed_lines = 0  # of those blocks
        self._next_draw = 0.0
        self._live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=False)
        self._live.start()

    def write(self, text: str, source: Source = "target") -> None:
        self._text += printable(text)
        start = time.perf_counter()
        if start >= self._next_draw:
            self._draw(min(_LIVE_LINES, self._console.height - 1))
            self._next_draw = start + max(_REDRAW_SECONDS, (time.perf_counter() - start) / _DRAWING_SHARE)

    def close(self) -> None:
        self._draw(0)
        self._live.stop()

    def _draw(self, live_lines: int) -> None:
        markdown = _markdown(self._text)
        # The last block may still turn out to be part of the one before it, so both stay.
        starts = [token.map[0] for token in markdown.parsed if token.level == 0 and token.map]
        lines = self._console.render_lines(markdown, style=self._style, pad=False) if self._text else []
        settled = max(len(lines) - live_lines, self._printed_lines)
        self._live.update(_joined(lines[settled:], end=False), refresh=True)
        if settled > self._printed_lines:
            self._console.print(_joined(lines[self._printed_lines : settled], end=True), end="")
        self._printed_lines = settled
        if len(starts) > 2:
            rest = "\n".join(self._text.split("\n")[starts[-2] :])
            gone = len(lines) - len(self._console.render_lines(_markdown(rest), pad=False))
            if gone <= settled:
                self._text = rest
                self._printed_lines = settled - gone


def _markdown(text: str) -> Markdown:
    markdown = Markdown(text, code_theme="ansi_dark", hyperlinks=False)
    for token in markdown.parsed:
        for part in token.children or [token]:
            # A character reference such as &#27; has just been decoded.
            part.content = printable(part.content)
            # Rich leaves HTML out, which would lose List<T> and <think>.
            if part.type == "html_inline":
                part.type = "text"
            elif part.type == "html_block":
                part.type = "code_block"
            elif part.type == "softbreak":
                part.type = "hardbreak"
    return markdown


def _joined(lines: list[list[Segment]], end: bool) -> RenderableType:
    segments = [segment for line in lines for segment in (*line, Segment.line())]
    return Segments(segments if end else segments[:-1])
