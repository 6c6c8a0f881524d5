"""Deletes a model that localspec downloaded, and nothing else."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from localspec.backend.header import parts_of
from localspec.errors import ModelError
from localspec.hub import catalog, reference
from localspec.hub.discover import STORE, Found, discover
from localspec.hub.names import find, suggestion
from localspec.hub.pull import locked, staging_folder
from localspec.system import files


def remove(typed: str) -> list[Path]:
    """Returns what was deleted, which may be an unfinished download."""
    models = discover()
    ours = [model for model in models if _was_pulled(model)]
    named = os.path.abspath(files.expand(typed))  # noqa: PTH100 - a link must not be followed
    model = next((model for model in ours if os.path.abspath(model.path) == named), None)  # noqa: PTH100
    model = model or find(typed, [model for model in models if model.name == typed] or ours)
    wanted = reference.parse(typed)
    entry = catalog.find(typed)
    if model and model in ours:
        siblings = [other.name for other in ours if other.repository and other.repository == model.repository]
        if wanted and not (wanted.quantization or wanted.file) and len(siblings) > 1:
            raise ModelError(f"{typed} could be {' or '.join(siblings)}. Name one.")
        return _delete(model.repository or model.name, parts_of(model.path))
    download = entry.name if entry else wanted.repository if wanted else None
    if download and staging_folder(download).exists():
        return _delete(download, [])
    if other := find(typed, models):
        owner = f"Remove it in {other.origin}, or delete" if other.origin not in (STORE, "./models") else "Delete"
        raise ModelError(f"localspec did not download {other.name}. {owner} {other.path} yourself.")
    raise ModelError(
        f"localspec stores no '{typed[:200]}'. {suggestion(typed, ours)}`localspec list` shows what it has."
    )


def _was_pulled(model: Found) -> bool:
    entry = catalog.find(model.path.name)
    return model.origin == STORE and bool(model.repository or (entry and entry.path == model.path))


def _delete(download: str, paths: list[Path]) -> list[Path]:
    with locked(download):
        deleted = [path for path in (*paths, staging_folder(download)) if os.path.lexists(path)]
        for path in reversed(paths):  # the first part last, so that what is left after a failure is still listed
            path.unlink(missing_ok=True)
        shutil.rmtree(staging_folder(download), ignore_errors=True)
        for folder in paths[0].parents[:2] if paths and "/" in download else ():
            with suppress(OSError):  # it holds other models
                folder.rmdir()
    return deleted
