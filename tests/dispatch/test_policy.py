"""The routing policy on made-up workers, whose steps cost 10 ms, and 0.5 ms more for each row or prompt token."""

import random
from itertools import count
from math import inf

import pytest

from llm_engine.spec.chain import TokenChain, short_digest
from llm_engine.spec.costs import StepCosts, WorkerCosts
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.precedence import Precedence
from router.dispatch.kv.speed import TransferSpeed
from router.dispatch.placement.forecast import Demand, StoredPrefix
from router.dispatch.placement.load import QueuedPrompt, Streams, WorkerLoad
from router.dispatch.placement.policy import MAX_LATE_DELAY_S, RoutingPolicy, Wait
from router.dispatch.placement.pools import UsefulShares
from router.dispatch.placement.step_limits import step_limit_s
from router.dispatch.placement.timeline import play
from router.dispatch.prefix_index import PrefixIndex
from router.settings import DispatchSettings

COSTS = StepCosts(0.01, 5e-4, 0.0, 5e-4, 0.0)
STRICT, LOOSE = Objectives(ttft_s=2.0, itl_s=0.03), Objectives(ttft_s=2.0, itl_s=0.1)
SECONDS, SHARES = count(1), UsefulShares(0.95, 0.6, 0.7)


def workers(*roles):
    pool = [WorkerLoad(role, 1 << i, free_slots=256, free_blocks=10_000) for i, role in enumerate(roles)]
    for worker in pool:
        worker.set_costs(WorkerCosts({1: COSTS}))
    return pool


def give(worker, tokens=0, rows=0, limit_s=0.1, ends_s=inf, **precedence):
    worker.requests += 1
    if tokens:
        worker.set_prompt(object(), QueuedPrompt(0, tokens, Precedence(**precedence), "due_s" in precedence))
    if rows:
        worker.set_streams(object(), Streams(rows, 100 * rows, limit_s, ends_s, starts_s=0.0))


def policy_for(pool, **settings):
    policy = RoutingPolicy(DispatchSettings(**settings), 256, 16)
    policy.update(pool, 0.0)
    return policy


