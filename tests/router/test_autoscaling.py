"""These tests run the autoscaling policy and the bottleneck on made-up measurements, and in a closed loop."""

import asyncio
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.goodput.cluster import Layout, run_simulated
from benchmarks.goodput.costs import ZEN_5
from benchmarks.goodput.trials import offer
from benchmarks.planner_simulation import Costs, Simulation, make_load
from clusterctl.bench.results import LatencySlos
from clusterctl.bench.workloads import synthetic
from llm_engine.spec.objectives import Objectives
from router.autoscaling import SETTLE_S, SHRINK_AFTER_S, AutoscalingPolicy, ScalingTargets
from router.dispatch.placement.load import WorkerLoad
from router.dispatch.window import Window
from router.settings import DispatchSettings
from router.stats.meters import Meters
from router.stats.recent import PoolLoad, Recent, find_bottleneck

STEP_S = 0.01


def measured(pools, prefill_work=0.0, decode_work=0.0, **fields):
    """Return what steady work, in whole workers, looks like on pools of these sizes."""
    prefill, decode = pools
    busy, load = min(1, prefill_work / max(1, prefill)), min(0.98, decode_work / decode)
    at_prefill, at_decode = PoolLoad(prefill, busy, 0.95 * busy, 0, 0), PoolLoad(decode, 1, load, 0.1, 0)
    return replace(Recent(0.5, STEP_S / (1 - load), STEP_S, 0, 0, at_prefill, at_decode), **fields)


def follow(pools, measure, seconds, least=2, most=8, tpot_s=0.05, itl_s=None):
    """Apply every plan, and return the sizes after each, by time."""
    policy, changes = AutoscalingPolicy(ScalingTargets(2.0, tpot_s, least, most, itl_s)), {}
    for now_s in range(seconds):
        if plan := policy.decide(now_s, measure(pools, now_s)):
            pools = changes[now_s] = plan.pools["prefill"], plan.pools["decode"]
    return changes


def test_a_spare_worker_is_moved_before_one_is_added():
    assert follow((1, 2), lambda pools, _: measured(pools, 1.3, 0.2), 600) == {SETTLE_S: (2, 1)}
    assert follow((2, 1), lambda pools, _: measured(pools, 0.2, 1.1), 600) == {SETTLE_S: (1, 2)}


def test_workers_are_added_up_to_the_bound():
    assert list(follow((1, 1), lambda pools, _: measured(pools, 9, 0.5), 600, most=4).values()) == [(2, 1), (3, 1)]


def test_idle_workers_go_late_and_only_down_to_the_bound():
    changes = follow((3, 3), lambda pools, _: measured(pools), 1000, least=3)
    assert min(changes) == SHRINK_AFTER_S and [sum(pools) for pools in changes.values()] == [5, 4, 3]


def test_short_bursts_change_nothing():
    assert not follow((2, 2), lambda pools, now_s: measured(pools, 2 * (now_s % 30 < 4), 1), 600)


def test_an_objective_that_no_worker_could_meet_adds_none():
    assert not follow((1, 1), lambda pools, _: measured(pools, 0.2, 0.1, first_token_p90_s=9), 600, tpot_s=STEP_S / 2)


@pytest.mark.parametrize(
    ("tpot_s", "itl_s", "sizes"), [(0.1, None, []), (None, 0.1, [(1, 2)]), (0.1, 0.1, [(1, 2)]), (None, 1.0, [])]
)
def test_slow_gaps_under_a_good_mean_miss_only_the_itl_objective(tpot_s, itl_s, sizes):
    def measure(pools, _):
        recent = measured(pools, 0.5, 0.5)
        return replace(recent, token_gap_slow_s=5.5 * recent.token_gap_mean_s)

    assert list(follow((1, 1), measure, 600, tpot_s=tpot_s, itl_s=itl_s).values()) == sizes


def test_late_first_tokens_grow_a_pool_that_is_often_busy_and_start_one_that_is_empty():
    assert follow((1, 1), lambda pools, _: measured(pools, 0.6, first_token_p90_s=9), 60) == {SETTLE_S: (2, 1)}
    assert follow((0, 1), lambda pools, _: measured(pools, first_token_p90_s=9), 60) == {SETTLE_S: (1, 1)}


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 20), st.integers(1, 20), st.floats(0, 30), st.floats(0, 30), st.integers(0, 10))
def test_under_steady_work_the_pools_come_to_rest_within_the_bounds(prefill, decode, prefill_work, decode_work, slack):
    least, most = prefill + decode - slack, prefill + decode + slack
    changes = follow((prefill, decode), lambda pools, _: measured(pools, prefill_work, decode_work), 1500, least, most)
    assert all(least <= sum(pools) <= most and min(pools) >= 1 for pools in changes.values())
    assert len({(prefill, decode), *changes.values()}) == len(changes) + 1, "it came back to sizes that it had left"


def met_when_the_load_shifts(prefill, planned):
    costs = Costs(decode_1_s=0.06, decode_32_s=0.24, prefill_s=10, copy_s=0.07)
    arrivals = make_load(costs, workers=64, seconds=400, share=0.7, seed=0)
    return Simulation(costs, 64, prefill, planned).run(arrivals)


