"""The models that have a name (catalog.toml)."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from localspec.data.events import Task
from localspec.system import files

DEFAULT_MODEL = "smollm2"


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    file: str
    megabytes: int
    quantization: str
    repository: str | None = None
    source: str | None = None
    aliases: Sequence[str] = ()
    draft: str | None = None
    was_run: bool = False
    task: Task = "generate"
    images: bool = False  # whether its repository has a projector for it
    own_head: str | None = None  # the kind of the head in a model's file
    head: str | None = None  # the kind, if the file is only a head
    # Only for draft models.
    architecture: str = ""
    vocabulary: int = 0

    @property
    def path(self) -> Path:
        return store() / self.file


def store() -> Path:
    return files.home() / "models"


def repository_store() -> Path:
    """Models that were pulled as org/repo, in folders of that name."""
    return store() / "hub"


@functools.cache
def entries() -> list[Entry]:
    table = files.parse_toml(resources.files("localspec.hub").joinpath("catalog.toml").read_text(encoding="utf-8"))
    return [Entry(name=name, **fields) for name, fields in table.items()]


def drafts() -> list[Entry]:
    return [entry for entry in entries() if entry.vocabulary or entry.head]


def find(name: str) -> Entry | None:
    """The entry with that name, alias or file name, in any letter case."""
    for entry in entries():
        if name.lower() in (entry.name, *entry.aliases, entry.file.lower()):
            return entry
    return None
