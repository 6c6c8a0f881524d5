"""What all heads have in common: a llama.cpp context beside the target's.

It shares the target's threads and kernels, and so its repacked weights and the layout of its KV cache.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

import numpy as np

from localspec.backend import devices
from localspec.backend.architectures import WITH_MASKED_HEAD_STATES
from localspec.backend.context import FILE_CHECK_SECONDS, Context
from localspec.backend.heads import HeadSpec
from localspec.backend.model import Weights
from localspec.backend.native import FloatRows, get_final_states, get_logits, llama, logged_errors
from localspec.backend.opening import context_parameters, open_context
from localspec.contracts.backend import HiddenStates, Logits
from localspec.contracts.head import Groups, HeadChunk
from localspec.errors import PassError
from localspec.system.interrupts import interrupts_deferred

Scored = Literal["none", "last", "all"]  # which entries get logits. "last" is for the chunks that want them
_FLOAT_TYPES = ("f32", "f16", "bf16")


class HeadContext(ABC):
    has_a_cache = True
    # Where it is 1, llama.cpp keeps an entry at its state's position, and not at its token's.
    first_entry = 0

    def __init__(
        self, spec: HeadSpec, weights: Weights, target: Context, threads: devices.ThreadPool, sequences: int
    ) -> None:
        self.spec = spec
        self.weights = weights
        self.taps: Sequence[int] = spec.taps
        self.context_size = target.context_size
        self.vocabulary_size = weights.vocabulary.size
        self._session = session = target.session
        # Only our quantized products can leave rows out. A head with a map of tokens has a short output already.
        self.takes_a_shortlist = bool(
            session
            and not target.weights.placement.offload
            and spec.output.type_name not in _FLOAT_TYPES
            and spec.output.type_name in map(str.lower, session.library.formats)
            and "d2t" not in spec.header.tensors
        )
        self._max_scored = spec.scored_entries(sequences)
        params = context_parameters(weights.placement, spec.cells(self.context_size, sequences), threads, session)
        params.ctx_other = target.handle
        params.n_seq_max = sequences
        params.n_outputs_max = self._max_scored
        params.kv_unified = True
        self._configure(params)
        self.batch_size: int = params.n_batch
        self.handle = open_context(weights, params, threads)
        self._memory = llama.llama_get_memory(self.handle)
        self._has_masked_states = spec.header.architecture in WITH_MASKED_HEAD_STATES
        llama.llama_set_embeddings_nextn(self.handle, True, self._has_masked_states)
        self._state_width: int = llama.llama_model_n_embd_out(weights.handle)
        self._logit_rows = FloatRows(self._max_scored, self.vocabulary_size)
        self._state_rows = FloatRows(self.batch_size, self._state_width)
        self._batch = llama.llama_batch_init(self.batch_size, 0, 1)

    @abstractmethod
    def _configure(self, params: Any) -> None:
        """Sets what this kind of head needs of its context."""

    @abstractmethod
    def rehearse(self, hidden: HiddenStates, shortlist: Groups | None = None) -> None:
        """Drafts once, and leaves nothing behind. The target's sequence 0 holds a token, and these are its taps."""

    def states_from(self, hidden: HiddenStates) -> HiddenStates:
        return hidden

    def truncate(self, sequence: int, position: int) -> None:
        if self.has_a_cache:
            llama.llama_memory_seq_rm(self._memory, sequence, max(position - self.first_entry, 0), -1)

    def forget(self, sequence: int, position: int) -> None:
        if self.has_a_cache and position > self.first_entry:
            llama.llama_memory_seq_rm(self._memory, sequence, 0, position - self.first_entry)

    def copy(self, source: int, destination: int) -> None:
        if self.has_a_cache:
            llama.llama_memory_seq_cp(self._memory, source, destination, -1, -1)

    def close(self) -> None:
        with interrupts_deferred():
            llama.llama_free(self.handle)
        llama.llama_batch_free(self._batch)

    def _batch_of(self, chunks: Sequence[HeadChunk], scored: Scored, state_width: int) -> Any:
        """The states are left out if their width is 0."""
        # A copy, since llama.cpp would free the original's `embd`.
        batch = type(self._batch).from_buffer_copy(self._batch)
        batch.n_tokens = sum([len(chunk.tokens) for chunk in chunks])
        if batch.n_tokens > self.batch_size:
            raise ValueError(f"a head's batch holds {self.batch_size} entries")
        at = 0
        for sequence, position, tokens, _, wants_logits in chunks:
            for index, token in enumerate(tokens):
                batch.token[at] = token
                batch.pos[at] = position + index - self.first_entry
                batch.n_seq_id[at] = 1
                batch.seq_id[at][0] = sequence
                batch.logits[at] = scored == "all"
                at += 1
            if scored == "last" and wants_logits:
                batch.logits[at - 1] = True
        if state_width:
            states = np.ascontiguousarray(np.concatenate([chunk.states for chunk in chunks]), np.float32)
            if states.shape != (at, state_width):
                raise PassError(f"The head in {self.weights.path} takes states of another width than the model's.")
            batch.embd = ctypes.cast(states.ctypes.data, type(self._batch.embd))
            batch.states = states  # which keeps them alive
        return batch

    def _run(self, batch: Any, shortlist: Groups | None = None, *, encodes: bool = False) -> None:
        self.weights.watch.check(FILE_CHECK_SECONDS)
        session = self._session
        rows = self.vocabulary_size
        with session.shortlisted(rows, shortlist) if session and shortlist is not None else nullcontext():
            status = (llama.llama_encode if encodes else llama.llama_decode)(self.handle, batch)
        failure = session.take_failure() if session else ""
        if failure or status:
            raise PassError(f"The head in {self.weights.path} failed to run ({failure or logged_errors()}).")

    def _logits(self) -> Logits:
        return self._logit_rows.at(get_logits(self.handle))

    def _own_states(self) -> HiddenStates:
        return self._state_rows.at(get_final_states(self.handle))
