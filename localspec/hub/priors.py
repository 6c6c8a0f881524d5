"""The stored priors, a file for each model: a line that gives the format's version, and then the entries."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from localspec.backend.header import Header
from localspec.hub.measurements import identity
from localspec.system import files

_FIRST_LINE = b"localspec prior 1\n"
_MAX_BYTES = 2**27  # over a million entries


def path_of(header: Header) -> Path:
    return files.home() / "priors" / hashlib.sha256(os.fsencode(identity(header))).hexdigest()[:32]


def read(path: Path) -> bytes:
    """Nothing for a file that is missing or of another kind, as a prior can be worked out again."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_FIRST_LINE)) == _FIRST_LINE:
            return file.read(min(path.stat().st_size, _MAX_BYTES))
    return b""


def write(path: Path, entries: bytes) -> None:
    with files.storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with files.replacing(path) as partial:
        partial.write_bytes(_FIRST_LINE + entries)
