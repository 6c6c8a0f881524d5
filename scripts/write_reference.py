"""Writes what is derived from the options' declarations: the typed keywords, and parts of the manual.

A page's parts lie between its <!-- help: NAME --> and <!-- end --> marks.
Run it with the checkout's Python: .venv/bin/python scripts/write_reference.py
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

import click

from localspec.cli.main import cli
from localspec.data.declarations import options_of
from localspec.data.options import LoadOptions
from localspec.data.request import Settings

ROOT = Path(__file__).resolve().parent.parent
_PAGES = ("docs/commands.md", "docs/python-api.md", "docs/server.md")
_BLOCK = re.compile(r"(<!-- help: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_LOADING = [name for name, option in options_of(LoadOptions).items() if option.has_flag]
_REPLY = [name for name, option in options_of(Settings).items() if option.has_flag]
_KEYWORDS = '''\
"""The options as typed keywords. scripts/write_reference.py writes this file from their declarations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

from localspec.data.options import PathOrName
from localspec.data.request import DraftTokens


class RequestOptions(TypedDict, total=False):
    """The keyword arguments of `Model.chat`, `stream` and `complete`. docs/python-api.md describes each."""

{request}


class LoadKeywords(RequestOptions, total=False):
{loading}
'''


def derived_files() -> dict[Path, str]:
    texts = {ROOT / name: _updated((ROOT / name).read_text(encoding="utf-8")) for name in _PAGES}
    keywords = _KEYWORDS.format(request=_typed_keys(Settings), loading=_typed_keys(LoadOptions))
    return texts | {ROOT / "localspec/data/keywords.py": keywords}


def _typed_keys(holder: type) -> str:
    (definition,) = ast.parse(inspect.getsource(holder)).body
    fields = [line for line in definition.body if isinstance(line, ast.AnnAssign)]
    types = {ast.unparse(line.target): ast.unparse(line.annotation) for line in fields}
    return "\n".join(f"    {name}: {option.hint or types[name]}" for name, option in options_of(holder).items())


def _updated(page: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}{_help_on(block[2])}\n{block[3]}", page)


def _help_on(name: str) -> str:
    settings = options_of(Settings).values()
    lists = {
        "load_keywords": list(options_of(LoadOptions)),
        "reply_keywords": _REPLY,
        "route_fields": [option.name for option in settings if option.on_routes],
    }
    if name in lists:
        return textwrap.fill(", ".join(f"`{each}`" for each in lists[name]), 120)
    if name == "python_keywords":
        rows = [f"| `{option.name}` | {option.help} |" for option in settings if not option.has_flag]
        return "\n".join(["| Option | Meaning |", "|---|---|", *rows])
    shared = {"loading": _LOADING, "reply": _REPLY}
    if name in shared:
        return _table(option for option in cli.commands["chat"].params if option.name in shared[name])
    command = cli.commands[name]
    usage = " ".join(["localspec", name, *command.collect_usage_pieces(click.Context(command))])
    paragraphs = inspect.cleandoc(command.help or "").split("\n\n")
    about = [f"```\n{text[2:]}\n```" if text.startswith("\b") else text for text in paragraphs]
    own = _table(option for option in command.params if option.name not in _LOADING + _REPLY or name == "worker")
    return "\n\n".join(filter(None, [f"`{usage}`", *about, own]))


def _table(parameters: Iterable[click.Parameter]) -> str:
    context = click.Context(cli)
    rows = []
    for option in parameters:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            default = option.get_help_extra(context).get("default")
            meaning = f"{option.help} Default: {default}." if default else option.help or ""
            cells = f"`{record[0]}`", meaning, f"`{option.envvar}`" if option.envvar else ""
            rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(["| Option | Meaning | Variable |", "|---|---|---|", *rows]) if rows else ""


if __name__ == "__main__":
    for path, text in derived_files().items():
        path.write_text(text, encoding="utf-8", newline="\n")
