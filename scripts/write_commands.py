"""Writes the commands' own help into docs/commands.md, between its <!-- help: NAME --> and <!-- end --> marks.

Run it with the checkout's Python: .venv/bin/python scripts/write_commands.py
"""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path

import click

from localspec.cli.main import cli
from localspec.cli.model_options import loading_options, model_options

PAGE = Path(__file__).resolve().parent.parent / "docs/commands.md"
_BLOCK = re.compile(r"(<!-- help: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_LOADING, _ALL_SHARED = (
    [option.name for option in click.command()(add(lambda: None)).params] for add in (loading_options, model_options)
)


def updated(page: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}{_help_on(block[2])}\n{block[3]}", page)


def _help_on(name: str) -> str:
    shared = {"loading": _LOADING, "reply": [option for option in _ALL_SHARED if option not in _LOADING]}
    if name in shared:
        return _table(option for option in cli.commands["chat"].params if option.name in shared[name])
    command = cli.commands[name]
    usage = " ".join(["localspec", name, *command.collect_usage_pieces(click.Context(command))])
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    about = [f"```\n{text[2:]}\n```" if text.startswith("\b") else text for text in paragraphs]
    own = _table(option for option in command.params if option.name not in _ALL_SHARED or name == "worker")
    return "\n\n".join(filter(None, [f"`{usage}`", *about, own]))


def _table(parameters: Iterable[click.Parameter]) -> str:
    context, rows = click.Context(cli), []
    for option in parameters:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            default = option.get_help_extra(context).get("default")
            meaning = f"{option.help} Default: {default}." if default else option.help or ""
            cells = f"`{record[0]}`", meaning, f"`{option.envvar}`" if option.envvar else ""
            rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(["| Option | Meaning | Variable |", "|---|---|---|", *rows]) if rows else ""


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8", newline="\n")
