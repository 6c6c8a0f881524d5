"""The sequences of the shared KV cache: which request gets which, and whose cells go when they run short."""

from collections.abc import Sequence

from localspec.contracts.backend import KvCache, shared_prefix
from localspec.speculation.request_state import RequestState

# A conversation that would lose more than this share of its cache to a new prompt is copied rather than taken over.
_MAX_LOST_SHARE = 0.25
_MIN_TRIM = 64


class PromptCache:
    """The drafters' caches follow the target's, sequence for sequence."""

    def __init__(self, target: KvCache, draft_caches: Sequence[KvCache], sequences: int) -> None:
        self._target = target
        self._caches = [target, *draft_caches]
        self._sequences = sequences
        self._idle = dict.fromkeys(range(sequences), 0)  # with how many releases there had been at its own
        self._releases = 0

    def take(self, tokens: Sequence[int], text_tokens: Sequence[int]) -> int:
        """An idle sequence, left with as much of the start of `tokens` as any had. Drafters cache the text alone."""
        cached = self._target.cached
        shared = [shared_prefix(cached(sequence), tokens) for sequence in range(self._sequences)]
        best = max(range(self._sequences), key=lambda sequence: (shared[sequence], sequence in self._idle))
        if best in self._idle and shared[best] >= (1 - _MAX_LOST_SHARE) * len(cached(best)):
            chosen = best
        else:
            chosen = self._cheapest_first()[0]
            if shared[best] > shared[chosen]:
                was_copied, *_ = (cache.copy(best, chosen) for cache in self._caches)
                if not was_copied and best in self._idle and 2 * shared[best] > len(tokens):
                    chosen = best
        del self._idle[chosen]
        for cache in self._caches:
            cache.rewind(chosen, tokens if cache is self._target else text_tokens)
        return chosen

    def release(self, sequence: int) -> None:
        self._releases += 1
        self._idle[sequence] = self._releases

    def clear_idle(self) -> None:
        for cache in self._caches:
            for sequence in self._idle:
                cache.rewind(sequence, ())

    def make_room(self, running: Sequence[RequestState], draft_tokens: int) -> None:
        """Trims idle sequences from their ends, until the running requests' tokens and drafts all fit."""
        for cache in self._caches if running and self._idle else ():
            needed = sum([len(each.tokens) + draft_tokens - len(cache.cached(each.sequence)) for each in running])
            max_used = cache.context_size - needed
            if cache.used_cells() > max_used:
                self._trim(cache, max_used)

    def make_room_to_restore(self, sequence: int, cells: int) -> bool:
        """Empties a running sequence and frees that many cells, unless the other running ones leave too few."""
        others = [each for each in range(self._sequences) if each not in self._idle and each != sequence]
        max_used = self._target.context_size - cells
        if self._target.used_cells(others) > max_used:
            return False
        self._target.rewind(sequence, ())
        self._trim(self._target, max_used)
        return True

    def _trim(self, cache: KvCache, max_used: int) -> None:
        running = [sequence for sequence in range(self._sequences) if sequence not in self._idle]
        for sequence in self._cheapest_first():
            # Cells that it shares with a running sequence would not be freed.
            while (excess := cache.used_cells() - max_used) > 0:
                own_cells = cache.used_cells([*running, sequence]) - cache.used_cells(running)
                if not own_cells:
                    break
                tokens = cache.cached(sequence)
                cache.rewind(sequence, tokens[: len(tokens) - min(max(excess, _MIN_TRIM), own_cells) + 1])

    def _cheapest_first(self) -> list[int]:
        """The idle sequences, by length over age. So a long chat outlasts the short requests between its turns."""
        return sorted(self._idle, key=lambda at: len(self._target.cached(at)) / (1 + self._releases - self._idle[at]))
