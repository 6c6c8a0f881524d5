"""The prompts that measurements run."""

from importlib import resources
from typing import NamedTuple

from localspec.files import parse_toml


class Prompt(NamedTuple):
    kind: str
    text: str


def built_in(each_kind: int | None = None) -> list[Prompt]:
    table = parse_toml(resources.files("localspec.measure").joinpath("prompts.toml").read_text(encoding="utf-8"))
    return [Prompt(kind, text) for kind, texts in table.items() for text in texts[:each_kind]]
