"""Keeps a head's KV cache in step with the target's, lazily: states wait here until a draft is worth their pass."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from localspec.contracts.backend import HiddenStates, shared_prefix
from localspec.contracts.head import Head, HeadChunk
from localspec.speculation.request_state import RequestState

# A head that has fallen further behind starts again from these. It drafts mostly from the latest tokens anyway.
MAX_WAITING_STATES = 2048


@dataclass
class _Sequence:
    """The head holds the entries from `first` to `end`, and `waiting` has a state for each one after those."""

    tokens: list[int] = field(default_factory=list)  # those whose hidden states have been seen
    first: int = 0
    end: int = 0
    waiting: list[HiddenStates] = field(default_factory=list)
    drafted: int = 0  # the head's own entries, past `end`
    used_at: int = 0


class HeadCache:
    """Where a state is lost, as when a prompt's end changes, zeros stand in for it. That can only cost acceptance."""

    def __init__(self, head: Head) -> None:
        self._head = head
        self._sequences: dict[int, _Sequence] = {}
        self._uses = 0

    def adopt(self, request: RequestState, cached: int) -> None:
        """For a request that has just started or resumed, with that many tokens in the target's cache."""
        own = self._sequences.setdefault(request.sequence, _Sequence())
        wanted = request.tokens[:cached]
        shared = {number: shared_prefix(each.tokens, wanted) for number, each in self._sequences.items()}
        best = max(shared, key=lambda number: (shared[number], number == request.sequence))
        if best != request.sequence:
            source = self._sequences[best]
            self._head.truncate(request.sequence, 0)
            self._head.copy(best, request.sequence)
            own = _Sequence(source.tokens.copy(), source.first, source.end, source.waiting.copy())
            self._sequences[request.sequence] = own
        self._rewind(request.sequence, shared[best])

    def add(self, request: RequestState, start: int, states: HiddenStates) -> None:
        """The states of the request's tokens from `start` on, which the target has just cached."""
        sequence = request.sequence
        own = self._sequences[sequence]
        if start < len(own.tokens):
            self._rewind(sequence, start)
        elif start > len(own.tokens):
            own.tokens = request.tokens[:start]
            self._restart(sequence, start)
        self.drop_draft(sequence)
        if own.end + len(own.waiting) == start:
            own.waiting.append(np.zeros_like(states[0]))
        own.tokens += request.tokens[start : start + len(states)]
        own.waiting.extend(states)
        if len(own.waiting) > 2 * MAX_WAITING_STATES:
            self._restart(sequence, len(own.tokens) + 1 - MAX_WAITING_STATES, own.waiting[-MAX_WAITING_STATES:])

    def waiting(self, request: RequestState) -> int:
        """How many entries the head must take in before it can draft. It is 0 if it has no state to draft from."""
        own = self._sequences.get(request.sequence)
        return len(own.waiting) if own and own.end + len(own.waiting) == len(request.tokens) else 0

    def catch_up(self, request: RequestState, count: int) -> HeadChunk:
        """The next so many waiting entries, which the caller must run."""
        own = self._sequences[request.sequence]
        tokens = request.tokens[own.end : own.end + count]
        chunk = HeadChunk(request.sequence, own.end, tokens, np.array(own.waiting[:count]), count == len(own.waiting))
        own.end += count
        del own.waiting[:count]
        self._uses += 1
        own.used_at = self._uses
        return chunk

    def extend_draft(self, request: RequestState, tokens: list[int], states: HiddenStates) -> HeadChunk:
        own = self._sequences[request.sequence]
        own.drafted += len(tokens)
        return HeadChunk(request.sequence, own.end + own.drafted - len(tokens), tokens, states, True)

    def drop_draft(self, sequence: int) -> None:
        own = self._sequences[sequence]
        if own.drafted:
            self._head.truncate(sequence, own.end)
            own.drafted = 0

    def make_room(self, cells: int, busy: Collection[int]) -> bool:
        """Forgets other sequences, the least recently used first. Shared cells count for each, which is safe."""
        by_age = sorted(self._sequences, key=lambda number: self._sequences[number].used_at)
        others = [number for number in by_age if number not in busy]
        while (
            sum([own.end - own.first + own.drafted for own in self._sequences.values()]) + cells
            > self._head.context_size
        ):
            if not others:
                return False
            own = self._sequences[number := others.pop(0)]
            self._restart(number, own.end, own.waiting)
        return True

    def clear(self) -> None:
        for sequence in self._sequences:
            self._sequences[sequence].tokens = []
            self._restart(sequence, 0)

    def _rewind(self, sequence: int, length: int) -> None:
        """Entry `length` goes too, since its token may be another now. Its state stays if it is still waiting."""
        own = self._sequences[sequence]
        del own.tokens[length:]
        if length < own.first:
            self._restart(sequence, length)
            return
        del own.waiting[max(length + 1 - own.end, 0) :]
        own.end = min(own.end, length)
        own.drafted = 0
        self._head.truncate(sequence, own.end)

    def _restart(self, sequence: int, position: int, waiting: list[HiddenStates] | None = None) -> None:
        own = self._sequences[sequence]
        self._head.truncate(sequence, 0)
        own.first = own.end = position
        own.drafted = 0
        own.waiting = waiting or []
