"""These tests cover queues, deadlines and slow readers, on the simulation's clock."""

import asyncio

import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.simulation.world import World
from tests.support.fake_model import fake_config


def one_slot(scenario, **settings):
    world = World(0, faults=False, roomy=True)
    world.config, world.names = fake_config(max_num_seqs=1), ["prefill-0", "decode-0"]
    world.configure(**{"disaggregate": "always"} | settings)
    return world.run(scenario)


def request(name, max_tokens=20, **options):
    return EngineRequest(name, [1, 2, 3], Sampling(max_tokens), **options)


async def until_some_wait(world):
    while not world.dispatcher.status().queued:
        await asyncio.sleep(1e-4)


def test_a_full_queue_refuses_at_once_and_before_any_prefill():
    async def scenario(world):
        endings = await asyncio.gather(*(world.client(request(str(i))) for i in range(10)))
        assert endings == ["answered"] * 4 + ["overloaded"] * 6
        counters = world.dispatcher.status().counters
        assert (counters.refused, counters.prompt_tokens) == (6, 4 * 3)

    one_slot(scenario, max_queued=3)


@pytest.mark.parametrize("disaggregate", ["always", "auto", "never"])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_requests_that_end_with_their_prefill_are_queued_bounded_and_timed_out(max_tokens, disaggregate):
    async def scenario(world):
        long = [EngineRequest(str(i), [i] * 150, Sampling(max_tokens), n=2) for i in range(10)]
        endings = asyncio.gather(*map(world.client, long))
        await until_some_wait(world)
        assert world.dispatcher.status().queued == 3
        running = 1 if disaggregate == "always" else 2
        assert await endings == ["answered"] * running + ["queue_timeout"] * 3 + ["overloaded"] * (7 - running)
        assert world.dispatcher.status().counters.refused == 10 - running

    one_slot(scenario, max_queued=3, queue_timeout_s=1e-3, disaggregate=disaggregate)


def test_scoring_requests_that_wait_are_all_served_and_blame_the_prefill_pool():
    async def scenario(world):
        endings = asyncio.gather(*(world.client(request(str(i), 0)) for i in range(10)))
        await until_some_wait(world)
        assert world.dispatcher.status().bottleneck.part == "prefill"
        assert await endings == ["answered"] * 10

    one_slot(scenario)


def test_a_lower_priority_number_goes_first():
    async def scenario(world):
        order = []

        async def client(priority):
            await world.client(request("a", priority=priority))
            order.append(priority)

        await asyncio.gather(*map(client, [9, 3, 0, -2, 1]))
        assert order == [-2, 0, 1, 3, 9]  # The first was preempted.

    one_slot(scenario)


def test_a_flood_of_urgent_requests_starves_nobody():
    async def scenario(world):
        async def flood():
            while not patient.done():
                await world.client(request("urgent", 100, priority=-100))

        floods = [asyncio.create_task(flood()) for _ in range(3)]
        patient = asyncio.create_task(world.client(request("patient", priority=100)))
        await asyncio.gather(*floods)
        assert patient.result() == "answered"

    one_slot(scenario)


def test_every_wait_has_a_deadline():
    async def scenario(world):
        world.stop_points = [None]
        requests = [request("long", 600), request("queued"), request("impatient", timeout_s=0.1)]
        assert await asyncio.gather(*map(world.client, requests)) == [
            "deadline_exceeded",
            "queue_timeout",
            "own deadline",
        ]

    one_slot(scenario, queue_timeout_s=0.5, request_timeout_s=1)


def test_a_client_that_never_reads_costs_bounded_memory_and_delays_nobody(monkeypatch):
    monkeypatch.setattr("router.frontend.generation.MAX_UNREAD_TOKENS", 50)

    async def scenario(world):
        unread = world.frontends[0].client.submit(request("asleep", 600))
        assert await world.client(request("awake")) == "answered"
        outputs = []
        with pytest.raises(RequestError, match="fell too far behind"):
            async for output in unread:
                outputs.append(output)
        assert len(outputs) == 50

    one_slot(scenario)
