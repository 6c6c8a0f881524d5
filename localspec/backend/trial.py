"""Tries a model file in a child process before this one depends on it.

llama.cpp asserts hundreds of things about a file, and a failed one ends the process. The header's checks cannot know
them all. A file that passes is not tried again until it changes.
"""

import hashlib
import logging
import os
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from localspec.backend import devices
from localspec.backend.context import Context
from localspec.backend.head_opening import open_head, rehearsal
from localspec.backend.header import Header, parts_of, read_header, read_sidecar
from localspec.backend.heads import HeadSpec, read_draft
from localspec.backend.model import Weights
from localspec.backend.native import llama, reinstall_command
from localspec.backend.placement import Placement
from localspec.backend.pooling import PoolingContext
from localspec.contracts.backend import Chunk
from localspec.errors import LocalspecError, ModelError
from localspec.install.proof import ILLEGAL_INSTRUCTION
from localspec.system import files

log = logging.getLogger("localspec")

_VERSION = 1
_USUAL_CACHE = "f16"
_MIN_SECONDS = 40
_MIN_BYTES_A_SECOND = 20 * 10**6  # a slow disk's
_SIGNALS_FROM_OUTSIDE = (9, 15)  # SIGKILL and SIGTERM
_CHILD = "import sys; sys.path[:] = sys.argv[4:]; from localspec.backend.trial import _run; _run(*sys.argv[1:4])"
_BEGUN = "begun\n"
_PASSED = "passed\n"
# The trial runs on the CPU, and a GPU's driver is slow to start. Windows would take an empty variable for none.
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "GGML_VK_VISIBLE_DEVICES": ","}
_CHILD_SETTINGS = {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1", **_NO_GPU}
_MAX_THREADS = 8
_CONTEXT = 64
# What the child may allocate, beyond the file's size.
_SPARE_BYTES = 2**30
_SPARE_BYTES_FOR_A_PROJECTOR = 2**33  # its buffer for the largest image is reserved, and never touched
# Every byte that UTF-8 has: a tokenizer that lacks one aborts when a user first types it.
_SAMPLE = "".join(map(chr, [*range(0x801), *range(0x1000, 0x110000, 0x1000)]))


def check(header: Header, cache_type: str = _USUAL_CACHE) -> None:
    """Raises a `ModelError` unless the file loads and runs with that type of KV cache."""
    _check(header, cache_type)


def head_failure(head: HeadSpec, cache_type: str) -> ModelError | None:
    """Why the head does not run beside its target. The target's own failure is raised."""
    try:
        _check(head.target, cache_type, head.header.path)
    except ModelError as error:
        check(head.target, cache_type)
        return head.refusal(str(error))
    return None


def check_projector(header: Header, projector: Header) -> None:
    try:
        _check(header, _USUAL_CACHE, projector.path)
    except ModelError as error:
        is_named = str(projector.path) in str(error)
        raise error if is_named else ModelError(f"{projector.path} is unusable: {error}.") from None


def _check(header: Header, cache_type: str, head: Path | None = None) -> None:
    """`head` may also be a projector."""
    marks = [_mark(header.path, cache_type), *([_mark(header.path, cache_type, head)] if head else [])]
    if os.path.exists(marks[-1]):  # noqa: PTH110 - Path.exists can raise
        return
    child = _try(header, cache_type, head)
    if not child:
        return
    _, has_begun, outcome = child.stdout.decode(errors="replace").partition(_BEGUN)
    if outcome == _PASSED:
        with suppress(OSError):  # without the mark, it is only tried again
            for mark in marks:
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()
    elif outcome:
        raise ModelError(outcome)
    elif has_begun:
        raise _crash(header, cache_type, child, head)


def _try(header: Header, cache_type: str, head: Path | None) -> "subprocess.CompletedProcess[bytes] | None":
    """None if there is no verdict, which must not keep the user from a file that may be sound."""
    command = [
        sys.executable,
        "-c",
        _CHILD,
        os.fspath(header.path),
        cache_type,
        os.fspath(head or ""),
        *map(str, sys.path),
    ]
    seconds = _MIN_SECONDS + header.weight_bytes / _MIN_BYTES_A_SECOND
    try:
        child = subprocess.run(
            command, input=b"", capture_output=True, env=os.environ | _CHILD_SETTINGS, check=False, timeout=seconds
        )
    except (OSError, TypeError):
        return None  # an embedded Python may have no program to start
    except subprocess.TimeoutExpired:
        log.warning("The trial load of %s was given up after %.0f s, so it runs untried.", header.path.name, seconds)
        return None
    return child


def _crash(
    header: Header, cache_type: str, child: "subprocess.CompletedProcess[bytes]", head: Path | None
) -> ModelError:
    if -child.returncode in _SIGNALS_FROM_OUTSIDE:
        return ModelError(
            f"The trial load of {header.path} was killed (signal {-child.returncode}), as it is when the system runs "
            "out of memory. Free some and try again, or use a smaller model."
        )
    why = _last_complaint(child.stderr.decode(errors="replace")) or f"exit code {child.returncode}"
    if head:
        return ModelError(f"it crashes llama.cpp ({why})")
    if cache_type != _USUAL_CACHE:
        check(header)
        return ModelError(
            f"llama.cpp crashes on {header.path} with a {cache_type} cache ({why}). Use --cache-type f16."
        )
    if child.returncode in ILLEGAL_INSTRUCTION:
        return ModelError(f"This llama.cpp was built for another CPU. Replace it with: {reinstall_command()}")
    return ModelError(f"{header.path} is damaged: it crashes llama.cpp ({why}). Download it again.")


def _mark(path: Path, cache_type: str, head: Path | None = None) -> Path:
    with suppress(OSError):
        parts = [*parts_of(path), *(parts_of(head) if head else [])]
        states = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in map(Path.stat, parts)]
        settings = () if cache_type == _USUAL_CACHE else (cache_type,)
        identity = repr((_VERSION, llama.__version__, os.path.realpath(path), states, *settings))
        return files.home() / "tried" / hashlib.sha256(identity.encode()).hexdigest()[:32]
    raise ModelError(f"{head or path} went away while it was being read. Check the path.")


