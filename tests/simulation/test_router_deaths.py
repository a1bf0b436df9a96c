"""Streams, the queue and the counters outlive the routing process, and a frontend's death frees what it held."""

import asyncio
from dataclasses import replace

import pytest

from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.calls import GetStatus
from router.frontend.generation import ROUTE_WAIT_S, AnswerSoFar
from router.messages import Interrupted, RouteUpdate
from tests.simulation.world import World, run
from tests.support.fake_model import fake_config


def requests(number, max_tokens):
    return [EngineRequest(str(i), [10 + i] * 20, Sampling(max_tokens, i, temperature=1.0)) for i in range(number)]


def small_world(scenario, **settings):
    world = World(0, faults=False, roomy=True)
    world.config, world.names = fake_config(num_blocks=1024, max_num_seqs=4), ["prefill-0", "decode-0"]
    world.configure(disaggregate="always", **settings)
    world.frontend_count, world.stop_points, world.fault_rate = 2, [None], 1e-9  # A death may leave a put unreported.
    return world.run(scenario)


async def until_generated(world, tokens):
    while (
        sum(frontend.client.view(None).totals.counters.generated_tokens for frontend in world.frontends.values())
        < tokens
    ):
        await asyncio.sleep(0.005)


async def read_all(generation):
    return [output async for output in generation]


def hold_back(world, message_class):
    """Keep the routing process's messages of one class from the first frontend's requests, and return them."""
    client, held = world.frontends[0].client, []

    def send(messages, real=client._channel._link.other.send):
        held.extend(each for each in messages if isinstance(each, message_class))
        real([each for each in messages if not isinstance(each, message_class)])

    client._channel._link.other.send = send
    return held


def test_running_and_queued_requests_outlive_the_routing_process_and_are_counted_once():
    async def scenario(world):
        endings = asyncio.gather(*map(world.client, requests(7, 200)))
        await until_generated(world, 100)
        before = world.dispatcher.status()
        assert before.queued == 3
        world.kill_router()
        assert await endings == ["answered"] * 7
        counters = world.dispatcher.status().counters
        assert (counters.requests, counters.generated_tokens, counters.prompt_tokens) == (7, 7 * 200, 7 * 20)
        assert (counters.failed, counters.refused, counters.cancelled, counters.migrations) == (0, 0, 0, 4)
        assert counters.recomputed_tokens < 4 * world.config.layout.block_size  # The worker still had their KV.

    small_world(scenario, max_queued=3)


def test_the_routing_process_may_die_again_and_again_at_any_moment(seeds):
    async def scenario(world):
        world.fault_rate = 1e-9
        traffic = asyncio.create_task(world.traffic())
        for _ in range(8):
            await asyncio.sleep(world.random.choice([0.02, 0.1, 0.6]))
            world.kill_router()
        await traffic

    for seed in seeds[::10]:
        assert set(run(seed, scenario).endings) <= {"answered", "own deadline"}, f"seed {seed}"


def test_a_dead_frontends_requests_are_freed_and_the_other_frontends_go_on_undisturbed():
    async def scenario(world):
        lost, kept = (world.frontends[i].client.submit(each) for i, each in enumerate(requests(2, 600)))
        reading = asyncio.create_task(read_all(kept))
        await until_generated(world, 100)
        counted = world.dispatcher.status().counters.generated_tokens
        world.kill_frontend(0)
        await asyncio.sleep(0.3)
        status = world.dispatcher.status()
        assert [worker.running for worker in status.workers] == [0, 1]
        assert (status.counters.requests, status.counters.cancelled) == (2, 1)
        assert status.counters.generated_tokens > counted
        assert len(await reading) == 600
        assert kept.routes[0].events == []
        lost.close()

    small_world(scenario)


def test_tokens_that_are_lost_with_a_link_are_made_again():
    async def scenario(world):
        world.frontend_count = 1
        client = asyncio.create_task(world.client(*requests(1, 600)))
        await until_generated(world, 20)
        while not any(link._on_the_way for link in world.workers["decode-0"].token_links):
            await asyncio.sleep(1e-4)
        for link in world.workers["decode-0"].token_links:
            link.break_off()
        assert await client == "answered"
        assert world.dispatcher.status().counters.migrations == 1

    small_world(scenario)


@pytest.mark.parametrize("store_cache", [True, False])
def test_the_routing_process_hears_of_a_streams_tokens_at_most_once_a_chunk(store_cache):
    async def scenario(world):
        await asyncio.sleep(0.5)
        registry, heard = world.dispatcher.registry, []
        handle = registry._handle
        registry._handle = lambda worker, message: (heard.append(type(message).__name__), handle(worker, message))
        assert await world.client(*requests(1, 600)) == "answered"
        assert heard.count("Decoded") == 620 // 64 + 1

    small_world(scenario, store_cache=store_cache)


