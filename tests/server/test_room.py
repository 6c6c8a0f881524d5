"""Who may load and who must leave, without any process."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from localspec.server.room import Tenant, arrange, total

CAPACITY = {"RAM": 10, "GPU": 10}


def resident(name, size, last_used=0, requests=(), place="RAM"):
    return Tenant(name=name, since=0, last_used=last_used, state="ready", held={place: size}, requests=set(requests))


def waiter(name, size, since=10, place="RAM"):
    return Tenant(name=name, since=since, last_used=since, wanted={place: size})


def outcome(*tenants):
    return {kind: [each.name for each in named] for kind, named in vars(arrange(tenants, CAPACITY)).items() if named}


def test_what_fits_is_granted_and_each_place_counts_apart():
    assert outcome(resident("a", 6), waiter("b", 4)) == {"granted": ["b"]}
    assert outcome(resident("a", 9), waiter("b", 9, place="GPU")) == {"granted": ["b"]}
    assert outcome(resident("a", 9), resident("g", 2, 5, place="GPU"), waiter("b", 9, place="GPU")) == {
        "evicted": ["g"]
    }


def test_the_least_recently_used_idle_model_leaves_and_no_more_than_must():
    assert outcome(resident("new", 4, 2), resident("old", 4, 1), waiter("c", 4)) == {"evicted": ["old"]}
    assert outcome(resident("idle", 4, 2), resident("busy", 4, 1, [1]), waiter("c", 4)) == {"evicted": ["idle"]}
    assert outcome(resident("small", 1, 1), resident("large", 8, 2), waiter("c", 8)) == {"evicted": ["large"]}


def test_a_busy_model_takes_requests_until_only_later_ones_hold_up_the_waiter():
    assert outcome(resident("a", 8, requests=[9, 11]), waiter("b", 8)) == {}
    assert outcome(resident("a", 8, requests=[11]), waiter("b", 8)) == {"draining": ["a"]}


def test_a_model_passes_a_waiter_only_if_that_costs_it_nothing():
    busy = resident("a", 5, requests=[1])
    assert outcome(busy, waiter("b", 8), waiter("small", 2, since=11)) == {"granted": ["small"]}
    assert outcome(busy, waiter("b", 8), waiter("larger", 3, since=11)) == {}


def test_a_model_that_never_fits_runs_alone():
    assert outcome(resident("a", 1), waiter("huge", 20)) == {"evicted": ["a"]}
    assert outcome(waiter("huge", 20), waiter("b", 1, since=11)) == {"granted": ["huge"]}


def test_a_model_replaces_its_earlier_self_even_with_room_for_both():
    assert outcome(resident("a", 1), waiter("a", 2)) == {"evicted": ["a"]}


@settings(max_examples=60)
@given(st.lists(st.integers(1, 10), min_size=2, max_size=6), st.randoms(use_true_random=True))
def test_under_endless_demand_the_budget_holds_and_none_starves(sizes, random):
    """Each tick, every model is asked again. A load, a request and an exit take from one to three ticks."""
    clock = itertools.count()
    tenants = []
    ends = {}
    asked_at = dict.fromkeys(range(len(sizes)), 0)
    for tick in range(200):
        for name in random.sample(list(asked_at), len(sizes)):
            if not any(each.name == name and each.state != "leaving" for each in tenants):
                tenants.append(waiter(name, sizes[name], next(clock)))
        plan = arrange(tenants, CAPACITY)
        assert all(each.is_idle for each in plan.evicted)
        for each in plan.granted:
            each.state, each.held, each.wanted = "loading", each.wanted, None
        for each in plan.evicted:
            each.state = "leaving"
        ends |= {each: tick + random.randint(1, 3) for each in (*plan.granted, *plan.evicted)}
        assert total([each.held for each in tenants])["RAM"] <= CAPACITY["RAM"]
        tenants = [each for each in tenants if each.state != "leaving" or ends[each] > tick]
        for each in tenants:
            each.requests = {request for request in each.requests if ends[request] > tick}
            has_loaded = each.state == "loading" and ends[each] <= tick
            if has_loaded or (each.state == "ready" and each not in plan.draining):
                each.state, each.last_used = "ready", next(clock)
                each.requests.add(each.last_used)
                ends[each.last_used] = tick + random.randint(1, 3)
                asked_at[each.name] = tick
        assert tick - min(asked_at.values()) <= 14 * len(sizes)
