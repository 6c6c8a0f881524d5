"""Counts the memory that llama.cpp says it has allocated."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from localspec.backend import native

# A compute buffer may be reserved several times, so it counts when its context is freed.
_BUFFER = re.compile(rb"(\S+) +(?:(?:model|KV|RS) buffer size =|compute buffer size (?:is|of)) +([\d.]+) MiB")


@contextmanager
def allocations() -> Iterator[Counter[str]]:
    """Bytes by the name of the buffer type, which for a GPU's own memory is the device's. Close models inside."""
    allocated: Counter[str] = Counter()

    @native.llama.llama_log_callback
    def note(level: int, text: bytes, user: object) -> None:
        native._log(level, text, user)
        if found := _BUFFER.search(text):
            allocated[found[1].decode()] += int(float(found[2]) * 2**20)

    native.llama.llama_log_set(note, None)
    try:
        yield allocated
    finally:
        native.llama.llama_log_set(native._log_callback, None)
