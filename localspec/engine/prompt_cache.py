"""The sequences of the shared cache: which request gets which, and whose cells go when they run short."""

from collections.abc import Sequence

from localspec.speculation.types import Backend, shared_prefix

# A conversation that would lose more than this share of its cache to a new prompt is copied rather than taken over.
_MAX_LOST_SHARE = 0.25
_MIN_TRIM = 64


class Slots:
    def __init__(self, target: Backend, draft: Backend | None, count: int) -> None:
        self._target = target
        self._backends = [target, *([draft] if draft else [])]
        self._count = count
        self._idle = dict.fromkeys(range(count), 0)  # with how many releases there had been at its own
        self._releases = 0

    def take(self, tokens: Sequence[int]) -> int:
        """An idle sequence that holds as much of the start of `tokens` as any does. The caller rewinds it."""
        held = self._target.held
        shared = [shared_prefix(held(sequence), tokens) for sequence in range(self._count)]
        best = max(range(self._count), key=lambda sequence: (shared[sequence], sequence in self._idle))
        if best in self._idle and shared[best] >= (1 - _MAX_LOST_SHARE) * len(held(best)):
            chosen = best
        else:
            chosen = self._cheapest_first()[0]
            if shared[best] > shared[chosen]:
                was_copied, *_ = (backend.copy(best, chosen) for backend in self._backends)
                if not was_copied and best in self._idle and 2 * shared[best] > len(tokens):
                    chosen = best
        del self._idle[chosen]
        return chosen

    def release(self, sequence: int) -> None:
        self._releases += 1
        self._idle[sequence] = self._releases

    def clear_idle(self) -> None:
        for backend in self._backends:
            for sequence in self._idle:
                backend.rewind(sequence, ())

    def make_room(self, cells: int) -> None:
        """Trims idle sequences from their ends until running ones can have `cells`."""
        for backend in self._backends:
            excess = cells + sum(len(backend.held(sequence)) for sequence in self._idle) - backend.context_size
            for sequence in self._cheapest_first() if excess > 0 else ():
                if excess > 0 and (before := len(held := backend.held(sequence))):
                    excess -= before - backend.rewind(sequence, held[: max(before - max(excess, _MIN_TRIM), 0)])

    def _cheapest_first(self) -> list[int]:
        """The idle sequences, by length over age. So a long chat outlasts the short requests between its turns."""
        return sorted(self._idle, key=lambda at: len(self._target.held(at)) / (1 + self._releases - self._idle[at]))
