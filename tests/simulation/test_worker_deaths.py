"""When workers die, the request that kills them is found, the others get back to full speed, and the cause is named."""

import asyncio
from collections import Counter
from itertools import count

import pytest

from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.simulation.world import Crash, World, run
from tests.support.fake_model import fake_config

POISON = [7] * 8


def requests(number, max_tokens):
    return [EngineRequest(f"innocent-{i}", [10 + i] * 20, Sampling(max_tokens)) for i in range(number)]


def one_worker(scenario):
    world = World(0, faults=False, roomy=True)
    world.config, world.names = fake_config(num_blocks=1024, max_num_seqs=16), ["decode-0"]
    world.unreachable, world.fault_rate = {"decode-0": []}, 1e-9  # a worker dies with its puts unreported
    return world.run(scenario)


def test_after_two_deaths_suspects_take_turns_and_soon_share_their_steps_again():
    batches = []

    def on_step(batch):
        batches.append([token_ids[0] for token_ids in batch])
        if len(batches) in (20, 40):
            raise Crash

    async def scenario(world):
        world.on_step, world.stop_points = on_step, [None]
        assert await asyncio.gather(*map(world.client, requests(12, 150))) == ["answered"] * 12

    one_worker(scenario)
    turns = [batch[0] for batch in batches[40:] if len(batch) == 1]
    assert len(set(turns[:24])) == 12
    assert [len(batch) for batch in batches[130:160]] == [12] * 30
    assert len(batches) < 250  # one at a time, they would take over 1,300 steps


@pytest.mark.parametrize("deadly", ["in its prefill", "at its 20th token", "at every 9th step"])
def test_a_request_that_kills_workers_is_ended_and_its_batch_mates_survive(seeds, deadly):
    async def scenario(world):
        steps = count(1)

        def on_step(batch):
            for length in (len(token_ids) for token_ids in batch if token_ids[:8] == POISON):
                if next(steps) % 9 == 0 if deadly == "at every 9th step" else length >= (28 if "20" in deadly else 8):
                    raise Crash

        world.on_step, world.fault_rate, world.stop_points = on_step, 1e-9, [None]
        mates = requests(4, 30)
        everyone = [*mates[:2], EngineRequest("poison", POISON, Sampling(max_tokens=100)), *mates[2:]]
        world.endings = Counter(await asyncio.gather(*map(world.client, everyone)))

    for seed in seeds[::20]:
        assert run(seed, scenario).endings == {"answered": 4, "request_kills_workers": 1}, f"seed {seed}"


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (Crash("no such block\nand more"), "a step failed (Crash: no such block)"),
        (MemoryError(), "a step ran out of memory (MemoryError)"),
    ],
)
def test_a_worker_that_fails_names_the_cause(error, cause):
    errors = [error]

    def on_step(batch):
        if len(batch[0]) > 25 and errors:
            raise errors.pop()

    async def scenario(world):
        world.on_step = on_step
        with world.frontends[0].client.submit(*requests(1, 20)) as generation:
            assert len([output async for output in generation]) == 20
        assert generation.routes[0].events[0].cause == cause

    assert one_worker(scenario).lost == [("decode-0", cause)]


def test_a_migration_takes_the_cause_that_the_supervisor_finds_later():
    async def scenario(world):
        with world.frontends[0].client.submit(*requests(1, 200)) as generation:
            await anext(generation)
            world.workers["decode-0"].running.cancel()
            while not world.lost:
                await asyncio.sleep(0.001)
            world.dispatcher.detach("decode-0", "it was killed by SIGKILL")
            assert len([output async for output in generation]) == 199
        assert generation.routes[0].events[0].cause == "it was killed by SIGKILL"

    one_worker(scenario)
