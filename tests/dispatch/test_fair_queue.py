"""The rules of fair share, on the pure classes."""

import random
from collections import Counter

import pytest

from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.dispatch.tenants.fair_queue import MAX_PASSED_S, OVERDUE_S, Entry, FairQueue
from router.dispatch.tenants.limits import ClusterLimits
from router.dispatch.tenants.shares import FAR_AHEAD_TOKENS, PRESENT_S, Claim, Holding, Tenants
from router.dispatch.tenants.victims import Room, victims
from router.settings import TenantSettings


class Bench:
    def __init__(self, **weights):
        self.tenants = Tenants(ClusterLimits({name: TenantSettings(weight) for name, weight in weights.items()}))
        self.queue, self.now_s = FairQueue(), 0.0

    def claim(self, tenant, fairness_id="", priority=0, tokens=100):
        self.now_s += 0.001
        request = EngineRequest(
            "", [1] * tokens, Sampling(1), priority=priority, tenant=tenant, fairness_id=fairness_id
        )
        return Claim(self.tenants, request, self.now_s, self.now_s)

    def push(self, *who, is_new=True, **options):
        entry = Entry(self.claim(*who, **options), is_new)
        self.queue.push(entry, self.now_s)
        return entry

    def leave(self, entry):
        self.queue.remove(entry)
        entry.claim.close(self.now_s)

    def serve(self, tokens=100):
        entry = self.queue.heads()[0]
        entry.claim.charge_prompt(tokens)
        self.leave(entry)
        return entry.claim

    def hold(self, count, *who, blocks=1, **options):
        holdings = [Holding(self.claim(*who, **options), self.now_s) for _ in range(count)]
        for holding in holdings:
            holding.claim.hold(holding, blocks)
        return holdings

    def victims(self, entry, blocks=1):
        return list(victims(entry.claim, blocks, self.tenants, Room(16, 1000), lambda _: True))


@pytest.mark.parametrize("seed", range(10))
def test_tenants_that_always_wait_get_work_by_their_weights(seed):
    chance = random.Random(seed)
    weights = {name: chance.choice([0.2, 1, 3]) for name in "abc"}
    bench, done = Bench(**weights), Counter()
    for name in "abc" * 2:
        bench.push(name)
    for _ in range(1000):
        tokens = chance.randint(1, 500)
        name = bench.serve(tokens).tenant.name
        done[name] += tokens / weights[name]
        bench.push(name, str(chance.random()) if name == "a" else "", priority=-9 if name == "b" else 0)
    assert max(done.values()) - min(done.values()) <= 500 / min(weights.values())
    assert len(bench.tenants.get("a", 0).ids.active) == 2


def test_an_idle_tenant_saves_up_nothing_and_work_done_alone_is_no_debt():
    bench = Bench()
    bench.claim("idle").close(0)
    for _ in range(100):
        bench.push("busy")
        bench.serve()
    for name in ["idle"] * 10 + ["busy"] * 10:
        bench.push(name)
    assert Counter(bench.serve().tenant.name for _ in range(10)) == {"idle": 5, "busy": 5}


def test_a_tenant_goes_by_priority_then_by_turns_of_its_ids_then_by_due_time():
    bench = Bench()
    low = bench.push("a", "z", priority=1)
    x1, x2, x3, y1, y2 = (bench.push("a", name) for name in "xxxyy")
    high = bench.push("a", "w", priority=-1)
    x1.claim.due_s += 10
    assert bench.queue.reorder(x1)
    assert [bench.serve() for _ in range(7)] == [each.claim for each in (high, y1, x2, y2, x3, x1, low)]


def test_the_oldest_entry_is_overdue_after_a_minute():
    bench = Bench()
    low, _ = bench.push("a", priority=9), bench.push("a")
    assert [bench.queue.overdue(low.claim.tenant, at_s) for at_s in (OVERDUE_S - 1, OVERDUE_S + 1)] == [None, low]


def test_only_a_lighter_tenant_passes_a_blocked_request_and_only_for_a_while():
    bench = Bench()
    large, small, medium = bench.push("a", tokens=4000), bench.push("b"), bench.push("c", tokens=2000)
    assert (large.lets_pass(small, 1), large.lets_pass(medium, 1)) == (True, False)
    large.passed_at_s = 1
    assert not large.lets_pass(small, 1 + MAX_PASSED_S)