def test_requests_and_calls_end_with_a_named_error_if_no_routing_process_comes_back():
    async def scenario(world):
        start, world._start_router = world._start_router, lambda: asyncio.sleep(0)
        world.kill_router()
        await asyncio.sleep(1)
        client = world.frontends[0].client
        assert (client.ready, client.degraded) == (True, ["the routing process is being replaced"])
        world.frontend_count = 1
        calling = asyncio.create_task(client.call(GetStatus()))
        assert await asyncio.gather(*map(world.client, requests(3, 5))) == ["queue_timeout"] * 2 + ["overloaded"]
        assert (calling.exception().code, client.ready) == ("unavailable", False)
        await start()

    small_world(scenario, max_queued=2, queue_timeout_s=12)


def test_a_stream_that_stops_just_as_its_worker_dies_leaves_nothing_waiting_for_its_frontend():
    async def scenario(world):
        generation = world.frontends[0].client.submit(*requests(1, 600))
        for _ in range(20):
            await anext(generation)
        held = hold_back(world, Interrupted)
        world.workers["decode-0"].running.cancel()
        while not held:
            await asyncio.sleep(0.001)
        await generation.stop(0)
        await asyncio.wait_for(world.dispatcher.idle(), 1)

    small_world(scenario)


def test_every_token_goes_straight_to_the_frontend_and_only_the_last_waits_briefly_for_its_route():
    async def scenario(world):
        await asyncio.sleep(0.5)
        hold_back(world, RouteUpdate)
        with world.frontends[0].client.submit(*requests(1, 5)) as generation:
            start, times = world.loop.time(), [world.loop.time() async for _ in generation]
        assert times[3] - start < ROUTE_WAIT_S / 2
        assert times[4] - times[3] == pytest.approx(ROUTE_WAIT_S, rel=0.2)
        assert generation.error is None

    small_world(scenario)


@pytest.mark.parametrize("stop_at", [None, 1])
def test_the_route_is_final_with_the_closing_event(stop_at):
    async def scenario(world):
        with world.frontends[0].client.submit(*requests(1, 2)) as generation:
            await anext(generation)
            await (generation.stop(0) if stop_at else anext(generation))
            route = generation.routes[0]
            assert route.prefill_ms > 0 and (stop_at or route.transferred_tokens == 20)

    small_world(scenario)


def test_a_prefix_hit_is_known_with_the_first_token():
    async def scenario(world):
        await world.client(*requests(1, 5))
        hold_back(world, RouteUpdate)
        with world.frontends[0].client.submit(*requests(1, 5)) as generation:
            await anext(generation)
            assert generation.prefill_cached_tokens == 16

    small_world(scenario)


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_an_answer_that_is_lost_whole_is_made_again(max_tokens):
    async def scenario(world):
        await asyncio.sleep(0.5)
        world.frontend_count = 1
        links = [link for worker in world.workers.values() for link in worker.token_links]
        for link in links:
            link.send = lambda messages: None
        client = asyncio.create_task(world.client(*requests(1, max_tokens)))
        await asyncio.sleep(1)
        await world.dispatcher.idle()
        for link in links:
            link.close()
        assert await client == "answered"

    small_world(scenario)


def test_a_hand_off_keeps_its_chunks_for_the_worker_that_replaces_a_lost_one():
    async def scenario(world):
        with world.frontends[0].client.submit(*requests(1, 5)) as generation:
            while not world.dispatcher.registry.workers["decode-0"].requests:
                await asyncio.sleep(1e-4)
            world.workers["decode-0"].running.cancel()
            assert len(await read_all(generation)) == 5
        route = generation.routes[0]
        assert [(event.kind, event.worker) for event in route.events] == [("migration", "decode-0")]
        assert (route.recomputed_tokens, world.dispatcher.status().counters.migrations) == (0, 1)

    small_world(scenario, store_cache=False)


def test_resumed_tokens_count_as_the_keys_input_and_not_as_fast_output():
    async def scenario(world):
        client, request = world.frontends[0].client, replace(*requests(1, 301), key_name="team")
        with client.submit(request, AnswerSoFar([[5] * 300], [])) as generation:
            assert len(await read_all(generation)) == 1
        meters, tenant = client.view(None).totals.meters, client.view(None).totals.tenant("team")
        assert (tenant.prompt_tokens, tenant.generated_tokens) == (20 + 300, 1)
        assert not any(meters.per_output_token.counts)

    small_world(scenario)
