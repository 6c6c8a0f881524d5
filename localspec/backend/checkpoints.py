"""Rewinding for recurrent and hybrid models, whose state cannot be trimmed: it is saved, and put back.

This serves for prompts, and for the drafts that snapshots cannot roll back.
"""

import ctypes
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from localspec.backend.native import llama
from localspec.contracts.backend import Chunk
from localspec.data.request import MAX_DRAFT_TOKENS
from localspec.kernels.library import Session

# Only the recurrent part: a hybrid's attention cache is trimmed as usual.
_FLAGS = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
# Replaying an accepted draft never takes a longer chunk than this, so a longer one is a prompt's.
_MAX_REPLAY = MAX_DRAFT_TOKENS + 2


class _Checkpoint(NamedTuple):
    length: int
    state: Any


class Checkpoints:
    """Two for each sequence: before the latest draft, and shortly before the prompt's end, where the next turn of a
    conversation is likely to differ."""

    def __init__(self, context: int, session: Session | None) -> None:
        self._context = context
        self._session = session
        self._saved: defaultdict[int, dict[str, _Checkpoint]] = defaultdict(dict)
        self._rollbacks: dict[int, int] = {}  # how far each sequence last went back by a snapshot

    def note_rollback(self, sequence: int, tokens: int) -> None:
        self._rollbacks[sequence] = tokens

    def note_chunk(self, chunk: Chunk, length: int, *, has_snapshots: bool) -> None:
        """Saves the state before the chunk, if it may be needed."""
        starts_a_draft = (bool(chunk.draft) and not has_snapshots) or 0 < chunk.speculative <= len(chunk.tokens)
        is_inside_an_image = chunk.image is not None and chunk.tokens[0] != chunk.image.cells[0]
        if length and not is_inside_an_image and (starts_a_draft or len(chunk.tokens) > _MAX_REPLAY):
            self._save(chunk.sequence, length, "draft" if starts_a_draft else "prompt")
        self._rollbacks.pop(chunk.sequence, None)

    def states_written_out(self, sequence: int) -> AbstractContextManager[None]:
        """Within it, llama.cpp can read the sequence's state."""
        return self._session.states_written_out(self._rollbacks.get(sequence, 0)) if self._session else nullcontext()

    def _save(self, sequence: int, length: int, kind: str) -> None:
        saved = self._saved[sequence]
        size = llama.llama_state_seq_get_size_ext(self._context, sequence, _FLAGS)
        earlier = saved.pop(kind, None)
        state = earlier.state if earlier and len(earlier.state) == size else (ctypes.c_uint8 * size)()
        with self.states_written_out(sequence):
            if llama.llama_state_seq_get_data_ext(self._context, state, size, sequence, _FLAGS) == size:
                saved[kind] = _Checkpoint(length, state)

    def restore(self, sequence: int, max_length: int) -> int:
        """Goes back to the latest checkpoint of at most that length, and returns its length, or 0 if there is none."""
        usable = [saved for saved in self._saved[sequence].values() if saved.length <= max_length]
        if not usable:
            return 0
        length, state = max(usable, key=lambda saved: saved.length)
        return length if llama.llama_state_seq_set_data_ext(self._context, state, len(state), sequence, _FLAGS) else 0

    def forget(self, sequence: int, past: int) -> None:
        self._saved[sequence] = {kind: saved for kind, saved in self._saved[sequence].items() if saved.length <= past}
