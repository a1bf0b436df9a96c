"""Promises 2 to 4 of docs/architecture.md hold under deaths, delays, losses and cancels."""

import asyncio
from collections import Counter

from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.simulation.world import World, run


def test_every_request_ends_once_with_the_right_tokens_and_nothing_stays_held(seeds):
    drafted = accepted = launched_ahead = preempted = 0
    refusals = Counter()
    for seed in seeds:
        world = run(seed, World.traffic)
        endings, counters = world.endings, world.dispatcher.status().counters
        drafted, accepted = drafted + counters.drafted_tokens, accepted + counters.accepted_tokens
        launched_ahead += sum(model.overlap.launches for model in world.models if world.overlaps)
        preempted += counters.preemptions
        refusals += world.retries
        assert endings.total() == 12
        assert set(endings) <= {"answered", "cancelled", "own deadline"}, f"seed {seed}: {endings}"
    assert len(seeds) < 10 or drafted > accepted > 10 * len(seeds), "speculation must have had its part"
    assert len(seeds) < 10 or launched_ahead > len(seeds), "and so must overlapped steps"
    assert len(seeds) < 30 or (preempted and refusals["overloaded"] and refusals["rate_limited"]), "and contention"


def test_a_healthy_cluster_recomputes_nothing_even_while_it_is_drained(seeds):
    async def scenario(world):
        traffic = asyncio.create_task(world.traffic())
        for name in world.names * 2:
            await asyncio.sleep(0.1)
            await world.drain(name)
        await traffic

    for seed in seeds[::3]:
        counters = run(seed, scenario, faults=False, roomy=True).dispatcher.status().counters
        assert (counters.recomputed_tokens, counters.preemptions) == (0, 0), f"seed {seed}"


def test_a_drain_just_after_the_first_tokens_publishes_no_block_before_it_is_copied():
    async def scenario(world):
        request = EngineRequest("samples", [1] * 65, Sampling(max_tokens=5, temperature=1.0), n=3)
        client = asyncio.create_task(world.client(request))
        while not client.done():
            await asyncio.sleep(0.0005)
            for name, worker in list(world.workers.items()):
                if len(worker.node.scheduler.running) > 1:
                    await world.drain(name)
        assert client.result() == "answered"

    for seed in range(10):
        run(seed, scenario, faults=False, roomy=True)


def test_a_seed_decides_everything():
    first, second = (run(5, World.traffic) for _ in range(2))
    assert first.loop.time() == second.loop.time()
    assert first.dispatcher.status() == second.dispatcher.status()


def test_a_background_task_that_raises_is_counted_and_its_store_still_recovers(caplog):
    async def scenario(world):
        store, ledger = next(iter(world.stores.values())), world.dispatcher.context.tiers[0].ledger

        def raise_once(now):
            del ledger.expire
            store.down = True
            raise RuntimeError("the ledger has a bug")

        ledger.expire = raise_once
        await asyncio.sleep(5)
        status = world.dispatcher.status()
        assert status.stores[0].state == "degraded"
        assert "the ledger has a bug" in caplog.text
        store.down, world.task_failures = False, 1  # at rest, the world checks this count and that every store is ready

    run(0, scenario, faults=False)
