"""Opens llama.cpp contexts directly, below the engine."""

import platform
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from localspec.backend.context import Context
from localspec.backend.devices import ThreadPool
from localspec.backend.header import read_header
from localspec.backend.model import Weights
from localspec.backend.placement import place
from localspec.contracts.backend import Chunk

NATIVE = {"x86_64": "avx2", "amd64": "avx2", "aarch64": "neon", "arm64": "neon"}.get(platform.machine().lower())
# On these CPUs a failure to load the kernels must fail the tests, not skip them.
needs_kernels = pytest.mark.skipif(not NATIVE, reason="the kernels are for x86-64 and Arm64")


@contextmanager
def open_context(path, kernel="auto", size=512, threads=2, sequences=1, cache_type="f16"):
    header = read_header(path)
    with ExitStack() as stack:
        pool = stack.enter_context(closing(ThreadPool(threads)))
        weights = stack.enter_context(closing(Weights(header, place(header, kernel))))
        yield stack.enter_context(closing(Context(weights, size, pool, sequences, cache_type)))


def all_logits(context, tokens, width):
    """Every token's logits, from an empty cache, `width` tokens at a time."""
    context.rewind(0, ())
    chunks = [tokens[at : at + width] for at in range(0, len(tokens), width)]
    return np.concatenate([context.forward([Chunk(0, chunk, len(chunk))])[0].logits.copy() for chunk in chunks])
