"""Promises 2 to 4 of the design, under deaths, delays, losses and cancels."""

import asyncio
from collections import Counter

from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.simulation.world import POISON, World


def run(seed, story, **options):
    try:
        return World(seed, **options).run(story)
    except BaseException as error:
        error.add_note(f"the seed was {seed}; run it again with --seeds {seed}:{seed + 1}")
        raise


def test_every_request_ends_once_with_the_right_tokens_and_nothing_stays_held(seeds):
    for seed in seeds:
        endings = run(seed, World.traffic).endings
        assert endings.total() == 12
        assert set(endings) <= {"answered", "cancelled", "own deadline"}, f"seed {seed}: {endings}"


def test_a_healthy_cluster_recomputes_nothing_even_while_it_is_drained(seeds):
    async def story(world):
        traffic = asyncio.create_task(world.traffic())
        for name in world.names * 2:
            await asyncio.sleep(0.1)
            await world.drain(name)
        await traffic

    for seed in seeds[::3]:
        counters = run(seed, story, faults=False, roomy=True).dispatcher.status().counters
        assert (counters.recomputed_tokens, counters.preemptions) == (0, 0), f"seed {seed}"


def test_a_request_that_kills_workers_is_ended_and_its_batch_mates_survive(seeds):
    async def story(world):
        world.fault_rate = 1e-9  # workers die with their puts unreported
        mates = [EngineRequest(f"mate-{i}", [i] * 20, Sampling(max_tokens=30)) for i in range(4)]
        jobs = [*mates[:2], EngineRequest("poison", list(POISON), Sampling(max_tokens=30)), *mates[2:]]
        world.endings = Counter(await asyncio.gather(*map(world.client, jobs)))

    for seed in seeds[::10]:
        assert run(seed, story).endings == {"answered": 4, "request_kills_workers": 1}, f"seed {seed}"


def test_a_drain_just_after_the_first_tokens_publishes_no_block_before_it_is_copied():
    async def story(world):
        job = EngineRequest("samples", [1] * 65, Sampling(max_tokens=5, temperature=1.0), n=3)
        client = asyncio.create_task(world.client(job))
        while not client.done():
            await asyncio.sleep(0.0005)
            for name, worker in list(world.workers.items()):
                if len(worker.node.scheduler.running) > 1:
                    await world.drain(name)
        assert client.result() == "answered"

    for seed in range(10):
        run(seed, story, faults=False, roomy=True)


def test_a_seed_decides_everything():
    first, second = (run(5, World.traffic) for _ in range(2))
    assert first.loop.time() == second.loop.time()
    assert first.dispatcher.status() == second.dispatcher.status()