def demand_of(tokens=1000, streams=1, **fields):
    return Demand(tokens, streams, tokens // 16 + 1, **{"precedence": Precedence(due_s=100.0), **fields})


def decide(pool, settings=None, **demand):
    return policy_for(pool, **settings or {}).place(pool, demand_of(**demand), 0.0)


def place(pool, settings=None, **demand):
    placement = decide(pool, settings, **demand)
    return placement if isinstance(placement, Wait) else (pool.index(placement.prefill), pool.index(placement.decode))


def test_a_cached_prefix_draws_a_request_until_the_queue_outweighs_it():
    pool, always = workers("prefill", "prefill", "decode"), {"disaggregate": "always"}
    give(pool[1], tokens=500)
    assert place(pool, always, cached={pool[1].bit: 600}) == (1, 2)
    assert place(pool, always, cached={pool[1].bit: 400}) == (0, 2)
    assert place(pool, {"routing": "least-loaded"}, cached={pool[1].bit: 600}) == (0, 2)


def test_a_worker_that_was_measured_faster_is_preferred():
    pool = workers("prefill", "prefill", "decode")
    pool[1].set_costs(WorkerCosts({1: COSTS._replace(token_s=1e-4)}))
    assert place(pool) == (1, 2)


def test_idle_workers_whose_costs_differ_only_by_noise_take_turns():
    pool = workers("decode", "decode")
    pool[1].set_costs(WorkerCosts({1: COSTS._replace(step_s=0.009, token_s=4.8e-4)}))
    assert place(pool) == (0, 0)
    pool[0].last_chosen = 1
    assert place(pool) == (1, 1)


def test_round_robin_ignores_load():
    pool = workers("prefill", "prefill", "decode")
    pool[0].last_chosen = 1
    give(pool[1], tokens=3000)
    assert place(pool, {"routing": "round-robin"}) == (1, 2)


@pytest.mark.parametrize(
    ("streams", "demand", "pair"),
    [
        (4, {"tokens": 30}, (1, 1)),
        (4, {"tokens": 128}, (0, 1)),
        (4, {"tokens": 1560, "stored": [StoredPrefix(1536, 0.01)]}, (1, 1)),
        (4, {"tokens": 1560, "cached": {2: 1536}}, (1, 1)),
        (0, {"tokens": 128}, (1, 1)),
        (0, {"tokens": 1536}, (0, 1)),
        (4, {"tokens": 1536, "obstacle": "the store is down"}, (0, 0)),
    ],
)
def test_beside_a_free_prefill_worker_the_decode_pool_computes_only_what_disturbs_no_stream(streams, demand, pair):
    pool = workers("prefill", "decode")
    give(pool[1], rows=streams)
    assert place(pool, **demand) == pair


@pytest.mark.parametrize(("objectives", "pair"), [(LOOSE, (1, 1)), (Objectives(ttft_s=2.0, itl_s=0.016), (0, 1))])
def test_a_backlog_goes_into_the_decode_workers_steps_only_if_the_objective_leaves_time(objectives, pair):
    pool = workers("prefill", "decode")
    give(pool[0], tokens=1000)
    give(pool[1], rows=4, limit_s=objectives.itl_s)
    assert place(pool, {"objectives": objectives}) == pair


def test_a_prompt_that_can_meet_its_ttft_nowhere_goes_last_and_then_to_the_first_idle_worker():
    pool, given = workers("prefill", "prefill", "decode"), {"objectives": STRICT, "disaggregate": "always"}
    give(pool[0], tokens=4000), give(pool[1], tokens=5000)
    assert place(pool, given) is place(pool, given, is_late=True) is Wait.TURN
    assert place(pool, given, is_late=True, waited_s=61) == (0, 2)  # An objective never makes a request time out.
    pool[1].set_prompt(next(iter(pool[1].prompts)), None)
    assert place(pool, given, tokens=8000) is Wait.TURN
    assert place(pool, given, tokens=8000, is_late=True) == (1, 2)
    policy = policy_for(pool, objectives=Objectives(ttft_s=1000.0))
    assert policy.due_after_s(Objectives(), True) - policy.due_after_s(Objectives(), False) == MAX_LATE_DELAY_S


def test_a_prompt_counts_only_those_that_it_does_not_pass():
    pool, given = workers("decode"), {"objectives": STRICT}
    give(pool[0], tokens=9000, tenant="flood", load=50)
    assert place(pool, given, precedence=Precedence(due_s=2, tenant="flood", load=50)) is Wait.TURN
    assert place(pool, given, precedence=Precedence(-1, 2, tenant="flood", load=50)) == (0, 0)
    assert place(pool, given, precedence=Precedence(due_s=2, tenant="light", load=1)) == (0, 0)


def test_a_stream_goes_to_the_decode_pool_then_stays_with_its_prefill_and_then_waits():
    pool, given = workers("prefill", "decode"), {"objectives": STRICT}
    assert place(pool, given) == (0, 1)
    give(pool[1], rows=39, limit_s=0.03)
    assert place(pool, given) == (0, 0)
    give(pool[0], rows=39, limit_s=0.03)
    assert place(pool, given, tokens=2) is Wait.ROOM


def test_the_default_objectives_keep_no_request_waiting():
    pool = workers("prefill", "decode")
    for worker in pool:
        give(worker, tokens=50_000, rows=200)
    assert place(pool) is Wait.TURN
    placement = decide(pool, is_late=True)
    assert "no worker has time" in placement.reason and placement.min_slice == 40


def test_streams_that_will_have_ended_leave_their_time_to_a_new_one():
    pool, given = workers("prefill", "decode"), {"objectives": STRICT, "disaggregate": "always"}
    give(pool[1], rows=39, limit_s=0.03, ends_s=0.3)
    assert place(pool, given, tokens=1000) == (0, 1)
    assert place(pool, given, tokens=100) is Wait.ROOM


def test_a_hand_off_does_not_make_the_decode_workers_own_prompts_late():
    for due_s, pair in ((5.0, (0, 1)), (0.9, (0, 0))):
        pool = workers("prefill", "decode")
        give(pool[1], tokens=1500, due_s=due_s)
        assert place(pool, {"objectives": STRICT}, tokens=300) == pair


@pytest.mark.parametrize(
    ("token_s", "output_tokens", "pair"), [(2e-5, 32, (0, 1)), (4e-4, 32, (0, 0)), (4e-4, 128, (0, 1))]
)
def test_a_hand_off_is_a_gap_too(token_s, output_tokens, pair):
    pool = workers("prefill", "decode")
    assert place(pool, {"objectives": STRICT}, load_token_s=token_s, output_tokens=output_tokens) == pair


def test_no_hand_off_goes_through_a_store_that_is_slower_than_the_prefill():
    pool, patient = workers("prefill", "decode"), Objectives(ttft_s=60.0, tpot_s=60.0)
    assert place(pool, {"objectives": patient}, publish_token_s=4e-4) == (0, 1)
    assert place(pool, {"objectives": patient}, publish_token_s=2e-3) == (0, 0)
    assert place(pool, {"objectives": patient, "disaggregate": "always"}, publish_token_s=2e-3) == (0, 1)


@pytest.mark.parametrize("mode", ["auto", "always", "never"])
@pytest.mark.parametrize(
    ("stored", "queued", "loaded"),
    [([(960, 0.2)], 0, 960), ([(960, 2.0)], 0, 0), ([(320, 0.01), (960, 2.0)], 0, 320), ([(960, 2.0)], 4000, 960)],
)
def test_a_stored_prefix_is_loaded_as_far_as_that_is_quicker(mode, stored, queued, loaded):
    pool = workers("prefill", "decode")
    for worker in pool:
        give(worker, tokens=queued)
    placement = decide(pool, {"disaggregate": mode}, stored=[StoredPrefix(*each) for each in stored])
    assert placement.load_tokens == loaded


@pytest.mark.parametrize(("token_s", "loads"), [(1e-4, True), (2e-3, False)])
def test_a_stream_that_moves_takes_its_kv_along_only_if_that_is_quicker(token_s, loads):
    pool = workers("prefill", "decode")
    placement = policy_for(pool).place_resume(pool, demand_of(load_token_s=token_s), 0.0, must_fit=False)
    assert (placement.decode, placement.loads) == (pool[1], loads)


def test_a_store_that_was_slow_is_tried_again_in_time():
    speed = TransferSpeed()
    assert speed.byte_s(0) == 0
    speed.observe(10**8, 10.0, now_s=5)
    assert speed.byte_s(5) == pytest.approx(1e-7, rel=0.01)
    assert speed.byte_s(605) < 1e-10


def test_one_interrupted_transfer_does_not_make_a_store_slow():
    speed = TransferSpeed()
    for seconds, byte_s in ((0.001, 0.0), (0.3, 1e-10), (0.3, 1e-8)):
        speed.observe(10**7, seconds, now_s=0)
        assert byte_s / 2 <= speed.byte_s(0) <= 2 * byte_s


def sharing_two_cores():
    pool = workers("prefill", "decode")
    for worker, other in (pool, pool[::-1]):
        worker.set_costs(WorkerCosts({2: COSTS, 1: COSTS._replace(token_s=1e-3)}, 2, 2))
        worker.neighbours.append(other)
    return pool


def test_workers_that_share_cores_are_predicted_to_slow_each_other():
    pool = sharing_two_cores()
    give(pool[1], rows=2)
    assert place(pool) == (0, 1)
    assert place(pool, objectives=Objectives(ttft_s=0.9)) == (1, 1)


def test_a_long_prompt_on_an_idle_host_is_computed_where_it_decodes():
    pool = sharing_two_cores()
    assert place(pool) == (1, 1) and "idle" in decide(pool).reason
    assert place(pool, cached={pool[0].bit: 960}) == (0, 1)
    assert place(pool, cached={pool[0].bit: 976}, stored=[StoredPrefix(960, 0.01)]) == (1, 1)
    pool[1].set_costs(WorkerCosts({2: COSTS._replace(token_s=7e-4), 1: COSTS._replace(token_s=1e-3)}, 2, 2))
    assert place(pool) == (1, 1)
    assert place(pool, streams=0)[0] == 0
    assert place(pool, {"disaggregate": "always"}) == place(pool, {"routing": "round-robin"}) == (0, 1)
    elsewhere = workers("prefill")
    assert place([*elsewhere, pool[1]]) == (0, 1)


@pytest.mark.parametrize(("tokens", "rows", "pair"), [(100, 0, (0, 0)), (1900, 0, (0, 1)), (100, 1, (0, 1))])
def test_a_stream_does_not_join_a_neighbour_that_has_only_a_long_prompt(tokens, rows, pair):
    pool = sharing_two_cores()
    give(pool[1], tokens=2000, rows=rows)
    assert place(pool, tokens=tokens) == pair
    assert ("long prompt" in decide(pool, tokens=tokens).reason) == (pair == (0, 0))


def test_with_objectives_one_worker_takes_shared_cores_unless_two_pools_do_far_more():
    pool = sharing_two_cores()
    assert place(pool, {"objectives": LOOSE}) == (1, 1)
    pool[1].requests, pool[1].free_slots = 1, 0
    assert place(pool, {"objectives": LOOSE}) == (0, 0)
    policy = policy_for(pool, objectives=STRICT)
    assert shift(pool, policy, 1.0, 0.05) == "dd" and pool[0].is_resting
    assert shift(pool, policy, 1.0, 0.05, UsefulShares(0.95, 0.3, 0.4)) == "pd" and not pool[0].is_resting


def test_always_and_never_follow_only_objectives_that_were_given():
    for mode in ("always", "never"):
        pool = workers("prefill", "decode")
        assert decide(pool, {"disaggregate": mode}, tokens=50_000).streams.limit_s == inf
        assert decide(pool, {"disaggregate": mode, "objectives": STRICT}).streams.limit_s < 0.03
        assert decide(pool, {"disaggregate": mode}, objectives=STRICT).streams.limit_s < 0.03


@pytest.mark.parametrize(("tpot_s", "least_s"), [(0.001, 0.1), (0.012, 0.02)])
def test_a_requests_own_objective_cannot_take_a_worker_from_the_others(tpot_s, least_s):
    assert decide(workers("decode"), objectives=Objectives(tpot_s=tpot_s)).streams.limit_s > least_s


def test_a_noisy_host_gives_up_no_objective_that_its_usual_steps_meet():
    pool = workers("decode")
    pool[0].set_costs(WorkerCosts({1: COSTS}, slowdown=2.0))
    assert decide(pool, {"objectives": Objectives(itl_s=0.018)}).streams.limit_s < 0.018


def test_the_limit_on_steps_leaves_room_for_noise_and_for_the_hand_off():
    assert step_limit_s(Objectives(), 32, 1.2, 0.01) == inf
    assert step_limit_s(STRICT, 32, 1.5, None) == pytest.approx(0.02, rel=0.03)
    assert step_limit_s(Objectives(tpot_s=0.03), 32, 1.5, None) == pytest.approx(0.03, rel=0.03)
    limit_s = step_limit_s(STRICT, 32, 1.0, 0.01)
    assert (0.01 + 2 * limit_s + 2 * limit_s) / 3 == pytest.approx(0.03, rel=0.03)  # the three slowest of 31 gaps


def test_default_objectives_follow_the_costs_but_not_their_noise():
    pool = workers("prefill", "decode")
    policy = policy_for(pool, objectives=Objectives(ttft_s=3.0))
    for scale, itl_s in ((1, 0.11), (1.3, 0.11), (2, 0.21), (0.01, 0.05)):
        for worker in pool:
            worker.set_costs(WorkerCosts({1: StepCosts(*(scale * cost for cost in COSTS))}))
        policy.update(pool, 0.0)
        assert policy.objectives == Objectives(ttft_s=3.0, itl_s=itl_s)
    assert policy_for(workers("decode")).objectives.ttft_s == 5.2


def shift(pool, policy, prompts_s, streams_s, shares=SHARES):
    for _ in range(150):
        policy.balance.observe_request(shares)
        policy.balance.observe_step(pool[0], prompts_s, streams_s)
        policy.update(pool, next(SECONDS))
    return "".join(worker.works_as[0] for worker in pool)


def test_the_pools_shift_with_the_work_and_return_at_rest():
    pool = workers(*["prefill"] * 4, *["decode"] * 4)
    policy = policy_for(pool)
    assert [shift(pool, policy, *work) for work in ((6.0, 0.4), (2.6, 2.2), (0.5, 1.0))] == [
        "pppppppd",
        "pppddddd",
        "ppppdddd",
    ]


@pytest.mark.parametrize(("requests", "prefill_workers"), [(5, 4), (50, 7)])
def test_one_busy_second_shifts_the_pools_if_it_had_many_requests(requests, prefill_workers):
    pool = workers(*["prefill"] * 4, *["decode"] * 4)
    policy = policy_for(pool)
    policy.update(pool, 100.0)
    for _ in range(requests):
        policy.balance.observe_request(SHARES)
    policy.balance.observe_step(pool[0], 3.5, 0.2)
    policy.update(pool, 101.0)
    assert sum(worker.works_as == "prefill" for worker in pool) == prefill_workers


def test_a_late_request_holds_room_in_the_decode_pool_only_while_its_stream_should_last():
    pool = workers("prefill", "decode")
    placement = decide(pool, {"objectives": STRICT, "disaggregate": "always"}, tokens=8000, is_late=True)
    assert not placement.prompt.is_timely and placement.streams.lasts_s < 128 * STRICT.itl_s


def test_two_workers_are_colocated_if_one_cannot_hold_the_streams():
    pool = workers("prefill", "decode")
    policy = policy_for(pool)
    assert [shift(pool, policy, *work) for work in ((1.0, 0.2), (0.4, 0.9))] == ["pd", "dd"]
    assert "pool is empty" not in policy.place(pool, demand_of(), 0.0).reason


def test_no_prefill_is_spent_while_no_worker_has_room_for_its_stream():
    pool = workers("prefill", "decode")
    pool[1].requests, pool[1].free_blocks = 1, 10
    assert place(pool, {"disaggregate": "always"}) is Wait.ROOM
    assert place(pool, {"disaggregate": "always"}, tokens=100) == (0, 1)
    assert place(pool) == (0, 0)
    pool[0].requests, pool[0].free_slots = 1, 0
    assert place(pool) is Wait.ROOM


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_one_pool_does_both_jobs_while_the_other_is_empty(role):
    assert place(workers(role), {"disaggregate": "always"}) == (0, 0)


@pytest.mark.parametrize("seed", range(30))
def test_a_predicted_first_token_matches_a_count_of_the_steps(seed):
    chance, [worker] = random.Random(seed), workers("decode")
    lives = [(chance.randint(1, 8), chance.choice([0.0, chance.random()]), 1 + 2 * chance.random()) for _ in range(4)]
    for rows, starts_s, ends_s in lives:
        worker.set_streams(object(), Streams(rows, 0, 0.03, ends_s - starts_s, starts_s, 0.0 if starts_s else None))
    left = tokens = chance.randint(500, 5000)
    now_s = 0.0
    while left > 0:
        rows = sum(rows for rows, starts_s, ends_s in lives if starts_s <= now_s < ends_s)
        step = min(left, (0.03 - COSTS.decode_s(rows, 0)) / COSTS.token_s if rows else 256)
        now_s += COSTS.decode_s(rows, 0) + step * COSTS.token_s
        left -= step
    predicted_s = play(worker, COSTS, range(1, 256), 0.0, QueuedPrompt(0, tokens, Precedence()), None).first_token_s
    assert predicted_s == pytest.approx(now_s, abs=COSTS.step_s + COSTS.prompt_s(0, 256))  # within one whole step


@pytest.mark.parametrize("seed", range(20))
def test_the_index_matches_a_brute_force_search_and_keeps_nothing_evicted(seed):
    chance, index = random.Random(seed), PrefixIndex(16)
    chain = TokenChain(list(range(160)))
    digests = [short_digest(chain.digest(end)) for end in range(16, 161, 16)]
    held = {1 << i: {digest for digest in digests if chance.random() < 0.85} for i in range(70)}
    for bit, own in held.items():
        index.update(bit, digests, [])
        index.update(bit, [], set(digests) - own)
    runs = {bit: 16 * next((i for i, d in enumerate(digests) if d not in own), 10) for bit, own in held.items()}
    assert index.match(chain, 170) == {bit: run for bit, run in runs.items() if run}
    for bit in held:
        index.forget(bit)
    assert len(index) == 0


def test_a_workers_limits_are_always_the_least_of_its_streams():
    worker, rng = WorkerLoad("decode", 1, 8, 100), random.Random(0)
    for _ in range(500):
        streams = Streams(1, rng.randrange(99), rng.choice([0.1, 0.2, 0.3, inf]), leeway_s=rng.choice([0, 0.15]))
        worker.set_streams(rng.randrange(4), rng.choice([streams, None]))
        held = worker.streams.values()
        assert worker.limit_s == min((each.limit_s for each in held), default=inf)
        assert worker.peak_s == min((each.limit_s + each.leeway_s for each in held), default=inf)
        assert worker.is_busy == bool(held)
