"""Downloads a catalog model into the store. A file gets its name there only once it is whole."""

import logging
import shutil
from pathlib import Path

from filelock import FileLock, Timeout

from localspec import files
from localspec.errors import LocalspecError, ModelError, StorageError
from localspec.hub import catalog
from localspec.hub.catalog import Entry

log = logging.getLogger("localspec")


class _UnavailableError(Exception):
    """The hub did not give the file."""


def pull(entry: Entry) -> Path:
    if entry.path.is_file():
        return entry.path
    staging = catalog.store() / f".{entry.name}.download"
    with files.storage_errors(catalog.store()):
        catalog.store().mkdir(parents=True, exist_ok=True)
        lock = FileLock(catalog.store() / f".{entry.name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another localspec, which is fetching %s.", entry.name)
            lock.acquire()
        try:
            if not entry.path.is_file():
                _fetch(entry, staging)
            shutil.rmtree(staging, ignore_errors=True)
        finally:
            lock.release()
    return entry.path


def _fetch(entry: Entry, staging: Path) -> None:
    # Whole files that an interrupted run downloaded are used again; its unfinished ones only take space.
    for pattern in "*.incomplete", "*.partial":
        for leftover in staging.rglob(pattern):
            leftover.unlink()
    staging.mkdir(exist_ok=True)
    _check_space(entry, entry.megabytes, staging)
    log.info("Fetching %s (%s MB) into %s.", entry.name, f"{entry.megabytes:,}", catalog.store())
    try:
        fetched = _download(entry.repository, entry.file, staging)
    except _UnavailableError as error:
        log.info("%s is not to be had (%s). Trying the original weights.", entry.repository, error)
        fetched = _convert_source(entry, staging)

    from localspec.backend.header import read_header

    try:
        read_header(fetched)
    except LocalspecError:
        fetched.unlink()
        raise
    fetched.replace(entry.path)


def _convert_source(entry: Entry, staging: Path) -> Path:
    from localspec.hub.convert import SOURCE_FILES, convert

    try:
        first, *rest = SOURCE_FILES
        _download(entry.source, first, staging)
        _check_space(entry, entry.megabytes + entry.source_megabytes, staging)
        for name in rest:
            _download(entry.source, name, staging)
    except _UnavailableError as error:
        raise ModelError(
            f"Cannot download {entry.name} from {entry.repository} or {entry.source} ({error}). "
            "Check the network and try again, or give the path of a .gguf file."
        ) from error
    converted = staging / "converted"
    try:
        convert(staging, converted, entry.quantization, entry.source.split("/")[-1])
    except ModelError:
        shutil.rmtree(staging, ignore_errors=True)  # or the next try would use the same bad files
        raise
    return converted


def _download(repository: str, name: str, folder: Path) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, local_dir=folder))
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and plain OSErrors
        if files.is_disk_full(error):
            raise
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        raise _UnavailableError(f"HTTP {status}" if status else str(cause).partition("\n")[0][:200]) from error


def _check_space(entry: Entry, megabytes: int, staging: Path) -> None:
    staged = sum(path.stat().st_size for path in staging.iterdir() if path.is_file())
    free = (shutil.disk_usage(staging).free + staged) // 10**6
    if free < megabytes:
        raise StorageError(
            f"Fetching {entry.name} needs {megabytes:,} MB in {catalog.store()}, and {free:,} MB are free. "
            "Free some space, or set LOCALSPEC_HOME to a folder on another disk."
        )
