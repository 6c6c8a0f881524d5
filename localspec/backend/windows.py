"""Sliding-window layers, whose KV cache need not span the whole context.

llama.cpp reuses a cell that has left the window only if no other sequence shares it. So short windows cost draft
trees and shared prefixes, and a prompt that differs far back is read again. They are for when memory is short.
"""

from localspec.backend.header import Header

# The last layer of each such run attends to everything, unless the file gives a pattern.
_PERIODS = {"cohere2": 4, "gemma2": 2, "gemma3": 6, "gemma3n": 5, "gemma4": 1, "gpt-oss": 2, "olmo2": 4}
# Each sequence id brings a window of cells. One that nothing uses lets a sequence go back by about that much.
SPARE_WINDOWS = 1


def window_layers(header: Header) -> list[int]:
    if header.architecture not in _PERIODS or not header.number("attention.sliding_window"):
        return []
    if pattern := header.numbers("attention.sliding_window_pattern"):
        return [layer for layer, has_window in enumerate(pattern[: header.layers]) if has_window]
    period = header.number("attention.sliding_window_pattern", _PERIODS[header.architecture])
    return [layer for layer in range(header.layers) if not period or layer % period < period - 1]


def short_window_cells(header: Header, sequences: int, batch_size: int) -> int:
    return header.number("attention.sliding_window") * (sequences + SPARE_WINDOWS) + batch_size
