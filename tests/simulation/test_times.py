"""A request's line in the log has the times that it spent, however it ended. The clock is the simulation's."""

import asyncio
import json
import logging

import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.frontend.generation import AnswerSoFar
from tests.simulation.test_overload import one_slot

REQUEST = EngineRequest("timed", [1, 2, 3], Sampling(4))


@pytest.fixture
def logged_times(caplog):
    caplog.set_level(logging.INFO, "clusterctl.requests")

    def read():
        (line,) = [json.loads(each.message) for each in caplog.records if each.name == "clusterctl.requests"]
        route = line["choices"][0]["route"]
        return line["error"], route["queue_ms"], route["prefill_ms"]

    return read


@pytest.mark.parametrize(
    ("ending", "so_far", "error", "queue_ms"),
    [
        ("cancel", None, "cancelled", 30_000),
        ("wait", None, "queue_timeout", 40_000),
        ("admit", AnswerSoFar([[5]], []), None, 30_000),
    ],
)
def test_the_wait_in_the_queue(logged_times, ending, so_far, error, queue_ms):
    async def scenario(world):
        workers = list(world.dispatcher.registry.workers.values())
        for worker in workers:
            worker.draining = True
        with world.frontends[0].client.submit(REQUEST, so_far) as generation:
            await asyncio.sleep(30)
            if ending == "wait":
                with pytest.raises(RequestError):
                    await anext(generation)
            elif ending == "admit":
                workers[1].draining = False
                world.dispatcher.context.admission.retry()
                assert len([output async for output in generation]) == 3

    one_slot(scenario, queue_timeout_s=40)
    assert logged_times() == (error, pytest.approx(queue_ms, rel=0.05), 0)


def test_a_prefill_that_is_cut_short(logged_times):
    async def scenario(world):
        world.dispatcher.registry.workers["prefill-0"].link.send = lambda messages: None
        with world.frontends[0].client.submit(REQUEST):
            await asyncio.sleep(30)

    one_slot(scenario)
    error, queue_ms, prefill_ms = logged_times()
    assert (error, queue_ms + prefill_ms) == ("cancelled", pytest.approx(30_000))
    assert queue_ms < prefill_ms
