"""Tries a model file in a child process before this one depends on it.

llama.cpp asserts hundreds of things about a file, and a failed one ends the process. The header's checks cannot know
them all. A file that passes is not tried again until it changes.
"""

import hashlib
import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

from localspec.backend import devices
from localspec.backend.context import Context
from localspec.backend.header import Header, parts_of, read_header
from localspec.backend.model import Weights
from localspec.backend.native import llama
from localspec.backend.placement import Placement
from localspec.errors import LocalspecError, ModelError
from localspec.speculation.types import Feed
from localspec.system import files

_VERSION = 1
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from localspec.backend.trial import _run; _run(sys.argv[1])"
_BEGUN = "begun\n"
_PASSED = "passed\n"
_CHILD_SETTINGS = {"GGML_NO_BACKTRACE": "1", "CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
_MAX_THREADS = 8
_CONTEXT = 64
# What the child may allocate, beyond the file's size.
_SPARE_BYTES = 2**30
# Every byte that UTF-8 has: a tokenizer that lacks one aborts when a user first types it.
_SAMPLE = "".join(map(chr, [*range(0x801), *range(0x1000, 0x110000, 0x1000)]))


def check(header: Header) -> None:
    """Raises a `ModelError` unless the file loads and runs."""
    mark = _mark(header.path)
    if os.path.exists(mark):  # noqa: PTH110 - Path.exists can raise
        return
    command = [sys.executable, "-c", _CHILD, os.fspath(header.path), *map(str, sys.path)]
    try:
        child = subprocess.run(command, input=b"", capture_output=True, env=os.environ | _CHILD_SETTINGS, check=False)
    except (OSError, TypeError):
        return  # an embedded Python may have no program to start
    _, has_begun, outcome = child.stdout.decode(errors="replace").partition(_BEGUN)
    if outcome == _PASSED:
        with suppress(OSError):  # without the mark, it is only tried again
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    elif has_begun:
        why = _last_complaint(child.stderr.decode(errors="replace")) or f"exit code {child.returncode}"
        raise ModelError(outcome or f"{header.path} is damaged: it crashes llama.cpp ({why}). Download it again.")


def _mark(path: Path) -> Path:
    with suppress(OSError):
        states = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(Path.stat, parts_of(path))]
        identity = repr((_VERSION, llama.__version__, os.path.realpath(path), states))
        return files.home() / "tried" / hashlib.sha256(identity.encode()).hexdigest()[:32]
    raise ModelError(f"{path} went away while it was being read. Check the path.")


def _last_complaint(log: str) -> str:
    """Without the path of the source file, which is that of whoever built llama.cpp."""
    line = log.strip().rpartition("\n")[2]
    return line.split(": ", 1)[-1].strip()[:200]


def _run(name: str) -> None:
    header = read_header(Path(name))
    _limit_memory(header.weight_bytes + _SPARE_BYTES)
    _say(_BEGUN)
    try:
        with (
            closing(devices.ThreadPool(min(devices.default_threads(), _MAX_THREADS))) as threads,
            closing(Weights(header, Placement(), in_place=True)) as weights,
            closing(Context(weights, _CONTEXT, threads)) as context,
        ):
            vocabulary = weights.vocabulary
            if not all(0 <= token < vocabulary.size for token in vocabulary.tokenize(_SAMPLE)):
                raise ModelError(f"{name} is damaged: its tokenizer gives tokens that it lacks. Download it again.")
            context.evaluate([Feed(0, [0, vocabulary.size - 1], 1)])
    except LocalspecError as error:
        _say(str(error))
    else:
        _say(_PASSED)


def _limit_memory(size: int) -> None:
    if sys.platform != "win32":
        import resource

        for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, size):
            with suppress(ValueError, OSError):  # the limit is lower already
                resource.setrlimit(kind, (most, most))


def _say(text: str) -> None:
    os.write(sys.stdout.fileno(), text.encode(errors="replace"))
