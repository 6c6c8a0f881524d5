"""Keeps a head's KV cache in step with the target's, lazily: states wait here until a draft is worth their pass."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from localspec.contracts.backend import HiddenStates, shared_prefix
from localspec.contracts.head import MAX_WAITING_STATES, Head, HeadChunk
from localspec.speculation.request_state import RequestState

_MIN_TRIM = 64


@dataclass
class _Sequence:
    """The head holds the entries from `first` to `end`, and `waiting` has a state for each one after those."""

    text: list[int] = field(default_factory=list)  # a request's own list, which only grows
    first: int = 0
    end: int = 0
    waiting: list[HiddenStates] = field(default_factory=list)
    drafted: int = 0  # the head's own entries, past `end`
    used_at: int = 0

    @property
    def length(self) -> int:
        """How many of the text's tokens it has got to."""
        return self.end + len(self.waiting)

    @property
    def size(self) -> int:
        return self.length - self.first


class HeadCache:
    """Where the head never had a state, zeros stand in for it. That can only cost acceptance."""

    def __init__(self, head: Head, max_waiting: int = MAX_WAITING_STATES) -> None:
        self._head = head
        self._max_waiting = max_waiting if head.has_a_cache else 1
        self._sequences: dict[int, _Sequence] = {}
        self._steps = 0

    def add(self, observed: Iterable[tuple[RequestState, int, HiddenStates]]) -> None:
        """Takes a step's states: each request's, from a position on, for the tokens that the target has cached."""
        self._steps += 1
        for request, start, states in observed:
            sequence = request.sequence
            own = self._sequences.setdefault(sequence, _Sequence())
            if own.text is not request.tokens or own.length != start + 1:
                own = self._adopt(request, start, states)
            if own.drafted:
                self._head.truncate(sequence, own.end)
                own.drafted = 0
            own.waiting.extend(states)
            own.used_at = self._steps
            if len(own.waiting) > self._max_waiting:
                self._drop_oldest(sequence, own.size - (self._max_waiting + 1) // 2)
        self._make_room()

    def waiting(self, request: RequestState) -> int | None:
        """How many entries the head must take in before it can draft, or None if it lacks the latest state."""
        own = self._sequences.get(request.sequence)
        is_in_step = own and own.text is request.tokens and own.length == len(request.tokens) and own.size
        return len(own.waiting) if own and is_in_step else None

    def catch_up(self, requests: Iterable[RequestState], min_waiting: int = 1) -> dict[RequestState, HeadChunk]:
        """A batch of their waiting entries, which the caller must run. A chunk that ends them wants logits."""
        chunks = {}
        room = self._head.batch_size
        for request in sorted(requests, key=lambda request: len(self._sequences[request.sequence].waiting)):
            own = self._sequences[request.sequence]
            if room and len(own.waiting) >= min_waiting:
                count = min(len(own.waiting), room)
                tokens = own.text[own.end : own.end + count]
                states = np.array(own.waiting[:count])
                chunks[request] = HeadChunk(request.sequence, own.end, tokens, states, count == len(own.waiting))
                own.end += count
                del own.waiting[:count]
                room -= count
        return chunks

    def extend_draft(self, request: RequestState, token: int, state: HiddenStates) -> HeadChunk:
        own = self._sequences[request.sequence]
        own.drafted += 1
        return HeadChunk(request.sequence, own.end + own.drafted - 1, [token], state, True)

    def clear(self) -> None:
        while self._sequences:
            self._head.truncate(self._sequences.popitem()[0], 0)

    def _adopt(self, request: RequestState, start: int, states: HiddenStates) -> _Sequence:
        """For a request that has started, resumed or gone back. It gets the entries up to `start` from any sequence."""
        sequence = request.sequence
        wanted = request.tokens[: start + 1]
        shared = {
            number: shared_prefix(each.text[: each.length], wanted) if each.first <= start else 0
            for number, each in self._sequences.items()
        }
        best = max(shared, key=lambda number: (shared[number], number == sequence))
        source = self._sequences[best]
        if start and shared[best] >= start:
            if best != sequence:
                self._head.truncate(sequence, 0)
                self._head.copy(best, sequence)
            # Entry `start` stays even if its token is another now, since its state could not be had again.
            waiting = source.waiting[: max(start + 1 - source.end, 0)]
            own = replace(source, text=request.tokens, end=min(source.end, start + 1), waiting=waiting, drafted=0)
            self._head.truncate(sequence, own.end)
        else:
            first = max(start, self._head.first_entry)
            own = _Sequence(request.tokens, first, first)
            self._head.truncate(sequence, 0)
        if own.length == start:
            own.waiting.append(np.zeros_like(states[0]))
        self._sequences[sequence] = own
        return own

    def _make_room(self) -> None:
        """From the least recently used first, and then from the longest. Shared cells count for each, which is safe."""
        sequences = self._sequences
        while (excess := sum([own.size for own in sequences.values()]) - self._head.context_size) > 0:
            held = [number for number, own in sequences.items() if own.size]
            number = min(held, key=lambda number: (sequences[number].used_at, -sequences[number].size))
            self._drop_oldest(number, min(max(excess, _MIN_TRIM), (sequences[number].size + 1) // 2))

    def _drop_oldest(self, sequence: int, count: int) -> None:
        own = self._sequences[sequence]
        own.first += count
        if own.first < own.end:
            self._head.forget(sequence, own.first)
        else:
            del own.waiting[: own.first - own.end]
            own.end = own.first
            own.drafted = 0
            self._head.truncate(sequence, 0)
