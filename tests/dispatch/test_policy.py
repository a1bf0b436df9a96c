import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_engine.spec.chain import TokenChain, short_digest
from router.dispatch.admission import PRIORITY_RANGE_S, queue_order
from router.dispatch.policy import Demand, Rates, RoutingPolicy, WorkerLoad
from router.dispatch.prefix_index import PrefixIndex
from router.settings import DispatchSettings


def workers(*roles):
    return [WorkerLoad(role, 1 << i, free_slots=8, free_blocks=1000) for i, role in enumerate(roles)]


def place(pool, tokens=1000, cached=None, stored=0, obstacle=None, **settings):
    demand = Demand(tokens, 1, tokens // 16 + 1, cached or {}, stored, obstacle)
    placement = RoutingPolicy(DispatchSettings(**settings), 256, 16).place(pool, demand)
    return placement and (pool.index(placement.prefill), pool.index(placement.decode))


def test_a_cached_prefix_draws_a_request_until_the_queue_outweighs_it():
    pool = workers("prefill", "prefill", "decode")
    pool[1].queued_tokens = 500
    assert place(pool, cached={pool[1].bit: 600}) == (1, 2)
    assert place(pool, cached={pool[1].bit: 400}) == (0, 2)
    assert place(pool, cached={pool[1].bit: 600}, routing="least-loaded") == (0, 2)


def test_a_worker_that_was_measured_faster_is_preferred():
    pool = workers("prefill", "prefill", "decode")
    pool[1].rates.observe_step(tokens=256, sequences=1, seconds=0.01)
    assert place(pool) == (1, 2)


def test_round_robin_ignores_load():
    pool = workers("prefill", "prefill", "decode")
    pool[0].last_chosen, pool[1].queued_tokens = 1, 10_000
    assert place(pool, routing="round-robin") == (1, 2)


@pytest.mark.parametrize(
    ("streams", "request_", "pair"),
    [
        (4, {"tokens": 30}, (1, 1)),
        (4, {"tokens": 128}, (0, 1)),
        (4, {"tokens": 1560, "stored": 1536}, (1, 1)),
        (4, {"tokens": 1560, "cached": {2: 1536}}, (1, 1)),
        (0, {"tokens": 128}, (1, 1)),
        (0, {"tokens": 1536}, (0, 1)),
        (4, {"tokens": 1536, "obstacle": "the store is down"}, (1, 1)),
    ],
)
def test_auto_prefills_on_the_decode_worker_only_what_disturbs_no_stream(streams, request_, pair):
    pool = workers("prefill", "decode")
    pool[1].streams, pool[1].rates = streams, Rates(token_s=5e-4, step_s=0.01)
    assert place(pool, **request_) == pair


def test_slow_steps_do_not_make_a_crowded_worker_look_undisturbed():
    pool = workers("prefill", "decode", "decode")
    pool[1].streams, pool[1].rates = 7, Rates(token_s=5e-4, step_s=0.1)
    pool[2].streams, pool[2].rates = 1, Rates(token_s=5e-4, step_s=0.01)
    assert place(pool, tokens=128) == (0, 2)


@pytest.mark.parametrize(
    ("queued", "gap_s", "host", "pair"),
    [
        (3000, 0.01, None, (0, 1)),
        (9000, 0.01, None, (1, 1)),
        (9000, 0.06, None, (0, 1)),
        (0, 0.06, None, (0, 0)),
        (9000, 0.01, "shared", (0, 1)),
        (0, 0.06, "shared", (0, 1)),
    ],
)
def test_auto_gives_an_overloaded_pools_work_to_the_other_unless_they_share_cores(queued, gap_s, host, pair):
    pool = workers("prefill", "decode")
    pool[0].queued_tokens, pool[1].streams, pool[1].rates.gap_s = queued, 4, gap_s
    pool[0].cpu_host = pool[1].cpu_host = host
    assert place(pool, tokens=1536) == pair


def test_only_auto_slices_prompts_and_a_slice_costs_two_lone_steps():
    pool = workers("prefill", "decode")
    for tokens, seconds in ((32, 0.1), *[(1, 0.02)] * 40, (32, 0.1)):
        pool[1].rates.observe_step(tokens, tokens, seconds)
    policies = [RoutingPolicy(DispatchSettings(mode), 256, 16) for mode in ("auto", "always", "never")]
    assert [policy.prompt_slice(pool[1], pool) for policy in policies] == [80, None, None]


def test_no_prefill_is_spent_while_decode_has_no_room():
    pool = workers("prefill", "decode")
    pool[1].requests, pool[1].free_blocks = 1, 10
    assert place(pool) is None
    assert place(pool, tokens=100, disaggregate="always") == (0, 1)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_one_pool_does_both_jobs_while_the_other_is_empty(role):
    assert place(workers(role), disaggregate="always") == (0, 0)


@given(st.integers(-(2**31), 2**31), st.integers(-(2**31), 2**31))
@settings(derandomize=True)
def test_priority_orders_requests_but_starves_none(low, high):
    low, high = sorted((low, high))
    assert queue_order(0, low) <= queue_order(0, high) < queue_order(2 * PRIORITY_RANGE_S + 0.01, low)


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
