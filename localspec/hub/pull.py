"""Downloads a model into the store. A file gets its name there only once it is whole."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from localspec.backend.header import read_header, read_sidecar
from localspec.errors import LocalspecError, ModelError, StorageError
from localspec.hub import catalog, client
from localspec.hub.catalog import Entry
from localspec.hub.client import RefusedError, RemoteFile
from localspec.hub.reference import Reference, choose, choose_head, choose_projector, stored_projector_name
from localspec.system import files

log = logging.getLogger("localspec")

# Checkpoints up to this size are converted to Q8_0 by default, since small models suffer most from fewer bits.
_MAX_FOR_Q8_0 = 2 * 10**9
# A conversion's size over that of a 16-bit checkpoint, with some to spare.
_CONVERTED_SHARE = {"BF16": 1.05, "Q8_0": 0.6}
_MAX_CONFIG = 1 << 20


def pull(entry: Entry, *, with_projector: bool = False) -> Path:
    with _staging(entry.name) as staging:
        if entry.path.is_file():
            return entry.path
        try:
            if entry.repository:
                listed = client.list_files(entry.repository)
                remotes = _gguf_files(Reference(entry.repository, file=entry.file), listed)
                _fetch(entry.name, remotes, [entry.path], staging)
                if with_projector:
                    _fetch_projector(entry.path, listed, staging, remotes[0].path)
                return entry.path
        except RefusedError as error:
            if not entry.source:
                raise
            log.info("%s Trying the original weights instead.", str(error).partition(". ")[0] + ".")
        assert entry.source
        return _convert(entry.name, client.list_files(entry.source), entry.quantization, lambda _: entry.path, staging)


def pull_reference(reference: Reference, *, with_head: bool = False, with_projector: bool = False) -> Path:
    repository = reference.repository
    folder = catalog.repository_store() / reference.folder
    with _staging(reference.folder) as staging:
        listed = client.list_files(repository, reference.revision)
        if any(remote.path.lower().endswith(".gguf") for remote in listed):
            remotes = _gguf_files(reference, listed)
            if reference.revision != "main":
                _link_unchanged(remotes, catalog.repository_store() / repository, folder)
            path = _fetch(repository, remotes, [folder / _file_name(remote) for remote in remotes], staging)
            header = read_header(path, skim=True, may_be_a_head=True, any_task=True)
            if with_head and header.task == "generate" and not header.head_kind:
                _fetch_head(path, listed, staging)
            if with_projector and header.task == "generate" and not header.is_only_a_head:
                _fetch_projector(path, listed, staging, remotes[0].path)
            return path
        name = repository.partition("/")[2]
        quantization = reference.quantization and reference.quantization.upper()
        return _convert(repository, listed, quantization, lambda chosen: folder / f"{name}-{chosen}.gguf", staging)


def _link_unchanged(remotes: Sequence[RemoteFile], main: Path, folder: Path) -> None:
    """Main's folder may have these very files: unchanged since, or stored there before revisions had folders."""
    with suppress(OSError):  # it has not, or this file system has no links
        missing = [remote for remote in remotes if not (folder / _file_name(remote)).exists()]
        if all(remote.sha256 and client.is_whole(remote, main / _file_name(remote)) for remote in missing):
            folder.mkdir(parents=True, exist_ok=True)
            for name in map(_file_name, reversed(missing)):
                os.link(main / name, folder / name)


def _fetch_head(model: Path, listed: Sequence[RemoteFile], staging: Path) -> None:
    if head := choose_head(model.name, [remote.path for remote in listed]):
        repository = listed[0].repository
        try:
            remotes = _gguf_files(Reference(repository, file=head), listed)
            _fetch(head, remotes, [model.with_name(_file_name(remote)) for remote in remotes], staging)
        except LocalspecError as error:
            log.warning("The draft head %s is left out. %s", head, error)


def pull_projector(model: Path) -> bool:
    """For a model that was downloaded without its projector. Returns whether the hub still has that model."""
    entry = catalog.find(model.name)
    if entry and entry.path == model and entry.images and entry.repository:
        name = entry.name
        origin = Reference(entry.repository)
    elif catalog.repository_store() in model.parents[2:3]:
        name = model.parent.relative_to(catalog.repository_store()).as_posix()
        origin = Reference.stored_in(name)
    else:
        return False
    try:
        listed = client.list_files(origin.repository, origin.revision)
    except ModelError:  # a stored model needs no network
        return False
    if itself := next((remote for remote in listed if _file_name(remote) == model.name), None):
        with _staging(name) as staging:
            _fetch_projector(model, listed, staging, itself.path)
    return itself is not None


def _fetch_projector(model: Path, listed: Sequence[RemoteFile], staging: Path, origin: str) -> None:
    """`origin` is the model's path in the repository."""
    by_path = {remote.path: remote for remote in listed}
    if chosen := choose_projector(origin, list(by_path)):
        remote = by_path[chosen]
        destination = model.with_name(stored_projector_name(remote.name, model.name))
        try:
            _fetch(remote.name, [remote], [destination], staging, check=read_sidecar)
        except LocalspecError as error:
            log.warning("The projector %s is left out, so the model reads no images. %s", chosen, error)


def staging_folder(name: str) -> Path:
    return catalog.store() / f".{_key(name)}.download"


def _key(name: str) -> str:
    return hashlib.sha256(name.lower().encode()).hexdigest()[:16] if "/" in name else name


