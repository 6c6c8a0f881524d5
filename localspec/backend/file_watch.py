"""Notices when a mapped model file is written to, which changes the weights under the running model."""

import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from localspec.errors import FileChangedError, ModelError
from localspec.system.files import reason

_MEGABYTE = 2**20
_SAMPLE = bytes(4096)
_MAX_BLANK_MEGABYTES = 16


class FileWatch:
    """It holds the files open, so one that is deleted, or replaced by a rename, stays as it was and is no change."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: list[tuple[Path, int, tuple[int, int]]] = []
        self._checked_at = -math.inf
        for path in paths:
            try:
                descriptor = os.open(path, os.O_RDONLY)
            except OSError as error:
                self.close()
                raise ModelError(f"Cannot read {path}: {reason(error)}. Check the path.") from error
            self._files.append((path, descriptor, _state(descriptor)))

    def check(self, max_age: float = 0) -> None:
        """Unless the last check is younger than `max_age` seconds."""
        now = time.monotonic()
        if now - self._checked_at < max_age:
            return
        for path, descriptor, state in self._files:
            if _state(descriptor) != state:
                raise FileChangedError(f"{path} changed while it was in use, so it must be loaded again.")
        self._checked_at = now

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop()[1])


def check_is_filled(path: Path) -> None:
    """For a file that has just changed. A download that sets its space aside first leaves a long run of zeros."""
    blank = 0
    try:
        with path.open("rb", buffering=0) as file:
            for offset in range(0, path.stat().st_size, _MEGABYTE):
                file.seek(offset)
                blank = blank + 1 if file.read(len(_SAMPLE)) == _SAMPLE else 0
                if blank > _MAX_BLANK_MEGABYTES:
                    raise FileChangedError(f"{path} changed, and is not whole: {blank} MB or more of it are blank.")
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {reason(error)}. Check the path.") from error


def _state(descriptor: int) -> tuple[int, int]:
    state = os.fstat(descriptor)
    return state.st_size, state.st_mtime_ns
