"""Decides which prompts' KV cache goes to disk, and when reading one back is worth it."""

from collections.abc import Callable

from localspec.contracts.backend import shared_prefix
from localspec.contracts.saving import SavingCache, SequenceStore
from localspec.speculation.request_state import RequestState

_MIN_SAVED_TOKENS = 256
_MIN_RESTORED_TOKENS = 64
# A growing conversation is saved again once it is longer by this share, so all its entries take five times the last.
_MIN_GROWTH = 1 / 4
# The next turn's prompt may differ in how this one opens the reply.
_UNSAVED_TAIL = 16
# Reading a token's cache from disk is taken to cost this share of working it out.
_READING_COST = 1 / 16


class DiskCache:
    def __init__(self, cache: SavingCache, store: SequenceStore) -> None:
        self._cache = cache
        self._store = store

    def start(self, request: RequestState, make_room: Callable[[int], bool]) -> None:
        """May replace the request's sequence by a saved one, which the caller then rewinds. Plans what to save.

        `make_room` empties the sequence and frees that many cells, if it can.
        """
        if request.prompt_length < _MIN_SAVED_TOKENS:
            return
        entries = self._store.entries()
        shared = {name: shared_prefix(cells, request.cells) for name, cells in entries.items()}
        rewinds = self._cache.rewinds_once_restored
        gains = {
            name: length - _READING_COST * len(entries[name])
            for name, length in shared.items()
            if rewinds or length == len(entries[name]) < len(request.cells)
        }
        stored = 0
        for name in sorted(gains, key=gains.__getitem__, reverse=True):
            if gains[name] < _MIN_RESTORED_TOKENS:
                break
            if gains[name] < request.cached + _MIN_RESTORED_TOKENS or self._restore(request, name, make_room):
                stored = shared[name]
                break
        points = [request.prompt_length - _UNSAVED_TAIL]
        if not rewinds:
            # An entry then serves only prompts that hold all of it, so one is made where prompts are likely to part.
            points += [max(shared.values(), default=0), _end_of_the_first_turn(request)]
        min_point = stored + max(_MIN_SAVED_TOKENS, _MIN_GROWTH * stored)
        request.save_points = sorted(
            {_outside_images(request, at) for at in points if min_point <= at <= points[0]} - {0}
        )

    def save_if_due(self, request: RequestState) -> None:
        if request.cached < request.save_points[0]:
            return
        request.save_points = [point for point in request.save_points if point > request.cached]
        if saved := self._cache.save(request.sequence):
            self._store.write(saved)

    def _restore(self, request: RequestState, name: str, make_room: Callable[[int], bool]) -> bool:
        saved = self._store.read(name)
        if not saved or not make_room(len(saved.cells)):
            return False
        request.cached = 0
        if self._cache.restore(request.sequence, saved):
            return True
        self._store.remove(name)
        return False


def _end_of_the_first_turn(request: RequestState) -> int:
    ends = (at + 1 for at in range(request.prompt_length) if request.is_end(request.tokens[at]))
    return next((end for end in ends if end >= _MIN_SAVED_TOKENS), 0)


def _outside_images(request: RequestState, point: int) -> int:
    return next((image.start for image in request.images if image.start < point < image.end), point)
