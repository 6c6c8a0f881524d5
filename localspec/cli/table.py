"""Plain columns, which stay one record to a line in a pipe or a narrow terminal."""

import unicodedata
from collections.abc import Sequence

import click

from localspec.system.terminal import printable


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    lines = [[printable(cell).replace("\n", " ") for cell in row] for row in (headings, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        text = "  ".join(cell + " " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True))
        click.secho(text.rstrip(), bold=line is lines[0] or None)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else not unicodedata.combining(c) for c in text)
