"""The heads that draft a block of tokens in one pass: DFlash, DSpark, DFlash2 and LiliCorr.

The target's states become keys and values directly. A block is the text's last token and then mask tokens.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from localspec.backend.head_context import HeadContext
from localspec.backend.heads import MASK_KEY
from localspec.backend.native import llama
from localspec.contracts.backend import HiddenStates, Logits
from localspec.contracts.head import Anchor, Block, Groups, HeadChunk


class _Rows(NamedTuple):
    """A row of logits for each depth, whatever tokens came before."""

    rows: Logits

    def logits(self, path: Sequence[int]) -> Logits | None:
        return self.rows[len(path)] if len(path) < len(self.rows) else None


class _Lattice:
    """For each depth a few tokens, then their scores after each of the tokens of the depth before."""

    def __init__(self, rows: NDArray[np.float32], choices: int, scratch: Logits) -> None:
        self._tokens: list[list[int]] = rows[:, :choices].astype(int).tolist()
        self._scores = rows[:, choices : choices * (choices + 1)].reshape(-1, choices, choices)
        self._scratch = scratch

    def logits(self, path: Sequence[int]) -> Logits | None:
        depth = len(path)
        if depth >= len(self._tokens) or (path and path[-1] not in self._tokens[depth - 1]):
            return None
        predecessor = self._tokens[depth - 1].index(path[-1]) if path else 0
        self._scratch.fill(-np.inf)
        self._scratch[self._tokens[depth]] = self._scores[depth, predecessor]
        return self._scratch


class BlockContext(HeadContext):
    first_entry = 1

    def _configure(self, params: Any) -> None:
        spec = self.spec
        metadata = spec.header.metadata
        params.n_batch = params.n_ubatch = self._max_scored
        is_causal = metadata.get("dflash.attention.causal") is True
        params.attention_type = (
            llama.LLAMA_ATTENTION_TYPE_CAUSAL if is_causal else llama.LLAMA_ATTENTION_TYPE_NON_CAUSAL
        )
        self._mask: int = metadata[MASK_KEY]
        # As a rule an entry predicts the token that its mask stands for. DSpark's may each predict the next.
        self._first_row = 0 if spec.kind == "DSpark" and metadata.get("dflash.sample_from_anchor", True) is True else 1
        self.max_tokens = spec.block_size - self._first_row
        key = {"DFlash2": "dflash.selector_top_k", "LiliCorr": "lilicorr.candidate_topk"}.get(spec.kind, "")
        self._choices: int = metadata.get(key, 0)  # at each depth of a lattice
        self._scratch = np.empty(self.vocabulary_size, np.float32)
        # LiliCorr's scorer takes a whole block, and what the head made of the latest state.
        self._has_a_scorer = spec.kind == "LiliCorr"
        self._latest = np.zeros((params.n_seq_max, spec.header.number("embedding_length")), np.float32)

    def take_in(self, chunks: Sequence[HeadChunk]) -> None:
        batch = self._batch_of(chunks, "none", len(self.taps) * self._state_width)
        # Without tokens, a head for an M-RoPE model takes a position on each of four axes.
        positions = batch.pos[: batch.n_tokens] * 3 + [0] * batch.n_tokens
        batch.pos = (ctypes.c_int32 * len(positions))(*positions)
        batch.token = None
        self._run(batch)
        if self._has_a_scorer:
            ends = np.cumsum([len(chunk.tokens) for chunk in chunks])
            self._latest[[chunk.sequence for chunk in chunks]] = self._own_states()[ends - 1]

    def draft(self, anchors: Sequence[Anchor], tokens: int, shortlist: Groups | None = None) -> Sequence[Block]:
        length = self._first_row + (self.max_tokens if self._has_a_scorer else min(tokens, self.max_tokens))
        at_once = self.batch_size // length
        blocks: list[Block] = []
        for first in range(0, len(anchors), at_once):
            rows = self._run_blocks(anchors[first : first + at_once], length, shortlist)
            if first + at_once < len(anchors):
                rows = rows.copy()
            for each in rows.reshape(-1, length, rows.shape[1])[:, self._first_row :]:
                blocks.append(_Lattice(each, self._choices, self._scratch) if self._choices else _Rows(each))
        return blocks

    def _run_blocks(self, anchors: Sequence[Anchor], length: int, shortlist: Groups | None) -> NDArray[np.float32]:
        """A row for each entry: of a lattice if the head makes one, and otherwise of logits."""
        chunks = []
        for sequence, position, token in anchors:
            states = np.broadcast_to(self._latest[sequence], (length, self._state_width))
            # Its first entry lies after that of the latest state.
            chunks.append(HeadChunk(sequence, position + 1, [token, *[self._mask] * (length - 1)], states, True))
        batch = self._batch_of(chunks, "none" if self._choices else "all", self._state_width * self._has_a_scorer)
        self._run(batch, shortlist)
        rows = self._own_states() if self._choices else self._logits()
        for chunk in chunks:
            self.truncate(chunk.sequence, chunk.position)
        return rows[: batch.n_tokens]

    def rehearse(self, hidden: HiddenStates, shortlist: Groups | None = None) -> None:
        # The block comes first, since our kernels take a KV cache over only if its first write is also attended to.
        self.draft([Anchor(0, 0, 0)], self.max_tokens // 2, shortlist)
        self.take_in([HeadChunk(0, 1, [0], hidden, False)])
        self.truncate(0, 0)
