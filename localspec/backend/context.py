"""A llama.cpp context: the `Backend` that the engine runs on. It refuses any call that llama.cpp would abort on."""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from localspec.backend import devices, saving
from localspec.backend.batch import PADDING, NativeBatch
from localspec.backend.branches import Branches, lanes_of
from localspec.backend.cells import Cells
from localspec.backend.checkpoints import Checkpoints
from localspec.backend.model import Weights
from localspec.backend.native import FloatRows, get_logits, ggml, llama
from localspec.backend.opening import batch_size, check_pass, context_parameters, open_context, open_session
from localspec.backend.snapshots import snapshot_count
from localspec.backend.taps import Taps
from localspec.backend.windows import SPARE_WINDOWS
from localspec.contracts.backend import Chunk, ChunkResult, Logits, shared_prefix
from localspec.contracts.saving import ImageSpan, SavedSequence
from localspec.data.request import MAX_DRAFT_TOKENS
from localspec.errors import ModelError
from localspec.system.interrupts import interrupts_deferred

if TYPE_CHECKING:
    from localspec.backend.projector import Projector

_MAX_BRANCHES = 8
FILE_CHECK_SECONDS = 0.5


class Context:
    """`sequences` share one KV cache of `size` cells, so that any mix of them takes one pass over the weights."""

    def __init__(
        self,
        weights: Weights,
        size: int,
        threads: devices.ThreadPool,
        sequences: int = 1,
        cache_type: str = "f16",
        *,
        takes_drafts: bool = True,
        projector: "Projector | None" = None,
    ) -> None:
        """`takes_drafts` is off for a draft model, which needs no snapshots and whose logits may be wrong unharmed."""
        placement = weights.placement
        self.weights = weights
        self.takes_drafts = takes_drafts
        self.context_size = size
        self.vocabulary_size = weights.vocabulary.size
        self.batch_size = batch_size(placement, size)
        self.rewinds_once_restored = not (weights.is_recurrent or weights.sliding_window)
        self._projector = projector
        max_width = max(self.batch_size, min(projector.max_cells_in_one_pass, size) if projector else 0)
        self._max_rows = min(self.batch_size, sequences * (MAX_DRAFT_TOKENS + 1))
        # llama.cpp wants a row for each sequence.
        can_branch = takes_drafts and not (weights.is_recurrent or placement.has_short_windows)
        self.max_branches = min(_MAX_BRANCHES, max(self._max_rows - sequences, 0)) if can_branch else 0
        self._cells = Cells(sequences)
        self._uncommitted: dict[int, tuple[Sequence[int], list[int]]] = {}  # the last pass's drafts, and their lanes
        self._logits = FloatRows(self._max_rows, self.vocabulary_size)
        self._batch = NativeBatch(max_width, sequences + self.max_branches)
        self.session = open_session(placement, threads)
        self.handle = 0
        params = context_parameters(placement, size, threads, self.session)
        params.n_batch = params.n_ubatch = max_width
        params.n_seq_max = sequences + self.max_branches
        if placement.has_short_windows:
            params.swa_full = False
            params.n_seq_max += SPARE_WINDOWS
        params.kv_unified = bool(placement.isa) or params.n_seq_max > 1
        params.n_outputs_max = max(self._max_rows, params.n_seq_max)
        params.type_k = params.type_v = ggml.type_ids[cache_type]
        params.n_rs_seq = snapshot_count(weights.header, placement, sequences) if takes_drafts else 0
        try:
            self.handle = open_context(weights, params, threads)
        except BaseException:
            self.close()
            raise
        self.snapshots: int = llama.llama_n_rs_seq(self.handle)
        self._memory = llama.llama_get_memory(self.handle)
        self._taps = Taps(self.handle, weights.header, max_width)
        self._checkpoints = Checkpoints(self.handle, self.session) if weights.is_recurrent else None
        self._has_snapshots = False  # of the last pass
        branch_ids = range(sequences, sequences + self.max_branches)
        self._branches = Branches(self._memory, branch_ids, bool(weights.sliding_window))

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
        if self._checkpoints or self.weights.placement.has_short_windows:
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
        if chunks and chunks[0].image:
            return self._read_image(chunks)
        lanes = [lanes_of(chunk.parents) if chunk.draft else [] for chunk in chunks]
        self._check(chunks, lanes)
        self._batch.length = 0
        width = self._snapshot_width(chunks) if self.snapshots else 0
        self._has_snapshots = width > 0
        for chunk in chunks:
            length = len(self._cells.tokens[chunk.sequence])
            if self._checkpoints:
                self._checkpoints.note_chunk(chunk, length, has_snapshots=self._has_snapshots)
            position = self._cells.position(chunk.sequence, length)
            self._batch.add(chunk, position, width)
        if lanes[0] and (branches := max(lanes[0])):
            self._branches.fork(chunks[0].sequence, position, branches)
            self._batch.branch(chunks[0], lanes[0], self._branches.ids)
        self._decode(self._batch.native)
        for chunk, its_lanes in zip(chunks, lanes, strict=True):
            self._cells.tokens[chunk.sequence] += chunk.tokens
            if draft := [*chunk.draft, *[PADDING] * (width - chunk.width)]:
                self._uncommitted[chunk.sequence] = draft, its_lanes
        return self._results(chunks, width)

    def _read_image(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        (chunk,) = chunks
        block = chunk.image
        assert block
        assert self._projector
        offset = block.cells.index(chunk.tokens[0])
        part = slice(offset, offset + len(chunk.tokens))
        if len(chunk.tokens) > (self._projector.max_cells_in_one_pass or self.batch_size):
            raise ValueError(f"{len(chunk.tokens)} rows of an image do not fit in a batch")
        cached = self._cells.tokens[chunk.sequence]
        first = self._cells.position(chunk.sequence, len(cached) - offset)
        rows = self._projector.rows(block)[part]
        positions = np.ascontiguousarray(self._projector.positions(block, first)[:, part])
        if self._checkpoints:
            self._checkpoints.note_chunk(chunk, len(cached), has_snapshots=False)
        if not offset:
            self._cells.images[chunk.sequence].append(ImageSpan(len(cached), len(block.cells), block.positions))
        llama.llama_set_causal_attn(self.handle, not block.needs_one_pass)
        try:
            self._decode(self._batch.of_rows(chunk.sequence, rows, positions))
        finally:
            llama.llama_set_causal_attn(self.handle, True)
        cached += chunk.tokens
        return self._results(chunks, 0)

    def _snapshot_width(self, chunks: Sequence[Chunk]) -> int:
        """The width that every chunk is padded to so that snapshots can serve, or 0 if they cannot.

        llama.cpp cuts chunks of unequal widths into several passes, and a later one can move a sequence's state away
        from its snapshots.
        """
        width = max([chunk.width for chunk in chunks])
        fits = width * len(chunks) <= min(self.batch_size, self.context_size - self.used_cells())
        are_decoding = len(chunks) == 1 or all(len(chunk.tokens) == 1 for chunk in chunks)
        return width if fits and are_decoding and width <= self.snapshots + 1 else 0

    def commit(self, sequence: int, path: Sequence[int]) -> None:
        if sequence not in self._uncommitted:
            return
        draft, lanes = self._uncommitted.pop(sequence)
        cached = self._cells.tokens[sequence]
        start = self._cells.position(sequence, len(cached))
        if self._checkpoints:
            if self._has_snapshots and llama.llama_memory_seq_rm(self._memory, sequence, start + len(path), -1):
                self._checkpoints.note_rollback(sequence, len(draft) - len(path))
                cached += draft[: len(path)]
            else:
                kept = len(cached) + len(path)
                cached += draft
                self._truncate(sequence, kept)
            return
        if path and lanes[path[-1]]:
            on_the_trunk = sum(lanes[node] == 0 for node in path)
            self._branches.graft(lanes[path[-1]], start + on_the_trunk, start + len(path))
        elif len(path) < len(lanes):
            llama.llama_memory_seq_rm(self._memory, sequence, start + len(path), -1)
        self._branches.prune(start)
        cached += [draft[node] for node in path]

    def save(self, sequence: int) -> SavedSequence | None:
        self._drop_uncommitted()
        try:
            with self._checkpoints.states_written_out(sequence) if self._checkpoints else nullcontext():
                state = saving.state_of(self.handle, self.session, sequence)
        except MemoryError:
            return None
        return state and SavedSequence(self._cells.tokens[sequence].copy(), self._cells.images[sequence].copy(), *state)

    def restore(self, sequence: int, saved: SavedSequence) -> bool:
        self.rewind(sequence, ())
        if not saving.set_state(self.handle, self.session, sequence, saved.state, saved.write_order):
            self._truncate(sequence, 0)
            return False
        self._cells.tokens[sequence] += saved.cells
        self._cells.images[sequence] = saved.images.copy()
        return True

    def fan_out_room(self, prefix_length: int) -> int:
        """How many tokens `fan_out` takes now. It uses only sequences and cells that hold nothing."""
        if self._checkpoints or not prefix_length:
            return 0
        cells = min(self.batch_size, self.context_size - self.used_cells()) - prefix_length
        return max(min(len(self._spare_sequences()), self._max_rows, cells), 0)

    def fan_out(self, prefix: Sequence[int], tokens: Sequence[int]) -> Logits:
        """The logits after the prefix and each token by itself, in one pass. Nothing stays in the cache."""
        self._drop_uncommitted()
        if not 0 < len(tokens) <= self.fan_out_room(len(prefix)):
            raise ValueError(f"there is room for {self.fan_out_room(len(prefix))} tokens after the prefix")
        self._branches.clear()
        sequences = self._spare_sequences()[: len(tokens)]
        self._batch.fan_out(prefix, tokens, sequences)
        try:
            self._decode(self._batch.native)
            return self._logits.at(get_logits(self.handle))[: len(tokens)]
        finally:
            for sequence in sequences:
                llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def _spare_sequences(self) -> list[int]:
        return [*(sequence for sequence, tokens in enumerate(self._cells.tokens) if not tokens), *self._branches.ids]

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
        length = self._cells.outside_images(sequence, length)
        if self._checkpoints and length < len(self._cells.tokens[sequence]):
            length = self._checkpoints.restore(sequence, length)
        position = self._cells.position(sequence, length)
        # Cells are removed even when none should be there: an exception can fall between a pass and its record.
        if not (
            self._can_resume_at(sequence, position) and llama.llama_memory_seq_rm(self._memory, sequence, position, -1)
        ):
            length = position = 0
            llama.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        if self._checkpoints:
            self._checkpoints.forget(sequence, length)
        self._branches.truncate(sequence, position)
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

    def _decode(self, batch: Any) -> None:
        """After a failure any cell may be wrong, so the whole cache is emptied."""
        try:
            self.weights.watch.check(FILE_CHECK_SECONDS)  # reading a file that has shrunk would end the process
            status = llama.llama_decode(self.handle, batch)
            if self.takes_drafts:
                self.weights.watch.check()
            check_pass(self.weights, self.session, status)
        except ModelError:
            for sequence in range(len(self._cells.tokens)):
                self._truncate(sequence, 0)
            raise

    def _results(self, chunks: Sequence[Chunk], padded_width: int) -> list[ChunkResult]:
        logits = self._logits.at(get_logits(self.handle))  # which waits for a GPU
        hidden = self._taps.read(self._batch)
        results = []
        for chunk in chunks:
            rows = chunk.rows + len(chunk.draft)
            results.append(ChunkResult(logits[:rows], None if hidden is None else hidden[: chunk.width]))
            if len(results) < len(chunks):
                logits = logits[rows:]
                hidden = None if hidden is None else hidden[padded_width or chunk.width :]
        return results
