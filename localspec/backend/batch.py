"""Writes chunks into llama.cpp's batch."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.backend.native import llama
from localspec.contracts.backend import ROOT, Chunk

PADDING = 0  # any token will do


class NativeBatch:
    def __init__(self, size: int, max_sequences: int) -> None:
        self.native = llama.llama_batch_init(size, 0, max_sequences)
        self.length = 0
        # Each look at a field of the batch would make a new ctypes object.
        self._tokens = self.native.token
        self._positions = self.native.pos
        self._wants_logits = self.native.logits
        self._sequence_counts = self.native.n_seq_id
        self._sequences = self.native.seq_id[:size]

    def add(self, chunk: Chunk, position: int, width: int = 0) -> None:
        """The chunk's tokens from that position on, its draft tokens by their depth, and padding up to `width`."""
        positions = list(range(position, position + len(chunk.tokens)))
        root = len(positions) - 1
        for parent in chunk.parents:
            positions.append(positions[root + 1 + parent] + 1)
        rows = range(len(chunk.tokens) - chunk.rows, len(positions))
        tokens = [*chunk.tokens, *chunk.draft]
        while len(tokens) < width:
            tokens.append(PADDING)
            positions.append(positions[-1] + 1)
        for index, token in enumerate(tokens):
            at = self.length + index
            self._tokens[at] = token
            self._positions[at] = positions[index]
            self._wants_logits[at] = index in rows
            self._sequence_counts[at] = 1
            self._sequences[at][0] = chunk.sequence
        self.length += len(tokens)
        self.native.n_tokens = self.length

    def of_rows(self, sequence: int, rows: NDArray[np.float32], positions: NDArray[np.int32]) -> Any:
        """A batch with an image's rows in place of tokens. It lasts as long as the two arrays, and until `add`."""
        self.length = 0
        self.add(Chunk(sequence, [PADDING] * len(rows), 0), 0)
        batch = llama.llama_batch.from_buffer_copy(self.native)
        batch.token = None
        batch.embd = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        batch.pos = positions.ctypes.data_as(ctypes.POINTER(ctypes.c_int32))
        return batch

    def branch(self, chunk: Chunk, lanes: Sequence[int], branch_ids: Sequence[int]) -> None:
        """Moves a lone chunk's branches to their own sequences, each of which also gets the tokens that lead to it."""
        first_node = len(chunk.tokens)
        started = 0
        for node, lane in enumerate(lanes):
            if lane:
                self._sequences[first_node + node][0] = branch_ids[lane - 1]
            if lane > started:
                started = lane
                leading = list(range(first_node))
                parent = chunk.parents[node]
                while parent != ROOT:
                    leading.append(first_node + parent)
                    parent = chunk.parents[parent]
                for at in leading:
                    count = self._sequence_counts[at]
                    self._sequences[at][count] = branch_ids[lane - 1]
                    self._sequence_counts[at] = count + 1

    def fan_out(self, prefix: Sequence[int], tokens: Sequence[int], sequences: Sequence[int]) -> None:
        """The whole batch: the prefix in all of the sequences, and then a token in each."""
        self.length = 0
        self.add(Chunk(sequences[0], prefix, 0, tokens, [ROOT] * len(tokens)), 0)
        for at in range(len(prefix)):
            self._sequence_counts[at] = len(tokens)
        for index, sequence in enumerate(sequences):
            for at in range(len(prefix)):
                self._sequences[at][index] = sequence
            self._sequences[len(prefix) + index][0] = sequence

    def close(self) -> None:
        llama.llama_batch_free(self.native)
