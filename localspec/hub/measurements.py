"""The speed-ups that `localspec pair` has measured on this machine, kept for `--draft auto`."""

import json
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from localspec.backend.header import Header
from localspec.errors import InvalidInputError
from localspec.system import files

_VERSION = 1


def speed_ups(target: Header) -> dict[str, float]:
    """Over lookup alone, by the draft's `identity`."""
    return _read().get(identity(target), {})


def record(target: Header, draft: Header, speed_up: float) -> None:
    with files.storage_errors(_path()):
        _path().parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_path().with_suffix(".lock")):
            targets = _read()
            targets.setdefault(identity(target), {})[identity(draft)] = round(speed_up, 3)
            with files.replacing(_path()) as partial:
                partial.write_text(json.dumps({"version": _VERSION, "targets": targets}, indent=1))


def identity(header: Header) -> str:
    return f"{header.path.name} {header.weight_bytes}"


def _path() -> Path:
    return files.home() / "pairs.json"


def _read() -> dict[str, dict[str, float]]:
    with suppress(InvalidInputError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        document = json.loads(files.read_text(_path()))
        if document["version"] == _VERSION:
            targets = document["targets"].items()
            return {target: {draft: float(ratio) for draft, ratio in drafts.items()} for target, drafts in targets}
    return {}  # a missing or damaged file only loses measurements that can be made again
