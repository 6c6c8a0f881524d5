"""The models that have a name (catalog.toml)."""

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from localspec import files

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DEFAULT_MODEL = "smollm2"


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    repository: str
    file: str
    megabytes: int
    source: str
    source_megabytes: int
    quantization: str
    aliases: Sequence[str] = ()
    draft: str | None = None

    @property
    def path(self) -> Path:
        return store() / self.file


def store() -> Path:
    return files.home() / "models"


@functools.cache
def entries() -> list[Entry]:
    table = tomllib.loads(resources.files("localspec.hub").joinpath("catalog.toml").read_text(encoding="utf-8"))
    return [Entry(name=name, **fields) for name, fields in table.items()]


def find(name: str) -> Entry | None:
    """The entry with that name, alias or file name, in any letter case."""
    for entry in entries():
        if name.lower() in (entry.name, *entry.aliases, entry.file.lower()):
            return entry
    return None