def test_a_light_tenant_is_under_its_share_until_it_has_had_far_more_done():
    bench = Bench()
    flood, light = [bench.push("flood") for _ in range(8)].pop().claim, bench.claim("light", tokens=50)
    tenants = bench.tenants
    assert (tenants.is_under_share(light.tenant), tenants.is_under_share(flood.tenant)) == (True, False)
    light.close(1)
    assert [tenants.lighter_prompt_tokens(flood.tenant, at_s) for at_s in (2, 2 + PRESENT_S)] == [50, None]
    light.charge_prompt(FAR_AHEAD_TOKENS + 1)
    assert not tenants.is_under_share(light.tenant)


def test_a_full_queue_sheds_the_newest_of_the_lowest_priority_of_the_tenant_furthest_over():
    bench = Bench(heavy=3)
    for _ in range(8):
        bench.push("heavy", priority=100)
    _, newest_low, _ = bench.push("a", priority=5), bench.push("a", priority=5), bench.push("a")
    bench.push("a", priority=9, is_new=False)
    assert bench.queue.to_shed(bench.push("b", priority=100)) is newest_low


@pytest.mark.parametrize("seed", range(20))
def test_whoever_is_announced_as_refused_would_be_shed_and_ids_gain_no_room(seed):
    chance, bench = random.Random(seed), Bench(c=2)
    ids = {"a": lambda: str(chance.random()), "b": lambda: chance.choice("xy"), "c": str}
    announced = 0
    for _ in range(300):
        name, priority = chance.choice("aaabc"), chance.choice([0, 0, 0, 1])
        fairness_id, refusal = ids[name](), bench.queue.refusals().get(name)
        entry = bench.push(name, fairness_id, priority)
        if bench.queue.num_new > 12:
            shed = bench.queue.to_shed(entry)
            if refusal and refusal.applies_to(fairness_id, priority):
                announced += 1
                assert shed is entry
            bench.leave(shed)
    assert announced > 100
    assert {name: each.queued.total() for name, each in bench.tenants.active.items()} == {"a": 3, "b": 3, "c": 6}


def test_a_tenant_takes_from_the_furthest_over_its_lowest_priority_and_newest_first():
    bench = Bench(heavy=3)
    bench.hold(9, "heavy")
    low, normal = bench.hold(1, "a", priority=1), bench.hold(5, "a")
    bench.hold(2, "b")
    assert bench.victims(bench.push("b")) == [low[0], normal[4], normal[3]]


def test_nobody_is_preempted_among_equal_shares_or_for_a_priority_of_another_tenant():
    bench = Bench()
    bench.hold(8, "a", priority=100)
    bench.hold(7, "b", priority=-100)
    assert bench.victims(bench.push("b", priority=-100)) == []


def test_blocks_count_where_they_are_the_larger_part():
    bench = Bench()
    large = bench.hold(1, "a", blocks=900)
    bench.hold(4, "b")
    assert bench.victims(bench.push("b"), blocks=200) == large


def test_room_that_was_won_in_turn_is_kept_until_its_tenant_is_far_ahead():
    bench = Bench()
    waiting = bench.push("b")
    won = bench.hold(3, "a")
    assert bench.victims(waiting) == []
    won[0].claim.charge_output(FAR_AHEAD_TOKENS, bench.now_s)
    assert bench.victims(waiting) == [won[2], won[1]]


def test_coming_output_costs_a_turn_but_leaves_no_newcomer_ahead_once_it_is_preempted():
    bench = Bench()
    holdings = bench.hold(8, "flood")
    for holding in holdings:
        holding.claim.hold(holding, 1, coming_tokens=FAR_AHEAD_TOKENS)
    flood, light = bench.push("flood", tokens=1), bench.push("light", tokens=5000)
    assert bench.queue.heads() == [light, flood]
    for holding in holdings:
        holding.claim.release(holding)
    assert not light.claim.tenant.is_far_ahead_of(flood.claim.tenant)


def test_a_tenant_that_is_far_ahead_takes_nothing_from_one_that_waits():
    bench = Bench()
    bench.hold(8, "a")
    bench.push("a")
    greedy = bench.push("b")
    greedy.claim.charge_prompt(FAR_AHEAD_TOKENS + 1)
    assert bench.victims(greedy) == []


def test_within_a_tenant_lower_priorities_give_way_and_then_the_id_that_holds_most():
    bench = Bench()
    bench.hold(2, "a", "z", priority=-1)
    lowest, low, equal = bench.hold(1, "a", priority=9), bench.hold(1, "a", priority=1), bench.hold(3, "a", "x")
    assert bench.victims(bench.push("a", "y")) == [*lowest, *low, equal[2], equal[1]]
