"""Queues, deadlines and slow readers, on the simulation's clock."""

import asyncio
from dataclasses import replace

import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.simulation.world import World
from tests.support.fake_model import fake_config


def one_seat(story, **settings):
    world = World(0, faults=False, roomy=True)
    world.config, world.names = fake_config(max_num_seqs=1), ["prefill-0", "decode-0"]
    world.settings = replace(world.settings, disaggregate="always", **settings)
    return world.run(story)


def job(name, max_tokens=20, **options):
    return EngineRequest(name, [1, 2, 3], Sampling(max_tokens), **options)


def test_a_full_queue_refuses_at_once_and_before_any_prefill():
    async def story(world):
        endings = await asyncio.gather(*(world.client(job(str(i))) for i in range(10)))
        assert endings == ["answered"] * 4 + ["overloaded"] * 6
        counters = world.dispatcher.status().counters
        assert (counters.refused, counters.prompt_tokens) == (6, 4 * 3)

    one_seat(story, max_queued=3)


def test_a_lower_priority_number_goes_first():
    async def story(world):
        order = []

        async def client(priority):
            await world.client(job("a", priority=priority))
            order.append(priority)

        await asyncio.gather(*map(client, [9, 3, 0, -2, 1]))
        assert order == [9, -2, 0, 1, 3]

    one_seat(story)


def test_a_flood_of_urgent_requests_starves_nobody():
    async def story(world):
        async def flood():
            while not patient.done():
                await world.client(job("urgent", 100, priority=-100))

        floods = [asyncio.create_task(flood()) for _ in range(3)]
        patient = asyncio.create_task(world.client(job("patient", priority=100)))
        await asyncio.gather(*floods)
        assert patient.result() == "answered"

    one_seat(story)


def test_every_wait_has_a_deadline():
    async def story(world):
        jobs = [job("long", 600), job("queued"), job("impatient", timeout_s=0.1)]
        assert await asyncio.gather(*map(world.client, jobs)) == ["deadline_exceeded", "queue_timeout", "own deadline"]

    one_seat(story, queue_timeout_s=0.5, request_timeout_s=1)


def test_a_client_that_never_reads_costs_bounded_memory_and_delays_nobody(monkeypatch):
    monkeypatch.setattr("router.requests.generation.MAX_UNREAD_TOKENS", 50)

    async def story(world):
        unread = world.dispatcher.submit(job("asleep", 600))
        assert await world.client(job("awake")) == "answered"
        outputs = []
        with pytest.raises(RequestError, match="fell too far behind"):
            async for output in unread:
                outputs.append(output)
        assert len(outputs) == 50

    one_seat(story)
