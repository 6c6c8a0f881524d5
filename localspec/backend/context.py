"""A llama.cpp context: the `Backend` that rounds run on. It refuses any call that llama.cpp would abort on."""

import ctypes
from collections.abc import Sequence

import numpy as np

from localspec.backend import devices
from localspec.backend.branches import Branches
from localspec.backend.checkpoints import Checkpoints
from localspec.backend.header import not_a_text_generator
from localspec.backend.model import Weights
from localspec.backend.native import ggml, interrupts_deferred, llama, logged_errors
from localspec.backend.placement import Placement, kernel_library
from localspec.data.request import MAX_DRAFT_TOKENS
from localspec.errors import ModelError
from localspec.kernels.library import Session
from localspec.speculation.types import Feed, Logits, shared_prefix

# The most tokens in one evaluation, which bounds the wait for a cancel. Our kernels gain nothing from more.
_BATCH_ON_OUR_KERNELS = 128
_BATCH_ON_STOCK = 512
_MAX_ALTERNATIVES = 8


def batch_size(placement: Placement, context_size: int) -> int:
    return min(context_size, _BATCH_ON_OUR_KERNELS if placement.isa and not placement.offload else _BATCH_ON_STOCK)


class Context:
    """`sequences` share one cache of `size` cells, so that any mix of them takes one pass over the weights."""

    def __init__(
        self, weights: Weights, size: int, threads: devices.ThreadPool, sequences: int = 1, cache_type: str = "f16"
    ) -> None:
        self.weights = weights
        self.context_size = size
        self.vocabulary_size = weights.vocabulary.size
        self._cached: list[list[int]] = [[] for _ in range(sequences)]
        self._handle = self._batch = self._session = None
        isa = weights.placement.isa
        offload = weights.placement.offload
        self.batch_size = batch_size(weights.placement, size)
        self._most_rows = min(self.batch_size, sequences * (MAX_DRAFT_TOKENS + 1))
        self._rows = np.empty((0, self.vocabulary_size), np.float32)
        self._rows_at = 0
        # Our attention takes them in its one pass over the cache. llama.cpp wants room for a token of each sequence.
        can_branch = isa and not offload and not weights.is_recurrent
        self.most_alternatives = min(_MAX_ALTERNATIVES, max(self._most_rows - sequences, 0)) if can_branch else 0

        params = llama.llama_context_default_params()
        params.n_ctx = size
        params.n_seq_max = sequences + self.most_alternatives
        params.kv_unified = bool(isa) or sequences > 1  # a lone sequence on stock kernels runs as in llama-server
        params.n_batch = params.n_ubatch = self.batch_size
        params.n_outputs_max = self._most_rows
        params.n_threads = params.n_threads_batch = threads.size
        params.op_offload = bool(offload)
        params.type_k = params.type_v = ggml.type_ids[cache_type]
        params.no_perf = True
        if isa:
            devices.remove_blas()
            kernel_library().zero_lazily(ggml.backend_cpu_buffer_type())
            self._session = Session(kernel_library(), isa, threads.size, weights_are_mapped=True)
            if offload:
                self._session.share_with_gpu()
            else:
                params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            params.cb_eval = ctypes.cast(self._session.library.visit, llama.ggml_backend_sched_eval_callback)
            params.cb_eval_user_data = self._session.handle
        logged_errors()
        with interrupts_deferred():
            self._handle = llama.llama_init_from_model(weights.handle, params)
        if not self._handle:
            self.close()
            why = logged_errors()
            way_out = "Use --cache-type f16." if "cache type" in why or "quantized" in why else "Lower --ctx-size."
            raise ModelError(f"No context of {size:,} tokens can be made for {weights.path} ({why}). {way_out}")
        self._memory = llama.llama_get_memory(self._handle)
        if not self._memory:
            self.close()
            raise not_a_text_generator(weights.path, "an embedding model")
        self._checkpoints = Checkpoints(self._handle) if weights.is_recurrent else None
        self._branches = Branches(self._memory, range(sequences, params.n_seq_max))
        threads.attach_to(self._handle)
        batch = self._batch = llama.llama_batch_init(self.batch_size, 0, 1 + self.most_alternatives)
        # Each look at a field of the batch would make a new ctypes object.
        self._batch_fields = batch.token, batch.pos, batch.logits, batch.n_seq_id, batch.seq_id[: self.batch_size]

    def left_to_llama_cpp(self) -> list[str]:
        """What our kernels, if they are on, could not take in the evaluations so far."""
        return self._session.left_to_ggml() if self._session else []

    def matrices_on_our_kernels(self) -> int:
        return self._session.repacked_matrices() if self._session else 0

    def held(self, sequence: int) -> Sequence[int]:
        return self._cached[sequence]

    def room(self, sequence: int) -> int:
        return self.context_size - sum(map(len, self._cached)) + len(self._cached[sequence])

    def copy(self, source: int, destination: int) -> bool:
        if self._checkpoints:
            return False
        self.rewind(destination, ())
        llama.llama_memory_seq_cp(self._memory, source, destination, -1, -1)  # the two then share their cells
        self._cached[destination] += self._cached[source]
        return True

    def rewind(self, sequence: int, tokens: Sequence[int]) -> int:
        cached = self._cached[sequence]
        keep = min(shared_prefix(cached, tokens), max(len(tokens) - 1, 0))
        if self._checkpoints and keep < len(cached):
            keep = self._checkpoints.restore(sequence, keep)
        # Cells are removed even when none should be there: Ctrl-C can fall between a decode and its record.
        if not self._can_resume_at(sequence, keep) or not llama.llama_memory_seq_rm(self._memory, sequence, keep, -1):
            keep = 0
            llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        if self._checkpoints:
            self._checkpoints.forget(sequence, keep)
        self._branches.rewind(sequence, keep)
        del cached[keep:]
        return keep

    def evaluate(self, feeds: Sequence[Feed]) -> list[Logits]:
        self._check(feeds)
        assert self._batch is not None
        self._batch.n_tokens = 0
        for feed in feeds:
            if self._checkpoints:
                self._checkpoints.save_before(feed, len(self._cached[feed.sequence]))
            self._batch.n_tokens = self._add(feed, self._batch.n_tokens)
        status = llama.llama_decode(self._handle, self._batch)
        if self._session and (failure := self._session.failure()):
            raise ModelError(f"{self.weights.path} failed to run: {failure}. Try --kernel off.")
        if status:
            for feed in feeds:
                self.rewind(feed.sequence, ())
            raise ModelError(
                f"{self.weights.path} failed to run ({logged_errors()}). Lower --ctx-size or --gpu-layers."
            )
        for feed in feeds:
            self._cached[feed.sequence] += feed.tokens
        return self._logits(feeds)

    def close(self) -> None:
        if self._handle:
            with interrupts_deferred():
                llama.llama_free(self._handle)
        if self._batch:
            llama.llama_batch_free(self._batch)
        if self._session:
            self._session.close()
        self._handle = self._batch = self._session = None

    def _add(self, feed: Feed, first: int) -> int:
        """Writes the feed into the batch from index `first`, and returns where it ends."""
        ids, positions, wanted, sequence_counts, sequence_ids = self._batch_fields
        start = len(self._cached[feed.sequence])
        end = first + len(feed.tokens)
        for at, token in enumerate(feed.tokens, first):
            ids[at] = token
            positions[at] = start + at - first
            wanted[at] = at >= end - feed.rows
            sequence_counts[at] = 1
            sequence_ids[at][0] = feed.sequence
        if feed.alternatives:
            self._branches.grow_from(feed.sequence, start, len(feed.alternatives))
        for branch, (after, token) in zip(self._branches.ids, feed.alternatives, strict=False):
            ids[end] = token
            positions[end] = start + after
            wanted[end] = True
            sequence_counts[end] = 1
            sequence_ids[end][0] = branch
            for at in range(first, first + after):
                sequence_ids[at][sequence_counts[at]] = branch
                sequence_counts[at] += 1
            end += 1
        return end

    def _can_resume_at(self, sequence: int, position: int) -> bool:
        """A sliding window's older cells may have been reused, and llama.cpp would not say so."""
        window = 0 if self._checkpoints else self.weights.sliding_window  # a checkpoint holds its own window
        return not window or llama.llama_memory_seq_pos_min(self._memory, sequence) <= max(0, position - window + 1)

    def _check(self, feeds: Sequence[Feed]) -> None:
        if not 0 < sum(feed.width for feed in feeds) <= self.batch_size:
            raise ValueError(f"a batch holds 1 to {self.batch_size} tokens")
        if sum(feed.rows + len(feed.alternatives) for feed in feeds) > self._most_rows:
            raise ValueError(f"a batch gives at most {self._most_rows} rows of logits")
        if sum(len(feed.alternatives) for feed in feeds) > (self.most_alternatives if len(feeds) == 1 else 0):
            raise ValueError(f"only a lone feed has alternatives, and at most {self.most_alternatives}")

    def _logits(self, feeds: Sequence[Feed]) -> list[Logits]:
        if not any(feed.rows or feed.alternatives for feed in feeds):
            llama.llama_synchronize(self._handle)  # so that a GPU's time is charged to this call
        elif (address := ctypes.addressof((pointer := llama.llama_get_logits(self._handle)).contents)) != self._rows_at:
            # llama.cpp moves its buffer when it grows. Only the rows that it has filled are read.
            self._rows = np.ctypeslib.as_array(pointer, (self._most_rows, self.vocabulary_size))
            self._rows_at = address
        split = []
        first = 0
        for feed in feeds:
            split.append(self._rows[first : first + feed.rows + len(feed.alternatives)])
            first += len(split[-1])
        return split
