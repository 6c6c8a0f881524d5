"""A llama.cpp context that pools each of several token sequences into one vector."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from localspec.backend import devices
from localspec.backend.batch import NativeBatch
from localspec.backend.model import Weights
from localspec.backend.native import llama
from localspec.backend.opening import check_pass, context_parameters, open_context, open_session
from localspec.contracts.backend import Chunk
from localspec.system.interrupts import interrupts_deferred

_MAX_SEQUENCES = 64
# Attention without a cache spans the whole batch, masked or not, so a CPU does best on few inputs at a time.
_PACKED_TOKENS_ON_CPU = 256
_PACKED_TOKENS_ON_GPU = 2048

Tokens = Sequence[int]


class PoolingContext:
    """An input may have up to `max_tokens`, which is `size` or the trained context."""

    def __init__(self, weights: Weights, size: int, threads: devices.ThreadPool) -> None:
        header = weights.header
        self._weights = weights
        self.max_tokens = min(size, weights.trained_context or size)  # a table of positions ends there
        self._session = open_session(weights.placement, threads)
        params = context_parameters(weights.placement, self.max_tokens, threads, self._session)
        params.embeddings = True
        params.kv_unified = True
        params.pooling_type = header.number("pooling_type") or llama.LLAMA_POOLING_TYPE_MEAN
        if header.task == "rerank":
            params.pooling_type = llama.LLAMA_POOLING_TYPE_RANK
        reads_the_last_token = params.pooling_type in (llama.LLAMA_POOLING_TYPE_LAST, llama.LLAMA_POOLING_TYPE_RANK)
        if not (header.is_causal and reads_the_last_token):
            params.n_batch = params.n_ubatch = self.max_tokens
        self._batch_size: int = params.n_batch
        self._max_sequences = 1 if weights.is_recurrent else min(_MAX_SEQUENCES, self._batch_size)
        params.n_seq_max = self._max_sequences
        self._batch = NativeBatch(self._batch_size, 1)
        self._handle = 0
        try:
            self._handle = open_context(weights, params, threads)
        except BaseException:
            self.close()
            raise
        self._memory = llama.llama_get_memory(self._handle)
        if not self._memory:
            self.max_tokens = self._batch_size
        width_of = llama.llama_model_n_cls_out if header.task == "rerank" else llama.llama_model_n_embd_out
        self.width: int = width_of(weights.handle)

    def batches(self, inputs: Iterable[Tokens]) -> Iterator[list[Tokens]]:
        """Runs of inputs, each for one call of `pool`."""
        packed = _PACKED_TOKENS_ON_GPU if self._weights.placement.offload else _PACKED_TOKENS_ON_CPU
        batch: list[Tokens] = []
        length = 0
        for tokens in inputs:
            if batch and (length + len(tokens) > min(packed, self._batch_size) or len(batch) == self._max_sequences):
                yield batch
                batch = []
                length = 0
            batch.append(tokens)
            length += len(tokens)
        if batch:
            yield batch

    def pool(self, batch: Sequence[Tokens]) -> NDArray[np.float32]:
        """A row for each input."""
        if not all(0 < len(tokens) <= self.max_tokens for tokens in batch):
            raise ValueError(f"an input has 1 to {self.max_tokens} tokens")
        try:
            # Only a lone input can take more than one pass.
            for start in range(0, len(batch[0]), self._batch_size):
                self._batch.length = 0
                for sequence, tokens in enumerate(batch):
                    part = tokens[start : start + self._batch_size]
                    self._batch.add(Chunk(sequence, part, len(part)), start)
                self._weights.watch.check()
                status = llama.llama_decode(self._handle, self._batch.native)
                check_pass(self._weights, self._session, status)
            return np.stack([self._vector(sequence) for sequence in range(len(batch))])
        finally:
            for sequence in range(len(batch)) if self._memory else ():
                llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def _vector(self, sequence: int) -> NDArray[np.float32]:
        address = llama.llama_get_embeddings_seq(self._handle, sequence)
        return np.frombuffer(ctypes.string_at(address, 4 * self.width), np.float32)

    def close(self) -> None:
        if self._handle:
            with interrupts_deferred():
                llama.llama_free(self._handle)
        if self._session:
            self._session.close()
        self._batch.close()
        self._handle = 0
        self._session = None
