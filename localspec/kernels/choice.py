"""Chooses the instruction set for this machine."""

import json
import platform
from collections.abc import Iterator
from contextlib import suppress

from localspec.data.options import INSTRUCTION_SETS
from localspec.errors import LocalspecError
from localspec.kernels import self_test
from localspec.kernels.library import KernelsUnavailableError, Library
from localspec.system import files

# Known to beat llama.cpp's kernels (docs/performance.md). Any other has to win a timing on the user's machine.
_TIMED = ("avx512", "avxvnni", "avx2")
_CACHE_VERSION = 1


def runnable_here(library: Library) -> list[str]:
    return [isa for isa in INSTRUCTION_SETS if library.can_run(isa.encode())]


def choose(library: Library, wanted: str) -> str:
    """An instruction set that passed its self-test: the one `wanted`, or the fastest for 'auto'."""
    if wanted != "auto":
        self_test.check(library, wanted)
        return wanted
    runnable = runnable_here(library)
    if not runnable:
        raise KernelsUnavailableError(f"this {platform.machine()} CPU has none of their instruction sets")
    if set(runnable) <= set(_TIMED):
        return next(_passing(library, runnable))
    fastest = _fastest(library, runnable)
    if fastest is None:
        raise KernelsUnavailableError("llama.cpp's own were faster on this CPU")
    self_test.check(library, fastest)
    return fastest


def _fastest(library: Library, candidates: list[str]) -> str | None:
    cache = files.home() / "kernel-timing.json"
    key = {"version": _CACHE_VERSION, "candidates": candidates, "built": library.path.stat().st_mtime}
    choices = [*candidates, None]
    with suppress(LocalspecError, ValueError):
        stored = json.loads(files.read_text(cache))
        for choice in choices:
            if stored == {**key, "fastest": choice}:
                return choice
    fastest = min([*_passing(library, candidates), None], key=lambda isa: self_test.time_product(library, isa))
    with suppress(LocalspecError, OSError):  # without the cache, the timing just runs again
        cache.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(cache) as partial:
            partial.write_text(json.dumps({**key, "fastest": fastest}))
    return fastest


def _passing(library: Library, candidates: list[str]) -> Iterator[str]:
    """Those that pass their self-test, each tested as it is reached. Raises if none does."""
    has_passed = False
    for isa in candidates:
        try:
            self_test.check(library, isa)
        except KernelsUnavailableError:
            if not has_passed and isa == candidates[-1]:
                raise
        else:
            has_passed = True
            yield isa
