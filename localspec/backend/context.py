"""A llama.cpp context: the `Backend` that the engine runs on. It refuses any call that llama.cpp would abort on."""

import ctypes
from collections.abc import Collection, Sequence
from typing import Any

from localspec.backend import devices
from localspec.backend.batch import NativeBatch
from localspec.backend.branches import Branches, lanes_of
from localspec.backend.cells import Cells
from localspec.backend.checkpoints import Checkpoints
from localspec.backend.header import not_a_text_generator
from localspec.backend.model import Weights
from localspec.backend.native import FloatRows, get_logits, ggml, llama, logged_errors
from localspec.backend.placement import Placement, kernel_library
from localspec.backend.taps import Taps
from localspec.contracts.backend import Chunk, ChunkResult, shared_prefix
from localspec.data.request import MAX_DRAFT_TOKENS
from localspec.errors import ModelError, PassError
from localspec.kernels.library import Session
from localspec.system.interrupts import interrupts_deferred

# The most tokens in one pass, which bounds the wait for a cancel. Our kernels gain nothing from more.
_BATCH_ON_OUR_KERNELS = 128
_BATCH_ON_STOCK = 512
_MAX_BRANCHES = 8
_FILE_CHECK_SECONDS = 0.5


def batch_size(placement: Placement, context_size: int) -> int:
    return min(context_size, _BATCH_ON_OUR_KERNELS if placement.isa and not placement.offload else _BATCH_ON_STOCK)


