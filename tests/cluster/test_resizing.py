import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.workers.autoscaling import Autoscaler
from cluster.workers.resizing import check_sizes, plan_resize, usable_targets
from clusterctl.errors import UsageError
from clusterctl.launch.config import make_launch_spec
from llm_engine.spec.errors import StartError
from router.autoscaling import ScalingTargets
from router.stats.recent import PoolLoad, Recent

POOLS = st.fixed_dictionaries({"prefill": st.integers(0, 5), "decode": st.integers(1, 5)})


@settings(derandomize=True, deadline=None)
@given(POOLS, POOLS, st.booleans())
def test_the_steps_reach_the_sizes_and_start_no_worker_that_a_move_could_spare(now, wanted, interchangeable):
    steps = plan_resize(now, wanted, now if interchangeable else dict.fromkeys(now, 0))
    pools = Counter(now)
    pools.update(steps.add + steps.move_to)
    pools.subtract(steps.remove + [{"prefill": "decode", "decode": "prefill"}[role] for role in steps.move_to])
    assert dict(pools) == wanted
    assert not (steps.add and steps.remove) if interchangeable else not steps.move_to


def test_scaling_by_hand_keeps_to_the_planners_bounds():
    targets = ScalingTargets(1.0, None, 2, 4)
    check_sizes({"prefill": 1, "decode": 3}, "auto", targets)
    for decode in (1, 5):
        with pytest.raises(StartError, match="--min-workers is 2 and --max-workers is 4"):
            check_sizes({"prefill": 0, "decode": decode}, "auto", targets)


def test_objectives_size_no_pool_of_an_embedding_model():
    fixed = ScalingTargets(1.0, None, 2, 2)
    assert (usable_targets(fixed, embeds=False), usable_targets(fixed, embeds=True)) == (fixed, None)
    with pytest.raises(StartError, match="an embedding model has one"):
        usable_targets(ScalingTargets(1.0, None, 2, 4), embeds=True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max_workers": 4}, "give an objective such as --ttft-slo"),
        ({"ttft_slo": 1, "min_workers": 3}, "come to 2"),
        ({"tpot_slo": 1, "max_workers": 1}, "come to 2"),
        ({"ttft_slo": 1, "disaggregate": "never", "max_workers": 4}, "--disaggregate never has one"),
        ({"decode_label": "side=far"}, "give --ray-address"),
        *(({"ray_address": text}, "give the head's") for text in ("auto", "local", "ray://head:10001", "head:99999")),
    ],
)
def test_flags_that_contradict_each_other_are_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        make_launch_spec(flags)


def test_a_plan_waits_for_a_steady_cluster_and_one_that_fails_is_only_noted():
    swamped = Recent(9.0, 0.01, 0.01, 0, 0.0, PoolLoad(1, 1.0, 1.0, 0.5, 9.0), PoolLoad(1, 0.1, 0.1, 0.1, 0.0))
    asked, notes = [], []

    async def measure():
        return swamped

    async def scale(*sizes):
        asked.append(sizes)
        raise StartError("there is no memory")

    async def run(seconds):
        for now_s in seconds:
            await scaler.step(now_s)

    pools = SimpleNamespace(steady=False, scale=scale)
    scaler = Autoscaler(ScalingTargets(1.0, None, 2, 3), pools, measure, notes.append)
    asyncio.run(run(range(60)))
    assert asked == []
    pools.steady = True
    asyncio.run(run(range(60, 80)))
    assert asked == [(2, 1)]
    assert "there is no memory" in notes[-1]
