"""An operator lists and cancels requests at any moment, among all the other faults, and harms no other request."""

import asyncio
from contextlib import suppress

from llm_engine.spec.errors import RequestError
from router.calls import CancelRequests, ListRequests
from router.stats.requests import RequestQuery
from tests.simulation.world import run


def test_a_cancel_ends_only_its_own_request_and_nothing_stays_held(seeds):
    states, num_cancelled = set(), 0

    async def operate(world, named):
        while True:
            await asyncio.sleep(world.random.choice([0.001, 0.02, 0.3]))
            client = world.frontends[world.random.randrange(world.frontend_count)].client
            with suppress(RequestError):  # The frontend has died.
                listed = await client.call(ListRequests(RequestQuery(None, 100, 0, 0)))
                states.update(record.state for record in listed.active)
                if listed.active and world.random.random() < 0.2:
                    named.add(request_id := world.random.choice(listed.active).id)
                    assert (await client.call(CancelRequests(request_id, None))).ids in ([], [request_id])

    async def scenario(world):
        nonlocal num_cancelled
        operator = asyncio.create_task(operate(world, named := set()))
        await world.traffic()
        assert operator.cancel(), operator.exception()
        ended = {f"request-{number}": task for number, task in enumerate(world.clients) if not task.cancelled()}
        cancelled = {request_id for request_id, task in ended.items() if task.result() == "cancelled"}
        assert cancelled <= named
        num_cancelled += len(cancelled)

    for seed in seeds[::5]:
        endings = run(seed, scenario).endings
        assert endings.total() == 12 and set(endings) <= {"answered", "cancelled", "own deadline"}, f"seed {seed}"
    assert len(seeds) < 100 or (states == {"queued", "running"} and num_cancelled > len(seeds) // 10)
