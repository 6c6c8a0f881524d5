"""Decides which models may load and which must make room. It only reads; the pool acts on what it returns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

Bytes = Mapping[str, int]  # by device name, or "RAM"
# While sizing, a process is up and works out what its model needs.
State = Literal["sizing", "loading", "ready", "leaving"]


@dataclass(kw_only=True, eq=False)
class Tenant:
    """One stay of a model in memory. Its times are ticks of one counter, which also numbers the requests."""

    name: str
    since: int
    last_used: int
    state: State = "sizing"
    held: Bytes = field(default_factory=dict)
    wanted: Bytes | None = None  # in place of what it holds, while it waits for that
    requests: set[int] = field(default_factory=set)  # those that it is answering

    @property
    def is_idle(self) -> bool:
        return self.state == "ready" and not self.requests


_Tenant = TypeVar("_Tenant", bound=Tenant)


@dataclass
class Arrangement(Generic[_Tenant]):
    granted: list[_Tenant] = field(default_factory=list)
    evicted: list[_Tenant] = field(default_factory=list)
    draining: list[_Tenant] = field(default_factory=list)  # to take no more requests, so that they fall idle


def arrange(tenants: Sequence[_Tenant], capacity: Bytes) -> Arrangement[_Tenant]:
    """First come, first served, but a model may pass one that it does not delay. One that never fits runs alone.

    A place that `capacity` lacks has no limit.
    """
    result: Arrangement[_Tenant] = Arrangement()
    now = {tenant: tenant.held for tenant in tenants}
    # Once those who must leave have left, and the earlier waiters have their room.
    later = {tenant: tenant.held for tenant in tenants if tenant.state != "leaving"}
    is_first = True
    for waiter in sorted((each for each in tenants if each.state == "sizing"), key=lambda each: each.since):
        if waiter.wanted is not None:
            replaced = [each for each in tenants if each.name == waiter.name and each.since < waiter.since]
            victims = _victims(waiter, replaced, later, capacity, may_exceed=is_first)
            if victims is None:
                continue
            for victim in victims:
                del later[victim]
            later[waiter] = waiter.wanted
            is_alone = is_first and all(each.state == "sizing" for each in tenants)
            if not victims and not replaced and (is_alone or _fits(waiter, now, capacity)):
                now[waiter] = waiter.wanted
                result.granted.append(waiter)
            elif all(victim.is_idle for victim in victims):
                result.evicted += victims
            # While a request from before the waiter is still running, others cost it little.
            elif not any(request < waiter.since for victim in victims for request in victim.requests):
                result.draining += victims
        is_first = False
    return result


def _victims(
    waiter: _Tenant, replaced: list[_Tenant], staying: Mapping[_Tenant, Bytes], capacity: Bytes, *, may_exceed: bool
) -> list[_Tenant] | None:
    """The fewest that make room: the idle before the busy, and the least recently used first. None if none do."""

    def is_enough(victims: list[_Tenant]) -> bool:
        return _fits(waiter, {tenant: held for tenant, held in staying.items() if tenant not in victims}, capacity)

    candidates = [tenant for tenant in staying if tenant.state != "sizing"]
    candidates.sort(key=lambda tenant: (not tenant.is_idle, tenant.state == "loading", tenant.last_used))
    if not is_enough(candidates):
        return candidates if may_exceed else None
    victims = candidates
    for spared in reversed(candidates):
        fewer = [victim for victim in victims if victim is not spared]
        if spared not in replaced and is_enough(fewer):
            victims = fewer
    return victims


def _fits(waiter: _Tenant, holdings: Mapping[_Tenant, Bytes], capacity: Bytes) -> bool:
    others = total([held for tenant, held in holdings.items() if tenant is not waiter])
    wanted = waiter.wanted or {}
    return all(others[place] + size <= capacity[place] for place, size in wanted.items() if place in capacity)


def total(holdings: Sequence[Bytes]) -> Counter[str]:
    return sum(map(Counter, holdings), Counter())
