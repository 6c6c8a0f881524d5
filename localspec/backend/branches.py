"""The spare sequences through which llama.cpp evaluates a draft tree.

A token attends to the cells of its own sequence, so each leaf needs a sequence that holds the path to it. The trunk
uses the request's. A branch shares the text's cells, but listing them takes time, so branches stay in step with one
request from pass to pass.
"""

from collections.abc import Sequence
from typing import Any

from localspec.backend.native import llama
from localspec.contracts.backend import ROOT


def lanes_of(parents: Sequence[int]) -> list[int]:
    """Numbers each node by the leaf that its first children lead to. The trunk is lane 0."""
    lanes: list[int] = []
    have_a_child = set()
    count = 1
    for parent in parents:
        if parent in have_a_child:
            lanes.append(count)
            count += 1
        else:
            have_a_child.add(parent)
            lanes.append(0 if parent == ROOT else lanes[parent])
    return lanes


class Branches:
    def __init__(self, memory: Any, ids: range, has_window: bool) -> None:
        self.ids = ids  # for the lanes from 1 up
        self._memory = memory
        self._has_window = has_window
        self._trunk = 0
        self._lengths = dict.fromkeys(ids, 0)  # how much of the trunk each holds
        self._in_use = 0  # how many of them hold more than that

    def fork(self, trunk: int, length: int, count: int) -> None:
        """Makes the first `count` hold what `trunk` does, which is `length` tokens."""
        if trunk != self._trunk:
            self.clear()
            self._trunk = trunk
        first = llama.llama_memory_seq_pos_min(self._memory, trunk) if self._has_window else 0
        self._in_use = count
        for branch in self.ids[:count]:
            # Behind a sliding window, the trunk may have lost cells since.
            if first > 0 and llama.llama_memory_seq_pos_min(self._memory, branch) != first:
                self._cut(branch, 0)
            if self._lengths[branch] < length:
                llama.llama_memory_seq_cp(self._memory, trunk, branch, self._lengths[branch], -1)
                self._lengths[branch] = length

    def graft(self, lane: int, start: int, end: int) -> None:
        """Replaces the trunk from position `start` on by that lane's cells, up to `end`."""
        llama.llama_memory_seq_rm(self._memory, self._trunk, start, -1)
        llama.llama_memory_seq_cp(self._memory, self.ids[lane - 1], self._trunk, start, end)

    def prune(self, length: int) -> None:
        """Takes the last tree's cells from the branches. It began after `length` tokens."""
        for branch in self.ids[: self._in_use]:
            self._cut(branch, length)
        self._in_use = 0

    def truncate(self, sequence: int, length: int) -> None:
        """Lets go of the cells that `sequence` gives up in going back to `length`."""
        if sequence != self._trunk:
            return
        for number, (branch, held) in enumerate(self._lengths.items()):
            if length < held or number < self._in_use:
                self._cut(branch, min(held, length))
        self._in_use = 0

    def clear(self) -> None:
        self.truncate(self._trunk, 0)

    def _cut(self, branch: int, length: int) -> None:
        llama.llama_memory_seq_rm(self._memory, branch, length, -1)
        self._lengths[branch] = length
