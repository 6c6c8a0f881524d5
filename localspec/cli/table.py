"""Plain columns, which stay one record to a line in a pipe or a narrow terminal, and the prose beside them."""

import shutil
import textwrap
import unicodedata
from collections.abc import Sequence

import click

from localspec.system.terminal import printable

_MAX_PROSE_WIDTH = 100


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[printable(cell).replace("\n", " ") for cell in row] for row in (headings, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        text = "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        click.secho(text.rstrip(), bold=line is lines[0] or None)


def print_paragraph(text: str, *, err: bool = False, is_apart: bool = True) -> None:
    """An indented line is a command to copy, and stays whole."""
    width = min(shutil.get_terminal_size((_MAX_PROSE_WIDTH, 0)).columns, _MAX_PROSE_WIDTH)
    lines = [
        line if line.startswith(" ") else textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)
        for line in printable(text).split("\n")
    ]
    click.echo("\n" * is_apart + "\n".join(lines), err=err)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else not unicodedata.combining(c) for c in text)
