"""The scheduler alone. No model runs: the tests put tokens into the cache themselves."""

from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest

from localspec.contracts.backend import Chunk
from localspec.engine.scheduler import Scheduler
from tests.support.fakes import FakeBackend


@dataclass(eq=False)
class Queued:
    tokens: list[int]
    runs_alone: bool = False
    is_cancelled: bool = False
    cached: int = 0
    reply: Mock = field(default_factory=Mock)
    images = save_points = ()

    def __post_init__(self):
        self.cells = self.text_tokens = self.tokens

    @property
    def uncached(self):
        return len(self.tokens) - self.cached


class Rig:
    def __init__(self, context_size=1000, parallel=4):
        self.cache = FakeBackend(context_size=context_size, batch_size=64, branches=3)
        self.scheduler = Scheduler(self.cache, [], parallel, parallel + 1)

    def add(self, tokens, **fields):
        self.scheduler.add(request := Queued(list(tokens), **fields))
        return request

    def step(self, times=1):
        for _ in range(times):
            batch = self.scheduler.schedule()
            for request, length in zip(batch.requests, batch.lengths, strict=True):
                self.cache.forward([Chunk(request.sequence, request.tokens[request.cached :][:length], 0)])
                request.tokens += [7] * (length == request.uncached)
        return batch


def test_prefill_takes_whole_batches_alone_and_a_quarter_beside_a_stream():
    rig = Rig()
    first = rig.add([1] * 100)
    assert [rig.step().lengths for _ in range(3)] == [[64], [36], [1]]
    rig.add([2] * 100)
    batch = rig.step()
    assert (batch.lengths, batch.decoding, batch.max_draft_tokens) == ([1, 16], [first], 32)


def test_only_a_lone_request_may_branch():
    rig = Rig()
    rig.add([1])
    assert rig.step().max_branches == 3
    rig.add([2])
    assert rig.step().max_branches == 0


def test_requests_start_in_order_up_to_the_limit_and_cancelled_ones_never():
    rig = Rig(parallel=2)
    first, cancelled, second, third = (rig.add([token]) for token in range(4))
    cancelled.is_cancelled = True
    assert rig.step().requests == [first, second]
    first.is_cancelled = True
    assert rig.step().requests == [second, third]


def test_the_newest_is_preempted_from_a_full_cache_and_resumes():
    rig = Rig(context_size=64)
    older = rig.add([1] * 20)
    newer = rig.add([2] * 20)
    assert rig.step(13).requests == [older, newer]
    assert rig.step().requests == [older]
    older.is_cancelled = True
    assert rig.step().requests == [newer]


def test_shared_cells_count_once():
    rig = Rig(context_size=400)
    requests = [rig.add([1] * 300 + [ending]) for ending in range(2, 6)]
    assert rig.step(12).requests == requests
    assert rig.cache.used_cells() < 400 < sum(len(request.tokens) for request in requests)


def test_an_idle_conversation_keeps_the_cells_that_it_shares():
    rig = Rig(context_size=400)
    idle = rig.add([1] * 200 + [2] * 100)
    rig.step(6)
    idle.is_cancelled = True
    rig.add([1] * 200 + [3] * 20)
    rig.step(10)
    assert len(rig.cache.cached(idle.sequence)) == 301
    rig.step(165)
    assert len(rig.cache.cached(idle.sequence)) == 200


@pytest.mark.parametrize("alone_first", [True, False])
def test_a_request_that_runs_alone_starts_afresh_and_spares_other_conversations(alone_first):
    rig = Rig()
    earlier = rig.add([1] * 50)
    rig.step()
    earlier.is_cancelled = True
    order = [rig.add([1] * 50 + [at], runs_alone=alone_first == (at == 2)) for at in (2, 3)]
    for request in order:
        assert rig.step().requests == [request]
        assert request.cached == (0 if request.runs_alone else 50)
        request.is_cancelled = True
    assert rig.cache.cached(earlier.sequence)[:50] == [1] * 50
