"""Shows a reply as it is written: the answer on stdout, and everything else on stderr."""

import itertools
import shutil
import sys
import textwrap
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TextIO

import click

from localspec.data.events import Event, Reply, Source
from localspec.system.terminal import printable, waiting

_COLOURS = {"target": None, "draft": "green", "lookup": "cyan", "prediction": "magenta", "grammar": "yellow"}


@dataclass(frozen=True, kw_only=True)
class View:
    is_interactive: bool = False
    show_drafts: bool = False
    hide_thinking: bool = False
    markdown: bool = True
    keeps_history: bool = True
    statistics: Literal["quiet", "brief", "verbose"] = "brief"

    def spelled(self, option: str) -> str:
        return f"/set {option}" if self.is_interactive else f"--{option.replace('_', '-')}"


class Shown(NamedTuple):
    text: str
    thinking: str
    reply: Reply | None  # None after Ctrl-C


class _Output(Protocol):
    def write(self, text: str, source: Source) -> None: ...

    def close(self) -> None: ...


class _Plain:
    """The text as it is. `coloured` marks each token's source, even in a pipe, since that was asked for."""

    def __init__(self, coloured: bool, is_thinking: bool) -> None:
        self._coloured = coloured
        self._is_thinking = is_thinking
        self._last = "\n"

    def write(self, text: str, source: Source) -> None:
        text = printable(text) if self._coloured or self._is_thinking or sys.stdout.isatty() else text
        colour = _COLOURS[source] if self._coloured else None
        if self._is_thinking:
            click.secho(text, fg=colour, dim=True, err=True, nl=False)
        else:
            sys.stdout.write(click.style(text, colour) if colour else text)
            sys.stdout.flush()
        self._last = text or self._last

    def close(self) -> None:
        if not self._last.endswith("\n"):
            click.echo(err=self._is_thinking)


def show_reply(events: Generator[Event, None, None], view: View, context_size: int) -> Shown:
    seen: list[Event] = []

    def recorded() -> Iterable[Event]:
        with waiting("Reading the prompt"):
            first = next(events)
        for event in itertools.chain([first], events):
            seen.append(event)
            if event.text or event.thinking:
                yield event

    try:
        with closing(events):
            for is_thinking, run in itertools.groupby(recorded(), lambda event: bool(event.thinking)):
                _show_run(run, is_thinking, view)
    except KeyboardInterrupt:
        note("Stopped.")
    text = "".join(event.text for event in seen)
    thinking = "".join(event.thinking for event in seen)
    shown = Shown(text, thinking, seen[-1].reply if seen else None)
    if shown.reply:
        _show_summary(shown.reply, view, context_size)
    if thinking and not text:
        off = "/think off" if view.is_interactive else "--no-think"
        note(
            f"There is no answer: the reply ended in its thinking. {off} skips that, and "
            f"{view.spelled('thinking_budget')} N limits it."
        )
    return shown


def note(text: str, *, dim: bool = True) -> None:
    lines = printable(text).split("\n")
    if _is_a_terminal(sys.stderr):
        width = shutil.get_terminal_size().columns
        lines = [textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False) for line in lines]
    click.secho("\n".join(lines), dim=dim or None, err=True)


def _is_a_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def _show_run(events: Iterable[Event], is_thinking: bool, view: View) -> None:
    """Each run of thinking or answer is finished before the next starts, since an output redraws its last lines."""
    if is_thinking and view.hide_thinking:
        with waiting("Thinking"):
            for _ in events:
                pass
        return
    with closing(_output(view, is_thinking)) as output:
        for event in events:
            output.write(event.thinking or event.text, event.source)
    if is_thinking:
        click.echo(err=True)


def _output(view: View, is_thinking: bool) -> _Output:
    if view.markdown and not view.show_drafts and _is_a_terminal(sys.stderr if is_thinking else sys.stdout):
        from rich.console import Console

        from localspec.cli.chat.markdown_stream import MarkdownStream

        console = Console(stderr=is_thinking)
        if console.is_terminal and not console.is_dumb_terminal:
            return MarkdownStream(console, is_dim=is_thinking)
    return _Plain(view.show_drafts, is_thinking)


def _show_summary(reply: Reply, view: View, context_size: int) -> None:
    usage = reply.usage
    timings = reply.timings
    used = usage.prompt_tokens + usage.completion_tokens
    parts = []
    if view.statistics != "quiet":
        parts += [f"{usage.completion_tokens} tokens", f"{timings.tokens_per_second:.1f} tokens/s"]
        parts += [f"{timings.accepted} of {timings.drafted} drafts accepted"] if timings.drafted else []
        parts += [f"context {used / context_size:.0%} full"] if view.is_interactive else []
    if view.statistics == "verbose":
        cached = f"{usage.cached_tokens:,} cached"
        parts.append(f"prompt of {usage.prompt_tokens:,} tokens ({cached}) in {timings.prompt_seconds:.2f} s")
    if reply.lossy_rule:
        parts.append(f"lossy ({reply.lossy_rule}): {usage.relaxed_tokens} tokens were not the model's choice")
    if reply.finish_reason == "length" and used >= context_size:
        parts.append(f"cut off: the context is full ({view.spelled('ctx_size')})")
    elif reply.finish_reason == "length":
        parts.append(f"cut off at {view.spelled('max_tokens').removeprefix('/set ')}")
        parts += ["/continue goes on"] if view.is_interactive and reply.text else []
    if parts:
        note(" | ".join(parts))
    if view.show_drafts:
        legend = ", ".join(click.style(source, colour) for source, colour in _COLOURS.items() if source != "grammar")
        click.echo(f"Colours: {legend}", err=True, color=_is_a_terminal(sys.stderr))
