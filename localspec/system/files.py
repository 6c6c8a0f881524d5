"""Reading text as people save it, and writing files whole or not at all."""

import errno
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from localspec.errors import InvalidInputError, StorageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

parse_toml = tomllib.loads

MAX_TEXT_BYTES = 64 * 2**20


def home() -> Path:
    """Where localspec keeps models and history."""
    chosen = os.environ.get("LOCALSPEC_HOME")
    return expand(chosen) if chosen else platformdirs.user_data_path("localspec", appauthor=False)


def expand(path: str | os.PathLike[str]) -> Path:
    # Path.expanduser raises on a name like "~draft.gguf".
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return read_stream(file, str(path))
    except (OSError, ValueError) as error:
        if isinstance(error, InvalidInputError):
            raise
        raise InvalidInputError(f"Cannot read {path}: {reason(error)}. Check the path.") from error


def read_stream(stream: BinaryIO, name: str) -> str:
    raw = stream.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise InvalidInputError(f"{name} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Use a shorter text.")
    return decode(raw, name)


def decode(raw: bytes, name: str) -> str:
    """Takes UTF-8, or UTF-16 or UTF-32 with its mark. Line ends become \\n."""
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{name} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error
    # A byte order is named only where there is no mark, and it would be a guess.
    if "\0" in text or encoding.endswith(("-le", "-be")):
        raise InvalidInputError(f"{name} is binary, or UTF-16 without a byte order mark. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        way_out = "Free some space and try again." if is_disk_full(error) else "Choose a place that you can write to."
        raise StorageError(f"Cannot write {path}: {reason(error)}. {way_out}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes `path`'s place only once it is complete and on the disk."""
    with storage_errors(path):
        final = Path(os.path.realpath(path))
        partial = final.parent / f".{secrets.token_hex(6)}.partial"
        try:
            yield partial
            flush(partial)
            with suppress(FileNotFoundError):
                shutil.copymode(final, partial)
            partial.replace(final)
        finally:
            with suppress(OSError):
                partial.unlink()


def flush(path: Path) -> None:
    """To the disk, so that a power cut cannot leave the file's next name on missing bytes."""
    with path.open("rb+") as written:
        os.fsync(written.fileno())


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def size_text(size: float) -> str:
    return f"{size / 10**9:.1f} GB" if size >= 10**9 else f"{max(size, 0) / 10**6:.0f} MB"