class Context:
    """`sequences` share one KV cache of `size` cells, so that any mix of them takes one pass over the weights."""

    def __init__(
        self, weights: Weights, size: int, threads: devices.ThreadPool, sequences: int = 1, cache_type: str = "f16"
    ) -> None:
        placement = weights.placement
        self.weights = weights
        self.is_a_draft = False  # whose logits may be wrong without harm
        self.context_size = size
        self.vocabulary_size = weights.vocabulary.size
        self.batch_size = batch_size(placement, size)
        self._max_rows = min(self.batch_size, sequences * (MAX_DRAFT_TOKENS + 1))
        # Our attention takes a tree in its one pass over the cache. llama.cpp wants a row for each sequence.
        can_branch = placement.isa and not placement.offload and not weights.is_recurrent
        self.max_branches = min(_MAX_BRANCHES, max(self._max_rows - sequences, 0)) if can_branch else 0
        self._cells = Cells(sequences)
        self._uncommitted: dict[int, tuple[Chunk, list[int]]] = {}  # the last pass's drafts and their lanes
        self._logits = FloatRows(self._max_rows, self.vocabulary_size)
        self._batch = NativeBatch(self.batch_size, self.max_branches)
        self.session: Session | None = None
        self.handle = 0
        try:
            self._open(self._parameters(threads, sequences, cache_type))
        except BaseException:
            self.close()
            raise
        threads.attach_to(self.handle)
        self._taps = Taps(self.handle, weights.header, self.batch_size)
        self._checkpoints = Checkpoints(self.handle) if weights.is_recurrent else None
        branch_ids = range(sequences, sequences + self.max_branches)
        self._branches = Branches(self._memory, branch_ids, bool(weights.sliding_window))

    def _parameters(self, threads: devices.ThreadPool, sequences: int, cache_type: str) -> Any:
        isa = self.weights.placement.isa
        is_offloaded = bool(self.weights.placement.offload)
        params = llama.llama_context_default_params()
        params.n_ctx = self.context_size
        params.n_seq_max = sequences + self.max_branches
        params.kv_unified = bool(isa) or sequences > 1  # a lone sequence on stock kernels runs as in llama-server
        params.n_batch = params.n_ubatch = self.batch_size
        params.n_outputs_max = self._max_rows
        params.n_threads = params.n_threads_batch = threads.size
        params.op_offload = is_offloaded
        params.type_k = params.type_v = ggml.type_ids[cache_type]
        params.no_perf = True
        if isa:
            devices.remove_blas()
            kernel_library().zero_lazily(ggml.backend_cpu_buffer_type())
            self.session = Session(kernel_library(), isa, threads.size, weights_are_mapped=True)
            if is_offloaded:
                self.session.share_with_gpu()
            else:
                params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            params.cb_eval = ctypes.cast(self.session.library.visit, llama.ggml_backend_sched_eval_callback)
            params.cb_eval_user_data = self.session.handle
        return params

    def _open(self, params: Any) -> None:
        path = self.weights.path
        logged_errors()
        with interrupts_deferred():
            self.handle = llama.llama_init_from_model(self.weights.handle, params)
        if not self.handle:
            why = logged_errors()
            way_out = "Use --cache-type f16." if "cache type" in why or "quantized" in why else "Lower --ctx-size."
            raise ModelError(f"No context of {self.context_size:,} tokens can be made for {path} ({why}). {way_out}")
        self._memory = llama.llama_get_memory(self.handle)
        if not self._memory:
            raise not_a_text_generator(path, "an embedding model")

    def left_to_llama_cpp(self) -> list[str]:
        """What our kernels, if they are on, could not take in the passes so far."""
        return self.session.left_to_ggml() if self.session else []

    def matrices_on_our_kernels(self) -> int:
        return self.session.repacked_matrices() if self.session else 0

    def cached(self, sequence: int) -> Sequence[int]:
        return self._cells.tokens[sequence]

    def used_cells(self, sequences: Collection[int] | None = None) -> int:
        return self._cells.used(sequences)

    def copy(self, source: int, destination: int) -> bool:
        if self._checkpoints:
            return False
        self._drop_uncommitted()
        self._truncate(destination, 0)
        llama.llama_memory_seq_cp(self._memory, source, destination, -1, -1)
        self._cells.copy(source, destination)
        return True

    def rewind(self, sequence: int, tokens: Sequence[int]) -> int:
        self._drop_uncommitted()
        length = min(shared_prefix(self._cells.tokens[sequence], tokens), max(len(tokens) - 1, 0))
        return self._truncate(sequence, length)

    def tap(self, layers: Sequence[int]) -> None:
        self._taps.choose(layers)

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        self._drop_uncommitted()
        lanes = [lanes_of(chunk.parents) if chunk.draft else [] for chunk in chunks]
        self._check(chunks, lanes)
        self._batch.length = 0
        for chunk in chunks:
            length = len(self._cells.tokens[chunk.sequence])
            if self._checkpoints:
                self._checkpoints.save_before(chunk, length)
            self._batch.add(chunk, length)
        if lanes[0] and (branches := max(lanes[0])):
            self._branches.fork(chunks[0].sequence, length, branches)
            self._batch.branch(chunks[0], lanes[0], self._branches.ids)
        self._decode()
        for chunk, its_lanes in zip(chunks, lanes, strict=True):
            self._cells.tokens[chunk.sequence] += chunk.tokens
            if chunk.draft:
                self._uncommitted[chunk.sequence] = chunk, its_lanes
        return self._results(chunks)

    def commit(self, sequence: int, path: Sequence[int]) -> None:
        if sequence not in self._uncommitted:
            return
        chunk, lanes = self._uncommitted.pop(sequence)
        cached = self._cells.tokens[sequence]
        start = len(cached)
        if self._checkpoints:
            cached += chunk.draft
            self._truncate(sequence, start + len(path))
            return
        if path and lanes[path[-1]]:
            on_the_trunk = sum(lanes[node] == 0 for node in path)
            self._branches.graft(lanes[path[-1]], start + on_the_trunk, start + len(path))
        elif len(path) < len(lanes):
            llama.llama_memory_seq_rm(self._memory, sequence, start + len(path), -1)
        self._branches.prune(start)
        cached += [chunk.draft[node] for node in path]

    def close(self) -> None:
        if self.handle:
            with interrupts_deferred():
                llama.llama_free(self.handle)
        if self.session:
            self.session.close()
        self._batch.close()
        self.handle = 0
        self.session = None

    def _drop_uncommitted(self) -> None:
        while self._uncommitted:
            self.commit(next(iter(self._uncommitted)), ())

    def _truncate(self, sequence: int, length: int) -> int:
        """Returns the length that is left, which can be less."""
        if self._checkpoints and length < len(self._cells.tokens[sequence]):
            length = self._checkpoints.restore(sequence, length)
        # Cells are removed even when none should be there: an exception can fall between a pass and its record.
        if not (
            self._can_resume_at(sequence, length) and llama.llama_memory_seq_rm(self._memory, sequence, length, -1)
        ):
            length = 0
            llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        if self._checkpoints:
            self._checkpoints.forget(sequence, length)
        self._branches.truncate(sequence, length)
        self._cells.truncate(sequence, length)
        return length

    def _can_resume_at(self, sequence: int, position: int) -> bool:
        """A sliding window's older cells may have been reused, and llama.cpp would not say so."""
        window = 0 if self._checkpoints else self.weights.sliding_window  # a checkpoint holds its own window
        return not window or llama.llama_memory_seq_pos_min(self._memory, sequence) <= max(0, position - window + 1)

    def _check(self, chunks: Sequence[Chunk], lanes: Sequence[Sequence[int]]) -> None:
        width = 0
        rows = 0
        for chunk, its_lanes in zip(chunks, lanes, strict=True):
            width += len(chunk.tokens) + len(chunk.draft)
            rows += chunk.rows + len(chunk.draft)
            if its_lanes and max(its_lanes) > (self.max_branches if len(chunks) == 1 else 0):
                raise ValueError(f"only a lone chunk's draft may branch, and {self.max_branches} times at most")
        if not 0 < width <= self.batch_size:
            raise ValueError(f"a batch holds 1 to {self.batch_size} tokens")
        if rows > self._max_rows:
            raise ValueError(f"a batch gives at most {self._max_rows} rows of logits")

    def _decode(self) -> None:
        """After a failure any cell may be wrong, so the whole cache is emptied."""
        try:
            self.weights.watch.check(_FILE_CHECK_SECONDS)  # reading a file that has shrunk would end the process
            status = llama.llama_decode(self.handle, self._batch.native)
            if not self.is_a_draft:
                self.weights.watch.check()
            if self.session and (failure := self.session.take_failure()):
                raise PassError(f"{self.weights.path} failed to run: {failure}. If this repeats, try --kernel off.")
            if status:
                raise PassError(
                    f"{self.weights.path} failed to run ({logged_errors()}). Lower --ctx-size or --gpu-layers."
                )
        except ModelError:
            for sequence in range(len(self._cells.tokens)):
                self._truncate(sequence, 0)
            raise

    def _results(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        logits = self._logits.at(get_logits(self.handle))  # which waits for a GPU
        hidden = self._taps.read(self._batch.length)
        results = []
        for chunk in chunks:
            rows = chunk.rows + len(chunk.draft)
            results.append(ChunkResult(logits[:rows], None if hidden is None else hidden[: chunk.width]))
            if len(results) < len(chunks):
                logits = logits[rows:]
                hidden = None if hidden is None else hidden[chunk.width :]
        return results