def _last_complaint(errors: str) -> str:
    """Without the path of the source file, which is that of whoever built llama.cpp."""
    line = errors.strip().rpartition("\n")[2]
    return line.split(": ", 1)[-1].strip()[:200]


def _run(name: str, cache_type: str, head_name: str = "") -> None:
    header = read_header(Path(name), any_task=True)
    companion = read_sidecar(Path(head_name)) if head_name else None
    projector = companion if companion and companion.architecture == "clip" else None
    draft = read_draft(Path(head_name), header) if companion and not projector else None
    spec = draft if isinstance(draft, HeadSpec) else None
    with_mtp = bool(spec and spec.is_in_the_target)
    spare_bytes = _SPARE_BYTES_FOR_A_PROJECTOR if projector else _SPARE_BYTES
    _limit_memory(header.weight_bytes + (companion.weight_bytes if companion else 0) + spare_bytes)
    _say(_BEGUN)
    try:
        with (
            closing(devices.ThreadPool(min(devices.default_threads(), _MAX_THREADS))) as threads,
            closing(Weights(header, Placement(), in_place=True, with_mtp=with_mtp)) as weights,
        ):
            vocabulary = weights.vocabulary
            if not all(0 <= token < vocabulary.size for token in vocabulary.tokenize(_SAMPLE)):
                raise ModelError(f"{name} is damaged: its tokenizer gives tokens that it lacks. Download it again.")
            if header.task == "generate":
                _run_generator(weights, threads, cache_type, spec)
                if projector:
                    from localspec.backend.projector import Projector

                    Projector(projector.path, weights, threads).close()
            else:
                with closing(PoolingContext(weights, _CONTEXT, threads)) as context:
                    context.pool([[0, vocabulary.size - 1]])
    except LocalspecError as error:
        _say(str(error))
    else:
        _say(_PASSED)


def _run_generator(weights: Weights, threads: devices.ThreadPool, cache_type: str, spec: HeadSpec | None) -> None:
    with (
        closing(Context(weights, _CONTEXT, threads, cache_type=cache_type, takes_drafts=False)) as context,
        ExitStack() as resources,
    ):
        context.forward([Chunk(0, [0, weights.vocabulary.size - 1], 1)])
        if spec:
            context.rewind(0, ())
            head = open_head(spec, Placement(), context, threads, 1, resources, in_place=True)
            with rehearsal(spec, context) as hidden:
                head.rehearse(hidden)


def _limit_memory(size: int) -> None:
    if sys.platform != "win32":
        import resource

        for kind, limit in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, size):
            with suppress(ValueError, OSError):  # the limit is lower already
                resource.setrlimit(kind, (limit, limit))


def _say(text: str) -> None:
    os.write(sys.stdout.fileno(), text.encode(errors="replace"))
