"""An MTP head's llama.cpp context. It shares the target's threads and kernels, and so its repacked weights."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
from numpy.typing import NDArray

from localspec.backend import devices
from localspec.backend.context import FILE_CHECK_SECONDS, Context
from localspec.backend.heads import HeadSpec
from localspec.backend.model import Weights
from localspec.backend.native import FloatRows, get_final_states, get_logits, llama, logged_errors
from localspec.backend.opening import context_parameters, open_context
from localspec.contracts.backend import ChunkResult, HiddenStates
from localspec.contracts.head import HeadChunk
from localspec.errors import PassError
from localspec.system.interrupts import interrupts_deferred


class HeadContext:
    def __init__(
        self, spec: HeadSpec, weights: Weights, target: Context, threads: devices.ThreadPool, sequences: int
    ) -> None:
        self.weights = weights
        self.taps: Sequence[int] = spec.taps
        self.context_size = target.context_size
        self.batch_size = target.batch_size
        self.vocabulary_size = weights.vocabulary.size
        self._session = target.session
        self.takes_a_shortlist = bool(target.session) and not weights.placement.offload
        params = context_parameters(weights.placement, self.context_size, threads, self._session)
        params.ctx_type = llama.LLAMA_CONTEXT_TYPE_MTP
        params.ctx_other = target.handle
        params.n_seq_max = sequences
        params.n_outputs_max = min(sequences, self.batch_size)
        params.kv_unified = True
        self.handle = open_context(weights, params, threads)
        self._memory = llama.llama_get_memory(self.handle)
        # Unmasked, since some heads' masked states are the batch's first rows, whichever were asked for.
        llama.llama_set_embeddings_nextn(self.handle, True, False)
        width = llama.llama_model_n_embd_out(weights.handle)
        self._logits = FloatRows(params.n_outputs_max, self.vocabulary_size)
        self._own_states = FloatRows(self.batch_size, width)
        self._batch = llama.llama_batch_init(self.batch_size, 0, 1)
        self._states = np.empty((self.batch_size, width), np.float32)
        # A copy, since llama.cpp would free the original's `embd`.
        self._with_states = type(self._batch).from_buffer_copy(self._batch)
        self._with_states.embd = self._states.ctypes.data_as(type(self._batch.embd))

    def states_from(self, hidden: HiddenStates) -> HiddenStates:
        return hidden

    def forward(self, chunks: Sequence[HeadChunk], shortlist: NDArray[np.int32] | None = None) -> list[ChunkResult]:
        batch = self._batch
        length = 0
        for sequence, position, tokens, states, wants_logits in chunks:
            self._states[length : length + len(tokens)] = states
            for index, token in enumerate(tokens):
                batch.token[length] = token
                batch.pos[length] = position + index
                batch.n_seq_id[length] = 1
                batch.seq_id[length][0] = sequence
                batch.logits[length] = wants_logits and index == len(tokens) - 1
                length += 1
        self._decode(length, shortlist)
        logits = self._logits.at(get_logits(self.handle))
        own_states = self._own_states.at(get_final_states(self.handle))
        results = []
        for chunk in chunks:
            own_states = own_states[len(chunk.tokens) - 1 :]
            results.append(ChunkResult(logits[: int(chunk.wants_logits)], own_states[:1]))
            logits = logits[int(chunk.wants_logits) :]
            own_states = own_states[1:]
        return results

    def truncate(self, sequence: int, position: int) -> None:
        llama.llama_memory_seq_rm(self._memory, sequence, position, -1)

    def copy(self, source: int, destination: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, destination, -1, -1)

    def close(self) -> None:
        with interrupts_deferred():
            llama.llama_free(self.handle)
        llama.llama_batch_free(self._batch)

    def _decode(self, length: int, shortlist: NDArray[np.int32] | None) -> None:
        self.weights.watch.check(FILE_CHECK_SECONDS)
        batch = self._with_states
        batch.n_tokens = length
        session = self._session
        with (
            session.shortlisted(self.vocabulary_size, shortlist) if session and shortlist is not None else nullcontext()
        ):
            status = llama.llama_decode(self.handle, batch)
        failure = session.take_failure() if session else ""
        if failure or status:
            raise PassError(f"The head in {self.weights.path} failed to run ({failure or logged_errors()}).")