@pytest.mark.slow
def test_autoscaling_beats_every_fixed_split_of_pools_that_lend_nothing():
    best_fixed = max(met_when_the_load_shifts(prefill, False) for prefill in range(8, 64, 8))
    assert met_when_the_load_shifts(32, True) > best_fixed


@pytest.mark.slow
@pytest.mark.parametrize(("workload", "rate", "first", "last"), [("chat", 22, 3, {1, 2}), ("long-document", 5, 1, {3})])
def test_autoscaling_still_follows_the_load_when_auto_lends_one_pool_to_the_other(workload, rate, first, last):
    requests, scaler = synthetic(workload, 40 * rate), AutoscalingPolicy(ScalingTargets(2.5, None, 4, 4, 0.036))

    async def autoscale(dispatcher):
        while True:
            await asyncio.sleep(1)
            if plan := scaler.decide(asyncio.get_running_loop().time(), dispatcher.recent()):
                for index, worker in enumerate(sorted(dispatcher.registry.ready, key=lambda worker: worker.bit)):
                    role = "prefill" if index < plan.pools["prefill"] else "decode"
                    if role != worker.role:
                        dispatcher.reassign(worker.id, f"{role}-{index}", role)

    async def scenario(cluster):
        scaling = asyncio.create_task(autoscale(cluster.dispatcher))
        slos = {"both": LatencySlos(2500, itl_ms=36)}
        outcome = await offer(lambda index, request: cluster.send(str(index), request), requests, rate, slos)
        scaling.cancel()
        return outcome.met_share("both"), sum(worker.role == "prefill" for worker in cluster.dispatcher.registry.ready)

    settings = DispatchSettings(objectives=Objectives(ttft_s=2.5, itl_s=0.036))
    met_share, prefill = run_simulated(Layout(settings, first, 4 - first), ZEN_5, scenario)
    assert met_share > 0.9 and prefill in last


FULL = PoolLoad(1, 1, 0.1, 1, 0)


@pytest.mark.parametrize(
    ("recent", "part"),
    [
        (measured((1, 1)), None),
        (measured((1, 1), 0.5, 0.5), None),
        (measured((1, 1), 1, 0.5), "prefill"),
        (measured((1, 1), 1, decode=FULL, queued=5), "prefill"),
        (measured((1, 1), 0.2, 0.9), "decode"),
        (measured((1, 1), 0.2, decode=FULL, queued=5), "decode"),
        (measured((1, 1), 0.2, queued=5, store_leased=0.9), "store"),
        (measured((1, 1), prefill=PoolLoad(1, 1, 0.05, 0, 0)), None),  # it decodes one stream
        (measured((1, 1), prefill=PoolLoad(1, 1, 0.6, 1, 0, streaming=0.9), decode=FULL, queued=27), "decode"),
        (measured((1, 1), prefill=PoolLoad(1, 1, 0.6, 1, 3, streaming=0.6), decode=FULL, queued=27), "prefill"),
        (measured((1, 1), prefill=PoolLoad(1, 0.3, 0.3, 0.4, 3)), "prefill"),  # a burst has just come
        (measured((1, 1), prefill=PoolLoad(1, 0.98, 0.3, 0.1, 0.6), decode=PoolLoad(0, 0, 0, 0, 0)), "prefill"),
    ],
)
def test_the_bottleneck(recent, part):
    assert find_bottleneck(recent).part == part


def test_the_window_holds_only_the_last_seconds():
    meters, workers = (
        Meters(),
        [WorkerLoad("prefill", 1, 4, 100), WorkerLoad("decode", 2, 1, 50), WorkerLoad("decode", 4, 4, 100)],
    )
    window = Window(meters, slots=4, blocks=100)
    assert window.read(workers, 0, 0).token_gap_mean_s is None
    for second in range(40):
        late = second >= 20
        meters.stepped("decode", 0.5 if late else 0.1)
        meters.token_gap.add(0.5 if late else 0.1)
        if not late:
            meters.first_token.add(3)
            meters.stepped("prefill", 1)
        window.tick(second)
    recent = window.read(workers, 0, 0)
    assert (recent.first_token_p90_s, recent.token_gap_mean_s) == (None, pytest.approx(0.5))
    assert (recent.prefill.busy, recent.decode) == (0, PoolLoad(2, busy=0.25, load=0.2, full=0.375, backlog_s=0))


def test_the_window_tells_how_much_of_a_pools_load_is_streams():
    window = Window(meters := Meters(), slots=4, blocks=100)
    window.tick(0)
    meters.stepped("prefill", 1.0, prompts_s=0.1, streams_s=0.3)
    window.tick(1)
    assert window.read([WorkerLoad("prefill", 1, 4, 100)], 0, 0).prefill.streaming == 0.75


def test_each_workers_pool_is_as_full_as_its_own_size_says():
    workers = [WorkerLoad("decode", 1, 4, 50, total_blocks=100), WorkerLoad("decode", 2, 4, 500, total_blocks=1000)]
    assert Window(Meters(), slots=4, blocks=100).read(workers, 0, 0).decode.full == 0.5
