"""Decides which requests run, in which sequences of the KV cache, and what each step's batch holds."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from localspec.contracts.backend import Backend, KvCache, shared_prefix
from localspec.contracts.images import PlacedBlock
from localspec.data.request import MAX_DRAFT_TOKENS
from localspec.engine.disk_cache import DiskCache
from localspec.engine.prompt_cache import PromptCache
from localspec.speculation.request_state import Batch, RequestState

# A request joins others only if each could then grow by this share of the context, so it is not preempted at once.
_HEADROOM_SHARE = 1 / 64
# While any request is decoding, prefill gets this part of a batch, so that its stream keeps moving.
_PREFILL_PART_BESIDE_DECODE = 4


class Scheduler:
    """First come, first served. It never runs the model: of `target` it uses only the cache and the limits."""

    def __init__(
        self,
        target: Backend,
        draft_caches: Sequence[KvCache],
        parallel: int,
        sequences: int,
        disk_cache: DiskCache | None = None,
    ) -> None:
        self.prompt_cache = PromptCache(target, draft_caches, sequences)
        self.waiting: deque[RequestState] = deque()
        self.running: list[RequestState] = []  # the oldest first
        self._target = target
        self._disk_cache = disk_cache
        self._had_an_image = False  # the last batch
        self._max_running = max(min(parallel, target.batch_size // 2), 1)

    def add(self, request: RequestState) -> None:
        self.waiting.append(request)

    def remove(self, request: RequestState) -> None:
        """Frees a running request's sequence, whose tokens stay cached for as long as there is room."""
        self.running.remove(request)
        self.prompt_cache.release(request.sequence)
        request.last_logits = None

    def schedule(self) -> Batch:
        for request in [request for request in self.running if request.is_cancelled]:
            self.remove(request)
        for request in self.running:
            request.cached = len(self._target.cached(request.sequence))
            if request.save_points and self._disk_cache:
                self._disk_cache.save_if_due(request)
        while self.waiting and (self.waiting[0].is_cancelled or self._may_start(self.waiting[0])):
            request = self.waiting.popleft()
            if not request.is_cancelled:
                self._start(request)
        # The newest is preempted when the cache is full. It keeps its tokens, and prefills again what it loses.
        while (free_cells := self._free_cells()) < 0:
            self.waiting.appendleft(self.running[-1])
            self.remove(self.running[-1])
        self.prompt_cache.make_room(self.running, MAX_DRAFT_TOKENS)
        return self._batch(free_cells)

    def _free_cells(self) -> int:
        """What is left once the running requests' tokens are all cached. Idle sequences give way."""
        cached_cells = self._target.used_cells([request.sequence for request in self.running])
        return self._target.context_size - cached_cells - sum([request.uncached for request in self.running])

    def _may_start(self, request: RequestState) -> bool:
        if not self.running:
            return True
        if len(self.running) >= self._max_running or request.runs_alone or self.running[0].runs_alone:
            return False
        shared_cells = 0
        for other in self.running:
            shared = shared_prefix(other.cells, request.cells)
            # If another is prefilling the same long start, it is quicker to wait and share its cells.
            if shared - other.cached > self._target.batch_size // 4:
                return False
            shared_cells = max(shared_cells, min(shared, other.cached))
        headroom = (len(self.running) + 1) * _HEADROOM_SHARE * self._target.context_size
        return len(request.tokens) - shared_cells + headroom <= self._free_cells()

    def _start(self, request: RequestState) -> None:
        # To repeat, a request must be cut into the same batches each time, its prompt too.
        wanted = ((), ()) if request.runs_alone else (request.cells, request.text_tokens)
        request.sequence = self.prompt_cache.take(*wanted)
        request.cached = len(self._target.cached(request.sequence))
        if self._disk_cache and not request.runs_alone:
            self._disk_cache.start(request, partial(self.prompt_cache.make_room_to_restore, request.sequence))
            request.cached = self._target.rewind(request.sequence, request.cells)
            if request.save_points:
                self._disk_cache.save_if_due(request)
        request.reply.start(request.cached)
        self.running.append(request)

    def _batch(self, free_cells: int) -> Batch:
        """Images have batches of their own, which take turns with those of text."""
        at_images = {request: image for request in self.running if request.images and (image := _image_at(request))}
        at_text = [request for request in self.running if request not in at_images]
        self._had_an_image = bool(at_images) and not (at_text and self._had_an_image)
        if self._had_an_image:
            return self._image_batch(*next(iter(at_images.items())))
        return self._text_batch(at_text, free_cells)

    def _image_batch(self, request: RequestState, image: PlacedBlock) -> Batch:
        length = image.end - request.cached
        if not image.block.needs_one_pass:
            length = min(length, self._target.batch_size)
        return Batch([request], [length], (), 0, 0, image.block)

    def _text_batch(self, requests: list[RequestState], free_cells: int) -> Batch:
        batch_size = self._target.batch_size
        decoding = [request for request in requests if request.uncached == 1]
        prefill_room = batch_size // _PREFILL_PART_BESIDE_DECODE if decoding else batch_size
        chunk_length = max(prefill_room // max(len(requests) - len(decoding), 1), 1)
        lengths = [min(_text_before_a_pause(request), chunk_length) for request in requests]
        draft_room = min(batch_size - sum(lengths), free_cells) // max(len(decoding), 1)
        if self._target.snapshots and len(requests) > 1:
            draft_room = min(draft_room, self._target.snapshots) if len(decoding) == len(requests) else 0
        max_branches = self._target.max_branches if len(requests) == 1 else 0
        return Batch(requests, lengths, decoding, min(draft_room, MAX_DRAFT_TOKENS), max_branches)


def _image_at(request: RequestState) -> PlacedBlock | None:
    return next((image for image in request.images if image.start <= request.cached < image.end), None)


def _text_before_a_pause(request: RequestState) -> int:
    """How many uncached tokens come before the next image or save point."""
    if request.uncached == 1:
        return 1
    pauses = (*(image.start for image in request.images), *request.save_points)
    return min([pause for pause in pauses if pause > request.cached], default=len(request.tokens)) - request.cached
