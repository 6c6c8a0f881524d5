"""Notices a fork, which native threads and GPU contexts do not survive."""

import os

from localspec.errors import LocalspecError

_owner: int | None = None  # the process that has used llama.cpp


def claim() -> None:
    global _owner
    check()
    _owner = os.getpid()


def is_forked() -> bool:
    return _owner not in (None, os.getpid())


def check() -> None:
    if is_forked():
        raise LocalspecError(
            "This process is a fork of one that had loaded a model, and llama.cpp's threads do not survive a fork. "
            "Fork before loading, or use multiprocessing's spawn method."
        )