@contextmanager
def locked(name: str) -> Iterator[None]:
    with files.storage_errors(catalog.store()):
        catalog.store().mkdir(parents=True, exist_ok=True)
        lock = FileLock(catalog.store() / f".{_key(name)}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another localspec, which is fetching %s.", name)
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


@contextmanager
def _staging(name: str) -> Iterator[Path]:
    """Downloaded bytes stay here after a failure, for the next try."""
    with locked(name):
        staging = staging_folder(name)
        shutil.rmtree(staging / "work", ignore_errors=True)
        (staging / "work").mkdir(parents=True)
        try:
            yield staging
        except BaseException:
            for folder in staging / "work", staging:
                with suppress(OSError):  # it is not empty
                    folder.rmdir()
            raise
        shutil.rmtree(staging, ignore_errors=True)


def _gguf_files(reference: Reference, listed: Sequence[RemoteFile]) -> list[RemoteFile]:
    by_path = {remote.path: remote for remote in listed if remote.path.lower().endswith(".gguf")}
    try:
        return [by_path[path] for path in choose(reference, list(by_path))]
    except ModelError as error:
        raise RefusedError(str(error)) from error


def _file_name(remote: RemoteFile) -> str:
    """Without its folders, or what Windows would take for one."""
    return remote.name.replace("\\", "_").replace(":", "_")


def _check_model(path: Path) -> object:
    return read_header(path, may_be_a_head=True, any_task=True)


def _fetch(
    name: str,
    remotes: Sequence[RemoteFile],
    destinations: Sequence[Path],
    staging: Path,
    check: Callable[[Path], object] = _check_model,
) -> Path:
    if all(destination.is_file() for destination in destinations):
        return destinations[0]
    (staging / "work").mkdir(parents=True, exist_ok=True)  # a bad file before this one has taken it away
    _announce(name, remotes, 0, staging)
    named = [
        _also_named(client.download(remote, staging), staging / "work" / destination.name)
        for remote, destination in zip(remotes, destinations, strict=True)
    ]
    try:
        check(named[0])
    except LocalspecError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise ModelError(
            str(error).replace(str(named[0]), f"{remotes[0].path} from {remotes[0].repository}")
        ) from error
    destinations[0].parent.mkdir(parents=True, exist_ok=True)
    # A split model is found by its first part, so that one is moved last.
    for path, destination in reversed(list(zip(named, destinations, strict=True))):
        path.replace(destination)
    return destinations[0]


def _also_named(path: Path, name: Path) -> Path:
    """The download keeps its own name until the end, so that a run which is killed now loses none of it."""
    try:
        os.link(path, name)
    except OSError:  # this file system has no links
        path.replace(name)
    return name


def _convert(
    name: str, listed: Sequence[RemoteFile], quantization: str | None, place: Callable[[str], Path], staging: Path
) -> Path:
    from localspec.hub import convert

    remotes = {remote.path: remote for remote in listed if convert.is_source_file(remote.path)}
    size = sum(remote.size for remote in remotes.values())
    quantization = quantization or ("Q8_0" if size <= _MAX_FOR_Q8_0 else "Q4_K_M")
    destination = place(quantization)
    work = staging / "work"
    if destination.is_file():
        return destination
    config = remotes.get("config.json")
    if not config or config.size > _MAX_CONFIG or not any(path.endswith(".safetensors") for path in remotes):
        raise ModelError(f"{name} has neither GGUF files nor a safetensors model. Look for a GGUF version of it.")
    try:
        settings = json.loads(files.read_text(client.download(config, staging)))
    except (ValueError, RecursionError):
        settings = {}
    convert.check_is_convertible(name, settings, quantization, list(remotes))
    _announce(name, list(remotes.values()), int(size * _CONVERTED_SHARE.get(quantization, 0.4)), staging)
    sources = {path: client.download(remote, staging) for path, remote in remotes.items()}
    try:
        convert.convert(sources, work / "converted", quantization, config.repository.partition("/")[2])
    except ModelError:
        shutil.rmtree(staging, ignore_errors=True)  # they can be large, and no later try would do better
        raise
    destination.parent.mkdir(parents=True, exist_ok=True)
    return (work / "converted").replace(destination)


def _announce(name: str, remotes: Sequence[RemoteFile], more_bytes: int, staging: Path) -> None:
    """Checks the disk first."""
    total = sum(remote.size for remote in remotes)
    paths = [client.staged(remote, staging) for remote in remotes]
    held = sum(path.stat().st_size for path in paths if path.exists())
    needed = total - held + more_bytes
    free = shutil.disk_usage(staging).free
    if free < needed:
        raise StorageError(
            f"Fetching {name} needs {files.size_text(needed)} in {catalog.store()}, and {files.size_text(free)} is "
            "free. Free some space, or set LOCALSPEC_HOME to a folder on another disk."
        )
    resumed = f", of which {files.size_text(held)} came earlier" if held > _MAX_CONFIG / 10 else ""
    log.info("Fetching %s (%s%s) into %s.", name, files.size_text(total), resumed, catalog.store())


def cached_checkpoint(repository: str) -> dict[str, Path]:
    """The files that `convert` takes, kept in the hub client's own cache. For tests and measurements."""
    from huggingface_hub import hf_hub_download

    from localspec.hub.convert import is_source_file

    names = [remote.path for remote in client.list_files(repository) if is_source_file(remote.path)]
    return {name: Path(hf_hub_download(repository, name)) for name in names}
