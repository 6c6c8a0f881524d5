"""Shows a reply as it is written: the answer on stdout, and everything else on stderr."""

import itertools
import sys
from collections.abc import Generator
from contextlib import closing, nullcontext
from typing import NamedTuple, Protocol

import click
from rich.console import Console

from localspec.cli.markdown_stream import MarkdownStream
from localspec.data.events import Event, Reply
from localspec.system.terminal import printable, waiting

_COLOURS = {"target": None, "draft": "green", "lookup": "cyan", "prediction": "magenta", "grammar": "yellow"}


class Shown(NamedTuple):
    text: str
    finished: bool  # False after Ctrl-C


class _Output(Protocol):
    def write(self, event: Event) -> None: ...

    def close(self) -> None: ...


class _Plain:
    """The text as it is. `coloured` marks each token's source, even in a pipe, since that was asked for."""

    def __init__(self, coloured: bool) -> None:
        self._coloured = coloured
        self._last = "\n"

    def write(self, event: Event) -> None:
        text = printable(event.text) if self._coloured or sys.stdout.isatty() else event.text
        colour = _COLOURS[event.source] if self._coloured else None
        sys.stdout.write(click.style(text, colour) if colour else text)
        sys.stdout.flush()
        self._last = text or self._last

    def close(self) -> None:
        if not self._last.endswith("\n"):
            print(flush=True)


def show_reply(events: Generator[Event, None, None], show_drafts: bool, context_size: int) -> Shown:
    console = Console()
    pieces = []
    reply = None
    is_thinking = False
    can_render = sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal
    output: _Output = MarkdownStream(console) if can_render and not show_drafts else _Plain(show_drafts)
    try:
        with closing(events), closing(output):
            with waiting("Reading the prompt") if isinstance(output, _Plain) else nullcontext():
                first = next(events)
            for event in itertools.chain([first], events):
                pieces.append(event.text)
                reply = event.reply
                if event.thinking or is_thinking:
                    is_thinking = bool(event.thinking)
                    click.secho(printable(event.thinking) if is_thinking else "\n\n", dim=True, err=True, nl=False)
                if event.text:
                    output.write(event)
    except KeyboardInterrupt:
        note("Stopped.")
    if reply:
        note(_summary(reply, context_size))
        if show_drafts:
            legend = ", ".join(
                click.style(source, colour) for source, colour in _COLOURS.items() if source != "grammar"
            )
            click.echo(f"Colours: {legend}", err=True, color=sys.stderr.isatty())
    return Shown("".join(pieces), reply is not None)


def note(text: str) -> None:
    click.secho(printable(text), dim=True, err=True)


def _summary(reply: Reply, context_size: int) -> str:
    usage = reply.usage
    timings = reply.timings
    parts = [f"{usage.completion_tokens} tokens", f"{timings.tokens_per_second:.1f} tokens/s"]
    if timings.drafted:
        parts.append(f"{timings.accepted} of {timings.drafted} drafts accepted")
    if reply.lossy_rule:
        parts.append(f"lossy ({reply.lossy_rule}): {usage.relaxed_tokens} tokens were not the model's choice")
    if reply.finish_reason == "length":
        is_full = usage.prompt_tokens + usage.completion_tokens >= context_size
        parts.append("cut off: the context is full (--ctx-size)" if is_full else "cut off at --max-tokens")
    return " | ".join(parts)
