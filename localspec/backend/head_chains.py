"""The heads that draft a token in each pass: MTP, the Gemma 4 assistant and EAGLE-3."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from localspec.backend.head_context import HeadContext, Scored
from localspec.backend.native import llama
from localspec.contracts.backend import ChunkResult, HiddenStates
from localspec.contracts.head import Groups, HeadChunk
from localspec.data.request import MAX_DRAFT_TOKENS


class ChainContext(HeadContext):
    """As it stands, an MTP head of one block."""

    max_tokens = MAX_DRAFT_TOKENS

    def _configure(self, params: Any) -> None:
        params.ctx_type = llama.LLAMA_CONTEXT_TYPE_MTP

    def forward(self, chunks: Sequence[HeadChunk], depth: int, shortlist: Groups | None = None) -> list[ChunkResult]:
        return self._score(chunks, shortlist)

    def rehearse(self, hidden: HiddenStates, shortlist: Groups | None = None) -> None:
        self.forward([HeadChunk(0, 1, [0], self.states_from(hidden), True)], 0, shortlist)
        self.truncate(0, 0)

    def _score(
        self, chunks: Sequence[HeadChunk], shortlist: Groups | None, scored: Scored = "last"
    ) -> list[ChunkResult]:
        self._run(self._batch_of(chunks, scored, self._state_width), shortlist)
        logits = self._logits()
        states = self._own_states()
        results = []
        entries = 0
        rows = 0
        for chunk in chunks:
            entries += len(chunk.tokens)
            rows = entries if scored == "all" else rows + chunk.wants_logits
            if chunk.wants_logits:
                end = rows if self._has_masked_states else entries
                results.append(ChunkResult(logits[rows - 1 : rows], states[end - 1 : end]))
            else:
                results.append(ChunkResult(logits[:0]))
        return results


class MtpBlocksContext(ChainContext):
    """An MTP head with a block for each depth. The blocks share cells, and each must write its own part of them."""

    def _configure(self, params: Any) -> None:
        super()._configure(params)
        self.max_tokens = len(self.spec.blocks)
        params.n_batch = params.n_ubatch = max(params.n_batch, self.max_tokens * params.n_seq_max)
        self._drafts: dict[int, list[HeadChunk]] = {}

    def forward(self, chunks: Sequence[HeadChunk], depth: int, shortlist: Groups | None = None) -> list[ChunkResult]:
        if not 0 <= depth < self.max_tokens:
            raise ValueError(f"this head drafts {self.max_tokens} tokens at most")
        if depth:
            chunks = [self._whole_draft(chunk, depth) for chunk in chunks]
        else:
            for block in range(1, self.max_tokens):
                self._start_block(block, chunks)
                self._run(self._batch_of(chunks, "none", self._state_width))
        self._start_block(depth, chunks)
        return self._score(chunks, shortlist)

    def _start_block(self, block: int, chunks: Sequence[HeadChunk]) -> None:
        """Freed cells keep their contents, and the same entries then get them again."""
        llama.llama_set_nextn_layer_offset(self.handle, block)
        for chunk in chunks:
            self.truncate(chunk.sequence, chunk.position)

    def _whole_draft(self, latest: HeadChunk, depth: int) -> HeadChunk:
        draft = [*self._drafts.get(latest.sequence, [])[: depth - 1], latest]
        self._drafts[latest.sequence] = draft
        tokens = [token for chunk in draft for token in chunk.tokens]
        states = np.concatenate([chunk.states for chunk in draft])
        return HeadChunk(latest.sequence, draft[0].position, tokens, states, latest.wants_logits)


class AssistantContext(ChainContext):
    """Gemma 4's attends to the target's KV cache, and drafts every token from the position of the text's last."""

    has_a_cache = False

    def forward(self, chunks: Sequence[HeadChunk], depth: int, shortlist: Groups | None = None) -> list[ChunkResult]:
        latest = [chunk.last_entry for chunk in chunks]
        return self._score([chunk._replace(position=chunk.position - depth) for chunk in latest], shortlist)


class EagleContext(ChainContext):
    first_entry = 1

    def _configure(self, params: Any) -> None:
        params.n_ubatch = self._max_scored

    def states_from(self, hidden: HiddenStates) -> HiddenStates:
        width = len(self.taps) * self.spec.header.number("target_hidden_size")
        states = np.empty((len(hidden), self._state_width), np.float32)
        for start in range(0, len(hidden), self._max_scored):
            part = hidden[start : start + self._max_scored]
            # The encoder has no use for positions, but llama.cpp checks that they follow on from the cache's.
            position = llama.llama_memory_seq_pos_max(self._memory, 0) + 1 + self.first_entry
            batch = self._batch_of([HeadChunk(0, position, [0] * len(part), part, False)], "all", width)
            batch.token = None
            self._run(batch, encodes=True)
            states[start : start + len(part)] = self._own_states()[: len(part)]
        return states

    def forward(self, chunks: Sequence[HeadChunk], depth: int, shortlist: Groups | None = None) -> list[ChunkResult]:
        # Asked for some entries' logits, llama.cpp would give the first entries'. So a pass scores all or none.
        if sum([len(chunk.tokens) for chunk in chunks]) > self._max_scored:
            earlier = [chunk._replace(tokens=chunk.tokens[:-1], states=chunk.states[:-1]) for chunk in chunks]
            self._run(self._batch_of(earlier, "none", self._state_width), shortlist)
            chunks = [chunk.last_entry for chunk in chunks]
        return self._score(chunks, shortlist, "all")
