"""From what the user typed to model files."""

import difflib
import os
from contextlib import suppress
from pathlib import Path

from localspec import files
from localspec.errors import ModelError
from localspec.hub import catalog
from localspec.hub.pull import pull
from localspec.options import PathOrName


def resolve(name: PathOrName | None) -> Path:
    """A path, a file in ./models or the store, or a catalog name, which is downloaded if need be."""
    typed = catalog.DEFAULT_MODEL if name is None else os.fspath(name)
    path = files.expand(typed)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        return path
    on_disk, entry = _on_disk(), catalog.find(typed)
    for candidate in typed.lower(), f"{typed.lower()}.gguf", entry.file.lower() if entry else "":
        if candidate in on_disk:
            return on_disk[candidate]
    if entry:
        return pull(entry)
    if typed and os.path.isdir(path):  # noqa: PTH112
        raise ModelError(f"{path} is a folder. Name a .gguf file.")
    names = [entry.name for entry in catalog.entries()]
    close = difflib.get_close_matches(typed.lower(), [*names, *on_disk], n=1)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise ModelError(f"No model file or name '{typed}'. {hint}Give a .gguf file's path, or one of: {', '.join(names)}.")


def resolve_draft(draft: PathOrName | None, model: PathOrName | None, target: Path) -> Path | None:
    """'auto' is the catalog's draft for the target. For a target given as a file, nothing is downloaded unasked."""
    if draft is None or draft == "none":
        return None
    if draft != "auto":
        return resolve(draft)
    entry = catalog.find(target.name)
    paired = catalog.find(entry.draft) if entry and entry.draft else None
    if not paired:
        return None
    if model is None or not os.fspath(model).lower().endswith(".gguf"):
        return resolve(paired.name)
    return _on_disk().get(paired.file.lower())


def _on_disk() -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder in catalog.store(), Path("models"):
        with suppress(OSError):
            found |= {path.name.lower(): path for path in folder.iterdir() if path.suffix.lower() == ".gguf"}
    return found
