"""Deletes a model that localspec downloaded, and nothing else."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from localspec.backend.header import parts_of
from localspec.errors import ModelError
from localspec.hub import catalog, reference
from localspec.hub.discover import STORE, Found, Scan, folded
from localspec.hub.names import catalog_entry, find, suggestion
from localspec.hub.projectors import orphans
from localspec.hub.pull import locked, staging_folder
from localspec.system import files


class NotStoredError(ModelError):
    """No model has that name."""


def remove(typed: str) -> list[Path]:
    """By its path or its name. Returns what was deleted, which may be an unfinished download."""
    scan = Scan()
    named = os.path.abspath(files.expand(typed))  # noqa: PTH100 - a link must not be followed
    ours = filter(_was_pulled, scan.models())
    return _remove(next((each.name for each in ours if os.path.abspath(each.path) == named), typed), scan)  # noqa: PTH100


def remove_by_name(name: str) -> list[Path]:
    """The same for a name from the network, which is never taken as a path."""
    return _remove(name, Scan())


def _remove(typed: str, scan: Scan) -> list[Path]:
    models = scan.models()
    ours = [model for model in models if _was_pulled(model)]
    model = find(typed, [model for model in models if folded(model.name) == folded(typed)] or ours)
    wanted = reference.parse(typed)
    entry = catalog_entry(typed)
    if model and model in ours:
        beside = [other for other in ours if other.repository and other.repository == model.repository]
        siblings = [other.name for other in beside if not reference.is_projector(other.path.name)]
        if wanted and not (wanted.quantization or wanted.file) and len(siblings) > 1:
            raise ModelError(f"{typed} could be {' or '.join(siblings)}. Name one.")
        return _delete(model.repository or model.name, [*parts_of(model.path), *orphans(model.path, scan)])
    download = entry.name if entry else wanted.folder if wanted else None
    if download and staging_folder(download).exists():
        return _delete(download, [])
    if other := find(typed, models):
        owner = f"Remove it in {other.origin}, or delete" if other.origin not in (STORE, "./models") else "Delete"
        raise ModelError(f"localspec did not download {other.name}. {owner} {other.path} yourself.")
    raise NotStoredError(
        f"localspec stores no '{typed[:200]}'. {suggestion(typed, ours)}`localspec list` shows what it has."
    )


def _was_pulled(model: Found) -> bool:
    entry = catalog.find(model.path.name)
    if model.origin != STORE or not model.repository:
        return model.origin == STORE and entry is not None and entry.path == model.path
    # A folder that is linked into the store belongs to whoever made it.
    return Path(os.path.realpath(catalog.repository_store())) in Path(os.path.realpath(model.path.parent)).parents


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
