"""Compiles a grammar, in this process or first in a child, where its time and memory can be limited.

The child runs this file by its path, so it imports nothing of localspec's.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import llguidance

MAX_CPU_SECONDS = 2
MAX_BYTES = 2**29
_MAX_SECONDS = 20 if sys.platform != "win32" else 2 * MAX_CPU_SECONDS  # Windows has no limit on CPU time
# llguidance recurses for each level of a grammar, at up to 4 KB a level.
_STACK_BYTES = 2**26
_BEGUN = b"begun"
_stack_size_lock = threading.Lock()
_Result = TypeVar("_Result")


def on_a_deep_stack(work: Callable[[], _Result], stack_bytes: int = _STACK_BYTES) -> _Result:
    with ThreadPoolExecutor(1) as executor:
        with _stack_size_lock:
            usual = threading.stack_size(stack_bytes)
            try:
                result = executor.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()


def compiled(
    table: "llguidance.LLTokenizer", grammar: str, limits: Mapping[str, Any], stack_bytes: int = _STACK_BYTES
) -> "llguidance.LLMatcher":
    """It may be in an error state."""
    import llguidance

    def work() -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(table, grammar, log_level=0, limits=llguidance.LLParserLimits(**limits))
        matcher.compute_bitmask()  # some faults show only now
        return matcher

    return on_a_deep_stack(work, stack_bytes)


def ends_in_time(grammar: str, limits: Mapping[str, Any], vocabulary_size: int) -> bool:
    """Whether compiling it ends within the limits, with or without an error."""
    command = [sys.executable, "-I", "-S", __file__, *map(str, sys.path)]
    order = json.dumps([grammar, limits, vocabulary_size]).encode()
    try:
        child = subprocess.run(command, input=order, capture_output=True, timeout=_MAX_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return False
    except (OSError, TypeError):
        return True  # an embedded Python may have no program to start
    return child.returncode == 0 or _BEGUN not in child.stdout


class _Bytes:
    """A tokenizer with a token for each byte."""

    def __init__(self) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(256)), b"<end>"]
        self.eos_token_id = 256
        self.special_token_ids = [self.eos_token_id]
        self.bos_token_id = None

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _run() -> None:
    sys.path[:] = sys.argv[1:]
    import llguidance

    grammar, limits, vocabulary_size = json.load(sys.stdin)
    # With the model's ids, which a grammar may name.
    table = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()), n_vocab=max(vocabulary_size, 257), slices=[])
    if sys.platform != "win32":
        import resource

        bounds = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: MAX_CPU_SECONDS, resource.RLIMIT_DATA: MAX_BYTES}
        for kind, bound in bounds.items():
            with suppress(ValueError, OSError):  # the limit is lower already
                resource.setrlimit(kind, (bound, bound))
    sys.stdout.buffer.write(_BEGUN)
    sys.stdout.buffer.flush()
    compiled(table, grammar, limits, _STACK_BYTES // 2)  # so what passes here is sure to fit in the parent


if __name__ == "__main__":
    _run()
