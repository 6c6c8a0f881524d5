import re

import click
import pytest

import localspec
from localspec.cli.main import cli
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["README.md", "docs/python-api.md"])
def test_the_python_example_runs(name, tiny, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", text_of(name), re.DOTALL)
    exec(example.replace('"smollm2"', repr(str(tiny))), {})
    assert capsys.readouterr().out.strip()


def test_every_option_and_public_name_is_documented():
    options = [option for command in cli.commands.values() for option in command.params]
    flags = [option.opts + option.secondary_opts for option in options if isinstance(option, click.Option)]
    manual = text_of("docs/commands.md") + text_of("docs/server.md")
    assert [names for names in flags if not any(name in manual for name in names)] == []
    assert [name for name in localspec.__all__ if f"`{name}" not in text_of("docs/python-api.md")] == ["__version__"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        assert (page.parent / path).exists()
        if not heading:
            continue
        headings = re.findall(r"^#+ (.*)", text_of(page.parent / (path or page.name)), re.MULTILINE)
        assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
