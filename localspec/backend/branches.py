"""The spare sequences through which a batch tries other tokens in a guess's place.

Each alternative needs a sequence that holds the text before it. That shares the text's cells, but listing them
takes time, so the branches stay in step with one sequence from round to round.
"""

from typing import Any

from localspec.backend.native import llama


class Branches:
    def __init__(self, memory: Any, ids: range) -> None:
        self.ids = ids
        self._memory = memory
        self._trunk = 0
        self._lengths = dict.fromkeys(ids, 0)  # how much of the trunk each holds
        self._grown = 0  # how many of them may hold more than that

    def grow_from(self, trunk: int, length: int, count: int) -> None:
        """Makes the first `count` hold what `trunk` does, which is `length` tokens."""
        self.rewind(self._trunk, length if trunk == self._trunk else 0)
        self._trunk = trunk
        self._grown = count
        first = llama.llama_memory_seq_pos_min(self._memory, trunk)
        for branch in self.ids[:count]:
            # Behind a sliding window, the trunk may have lost cells since.
            if first > 0 and llama.llama_memory_seq_pos_min(self._memory, branch) != first:
                self._cut(branch, 0)
            llama.llama_memory_seq_cp(self._memory, trunk, branch, self._lengths[branch], -1)
            self._lengths[branch] = length

    def rewind(self, sequence: int, length: int) -> None:
        """Frees the cells of the last alternatives, and any that `sequence` gives up in going back to `length`."""
        for number, (branch, held) in enumerate(self._lengths.items()):
            kept = min(held, length) if sequence == self._trunk else held
            if kept < held or number < self._grown:
                self._cut(branch, kept)
        self._grown = 0

    def _cut(self, branch: int, length: int) -> None:
        llama.llama_memory_seq_rm(self._memory, branch, length, -1)
        self._lengths[branch] = length
