"""Tenants share the queue, the batch slots and the KV pool of a simulated cluster, within their limits."""

import asyncio
from itertools import count

import pytest

from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.costs import StepCosts, WorkerCosts
from llm_engine.spec.errors import RequestError
from llm_engine.spec.objectives import Objectives
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from router.calls import GetMetricsText
from router.dispatch.tenants.shares import STREAMS_WAIT_S
from router.settings import TenantSettings
from tests.simulation.world import World
from tests.support.fake_model import expected, fake_config

MODES = ["always", "auto", "never"]
_numbers = count()


def play(scenario, slots=4, blocks=2048, mode="always", **settings):
    world = World(0, faults=False, roomy=True)
    world.config = fake_config(num_blocks=blocks, max_num_seqs=slots, token_budget=max(32, slots))
    world.names = ["prefill-0", "decode-0"] if mode == "always" else ["decode-0"]
    world.configure(disaggregate=mode, **settings)
    world.frontend_count, world.fault_rate = 2, 1e-9  # A request that ends early may leave a put unreported.
    return world.run(scenario)


class Ask:
    """One request, which is read in the background. Its tokens are checked against an undisturbed run's."""

    def __init__(self, world, tenant, max_tokens=400, prompt_tokens=20, frontend=0, **options):
        number = next(_numbers)
        prompt = [(number + 7 * place) % 50 for place in range(prompt_tokens)]
        sampling = Sampling(max_tokens, number, temperature=1.0)
        self.request = EngineRequest(str(number), prompt, sampling, tenant=tenant, cache_salt=str(number), **options)
        self.tokens, self.error, self.routes = [[] for _ in range(self.request.n)], None, []
        self.task = asyncio.create_task(self._read(world, world.frontends[frontend].client))

    def __await__(self):
        return self.task.__await__()

    async def _read(self, world, client):
        try:
            with client.submit(self.request) as generation:
                self.routes = generation.routes
                async for sample, token, _ in generation:
                    self.tokens[sample].append(token.id)
        except RequestError as error:
            self.error = error
            return error.code
        for sample, tokens in enumerate(self.tokens):
            assert tokens == expected(world.config, self.request.prompt_token_ids, self.request.sampling, sample)
        return "answered"

    @property
    def generated(self):
        return sum(map(len, self.tokens))

    @property
    def preemptions(self):
        return [event.cause for route in self.routes for event in route.events if event.kind == "preemption"]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def started(*asks):
    await until(lambda: all(ask.generated > ask.request.n for ask in asks))
    return asks


async def endings(*asks):
    return [await ask for ask in asks]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("claimant", "cause"),
    [
        ({"tenant": "b", "priority": 100}, "another tenant took back its share"),
        ({"tenant": "a", "priority": -1}, "a request of a higher priority took its place"),
        ({"tenant": "a", "fairness_id": "y"}, "another fairness id took back its share"),
    ],
)
def test_many_choices_on_two_prompts_lock_nobody_out_and_lose_one_slot(mode, claimant, cause):
    async def scenario(world):
        first, second = Ask(world, "a", 100, n=16), Ask(world, "a", 100, n=16)
        await started(first)
        for _ in range(2):
            assert await Ask(world, max_tokens=3, **claimant) == "answered"
            await asyncio.sleep(0.05)
        assert max(map(len, first.tokens)) < 100
        assert await endings(first, second) == ["answered"] * 2
        assert first.preemptions == [cause] * 2
        assert not any(route.events for route in first.routes[:-1])
        assert all(route.decode_worker for route in first.routes + second.routes)
        assert world.dispatcher.status().counters.migrations == 0

    play(scenario, slots=16, mode=mode)


@pytest.mark.parametrize(("weight", "taken"), [(1, 4), (3, 6)])
def test_a_tenant_takes_its_share_of_the_slots_at_once_and_no_more(weight, taken):
    async def scenario(world):
        old = await started(*(Ask(world, "a") for _ in range(8)))
        new = [Ask(world, "b") for _ in range(8)]
        await started(*new[:taken])
        await asyncio.sleep(0.5)
        assert [len(ask.preemptions) for ask in old] == [0] * (8 - taken) + [1] * taken
        assert not any(ask.generated for ask in new[taken:])
        assert await endings(*old, *new) == ["answered"] * 16

    play(scenario, slots=8, tenants={"b": TenantSettings(weight)})


def test_a_request_with_many_choices_takes_its_share_one_slot_at_a_time():
    async def scenario(world):
        old = await started(*(Ask(world, "a") for _ in range(8)))
        new = Ask(world, "b", 100, n=8)
        await until(lambda: sum(len(tokens) > 20 for tokens in new.tokens) == 4)
        assert sum(len(ask.preemptions) for ask in old) == 4
        assert await endings(*old, new) == ["answered"] * 9

    play(scenario, slots=8)


@pytest.mark.parametrize("mode", MODES)
def test_a_tenant_takes_back_kv_blocks(mode):
    async def scenario(world):
        flood = [Ask(world, "a", 300, prompt_tokens=250) for _ in range(8)]
        await until(lambda: sum(ask.generated for ask in flood) > 150)
        assert await Ask(world, "b", 3, prompt_tokens=200) == "answered"
        assert max(ask.generated for ask in flood) < 300
        assert await endings(*flood) == ["answered"] * 8

    play(scenario, slots=16, blocks=70, mode=mode)


def test_a_tenant_takes_back_room_in_the_steps():
    async def scenario(world):
        (worker,) = world.dispatcher.registry.ready
        worker.set_costs(WorkerCosts({1: StepCosts(step_s=0.01, row_s=0.02)}))
        worker.set_costs = lambda _: None
        flood = [Ask(world, "a", 200) for _ in range(16)]
        await asyncio.sleep(0.5)
        assert 0 < world.dispatcher.status().queued < 16
        assert await Ask(world, "b", 3) == "answered"
        assert max(ask.generated for ask in flood) < 200
        assert any(ask.preemptions for ask in flood)
        for ask in flood:
            ask.task.cancel()

    play(scenario, slots=32, mode="never", objectives=Objectives(tpot_s=0.15))


def test_streams_that_gave_up_time_in_the_steps_resume_soon_after_the_other_tenant_has_left():
    async def scenario(world):
        (worker,) = world.dispatcher.registry.ready
        worker.set_costs(WorkerCosts({1: StepCosts(step_s=0.001, row_s=0.02)}))
        worker.set_costs = lambda _: None
        await asyncio.sleep(1.5)  # The default objectives follow the costs.
        flood = await started(*(Ask(world, "a", 900) for _ in range(24)))
        assert await Ask(world, "b", 3) == "answered"
        assert world.dispatcher.status().queued > 8
        await asyncio.sleep(STREAMS_WAIT_S + 1.1)
        assert world.dispatcher.status().queued == 0
        for ask in flood:
            ask.task.cancel()

    play(scenario, slots=32, mode="auto")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_tokens", [1, 5])
def test_a_prompt_is_preempted_before_its_first_token_but_not_for_ever(mode, max_tokens):
    async def scenario(world):
        low = Ask(world, "a", max_tokens, prompt_tokens=600, priority=1)
        while not low.task.done():
            await asyncio.sleep(0.02)
            assert await Ask(world, "a", max_tokens, prompt_tokens=1) == "answered"
        assert await low == "answered"
        assert len(low.preemptions) >= 2
        assert low.routes[0].events[0].kind == "preemption"

    play(scenario, slots=1, mode=mode)


@pytest.mark.parametrize("kills_router", [False, True])
def test_a_preempted_stream_is_neither_shed_nor_timed_out_and_waits_for_room(kills_router):
    async def scenario(world):
        (low,) = await started(Ask(world, "a", priority=1))
        (high,) = await started(Ask(world, "a", 600))
        await asyncio.sleep(0.1)
        generated = low.generated
        if kills_router:
            world.kill_router()
            await asyncio.sleep(1)
        assert await endings(Ask(world, "a"), Ask(world, "a")) == ["queue_timeout", "overloaded"]
        assert low.generated == generated
        assert await endings(high, low) == ["answered"] * 2

    play(scenario, slots=1, max_queued=1, queue_timeout_s=0.5)


def test_a_preempted_stream_may_be_stopped_or_cancelled_while_it_waits():
    async def scenario(world):
        request = EngineRequest("stopped", [1, 2], Sampling(400), priority=1, tenant="a")
        with world.frontends[0].client.submit(request) as generation:
            (cancelled,) = await started(Ask(world, "a", priority=1))
            high = await started(Ask(world, "a"), Ask(world, "a"))
            await until(lambda: world.dispatcher.status().queued == 2)
            await generation.stop(0)
            cancelled.task.cancel()
            await asyncio.sleep(0.1)
            assert (world.dispatcher.status().queued, generation.routes[0].decode_worker) == (0, "decode-0")
        assert await endings(*high) == ["answered"] * 2

    play(scenario, slots=2)


@pytest.mark.parametrize("store_cache", [True, False])
def test_two_floods_of_other_shapes_get_work_by_their_weights_and_do_not_thrash(store_cache):
    async def scenario(world):
        asks = {"a": [], "b": []}

        async def flood(tenant, max_tokens, prompt_tokens):
            while True:
                asks[tenant].append(ask := Ask(world, tenant, max_tokens, prompt_tokens))
                await ask

        def work(tenant):
            return sum(len(ask.request.prompt_token_ids) + 2 * ask.generated for ask in asks[tenant] if ask.generated)

        shapes = [("a", 70, 10), ("b", 20, 60)]
        floods = [asyncio.create_task(flood(*shape)) for shape in shapes for _ in range(10)]
        await asyncio.sleep(2)
        before = {tenant: work(tenant) for tenant in asks}
        await asyncio.sleep(20)
        assert (work("b") - before["b"]) / (work("a") - before["a"]) == pytest.approx(3, rel=0.1)
        assert world.dispatcher.status().counters.preemptions <= 8
        for task in floods:
            task.cancel()

    play(scenario, slots=8, mode="never", tenants={"b": TenantSettings(3)}, store_cache=store_cache)


def test_a_full_queue_refuses_its_flood_in_the_frontend_and_sheds_it_for_others():
    async def scenario(world):
        (running,) = await started(Ask(world, "a", 100, priority=-5))
        flood = [Ask(world, "a", 2) for _ in range(4)]
        await asyncio.sleep(0.05)
        other_frontend = world.frontends[1].client
        with pytest.raises(RequestError, match="so is its queue"):
            other_frontend.check_room("a", "", 0)
        other_frontend.check_room("a")
        for tenant, queued in (("a", 4), ("b", 0)):
            text = await other_frontend.call(GetMetricsText(tenant))
            assert f'clusterctl_own_requests_queued{{model_name="fake"}} {queued}.0'.encode() in text
        welcome = [Ask(world, "b", 2, priority=9), Ask(world, "a", 2, priority=-1), Ask(world, "a", 2, fairness_id="x")]
        assert await endings(*flood) == ["answered"] + ["overloaded"] * 3
        assert await endings(running, *welcome) == ["answered"] * 4

    play(scenario, slots=1, max_queued=4)


def test_a_worker_pauses_for_a_neighbours_urgent_prompt_but_not_for_ever(tmp_path):
    CoreShare.create_board(board := tmp_path / "board")

    async def scenario(world):
        own = world.workers["decode-0"].node._steps._cores = CoreShare(board=board, slot=0, host_cores=2)
        neighbour = CoreShare(board=board, slot=1, host_cores=2)
        (ask,) = await started(Ask(world, "a", 50))
        neighbour.set_busy(True), neighbour.set_urgent(True)
        await asyncio.sleep(0.5)
        generated = ask.generated
        await asyncio.sleep(0.3)
        assert (ask.generated, own.flags[0], neighbour.share()) == (generated, 0, 2)
        await asyncio.sleep(3)
        assert generated < ask.generated < generated + 10
        neighbour.set_urgent(False)
        assert await ask == "answered"

    play(scenario, mode="never")


def test_max_concurrency_is_exact_across_frontends_and_counts_a_call_once():
    async def scenario(world):
        asks = [Ask(world, "a", 50, frontend=number % 2) for number in range(6)]
        assert sorted(await endings(*asks)) == ["answered"] * 2 + ["rate_limited"] * 4
        assert all(ask.error.retry_after_s > 0 and not ask.generated for ask in asks if ask.error)
        calls = [Ask(world, "a", 50, call_id=call, call_tokens=60) for call in "xxyzyzxyz"]
        assert [ask.request.call_id for ask in calls if await ask == "rate_limited"] == ["z"] * 3

        async def one_after_another():
            return [await Ask(world, "a", 2, prompt_tokens=130, frontend=number % 2) for number in range(5)]

        assert await asyncio.gather(one_after_another(), one_after_another()) == [["answered"] * 5] * 2

    play(scenario, tenants={"a": TenantSettings(max_concurrency=2)})


def tokens_left(world, limit):
    """Return what a refusal says of the bucket, without what has flowed into it since the start."""

    async def ask():
        refused = Ask(world, "a", 1, call_id=str(next(_numbers)), call_tokens=limit)
        assert await refused == "rate_limited"
        return limit - (refused.error.retry_after_s + world.loop.time()) * limit / 60

    return ask()


@pytest.mark.parametrize("store_cache", [True, False])
@pytest.mark.parametrize("event", ["none", "cancel", "lost worker", "preemption", "lost tokens"])
def test_each_token_is_charged_once_as_it_is_made(event, store_cache):
    async def scenario(world):
        ask = Ask(world, "a", 300, prompt_tokens=200, priority=1)
        await until(lambda: ask.generated > 150)
        assert 600 - 200 - ask.generated - 3 < await tokens_left(world, 600) < 600 - 200 - ask.generated + 64 + 3
        other_tokens = 0
        if event == "cancel":
            ask.task.cancel()
        elif event == "lost worker":
            world.workers["decode-0"].running.cancel()
        elif event == "lost tokens":
            for link in world.workers["decode-0"].token_links:
                link.break_off()
        elif event == "preemption":
            assert await Ask(world, "a", 5, prompt_tokens=10) == "answered"
            other_tokens = 15
        await asyncio.wait([ask.task])
        await asyncio.sleep(0.1)
        assert ask.error is None
        assert await tokens_left(world, 600) == pytest.approx(600 - 200 - ask.generated - other_tokens, abs=3)

    play(scenario, slots=1, tenants={"a": TenantSettings(tokens_per_minute=600)}, store_cache=store_cache)


def test_the_time_to_retry_is_honest_and_a_request_above_the_budget_is_told_so():
    async def scenario(world):
        too_large = Ask(world, "a", prompt_tokens=301)
        assert (await too_large, too_large.error.retry_after_s) == ("request_too_large", None)
        assert await Ask(world, "a", 200, prompt_tokens=200) == "answered"
        refused = Ask(world, "a", 1, prompt_tokens=100)
        assert await endings(refused, Ask(world, "b", 1)) == ["rate_limited", "answered"]
        await asyncio.sleep(refused.error.retry_after_s - 1)
        assert await Ask(world, "a", 1, prompt_tokens=100) == "rate_limited"
        await asyncio.sleep(1)
        assert await Ask(world, "a", 1, prompt_tokens=100) == "answered"

    play(scenario, tenants={"a": TenantSettings(tokens_per_minute=300)})


def test_a_request_that_was_never_admitted_costs_no_tokens():
    async def scenario(world):
        (running,) = await started(Ask(world, "b", 200))
        for _ in range(3):
            assert await Ask(world, "a", prompt_tokens=250) == "queue_timeout"
        await running

    play(scenario, slots=1, queue_timeout_s=0.1, tenants={"a": TenantSettings(tokens_per_minute=300)})


def test_a_new_routing_process_refuses_no_open_request_and_still_counts_them():
    async def scenario(world):
        asks = [Ask(world, "a", prompt_tokens=140, frontend=frontend) for frontend in (0, 1)]
        await until(lambda: any(ask.generated for ask in asks))
        world.kill_router()
        await asyncio.sleep(1)
        assert await Ask(world, "a", prompt_tokens=1) == "rate_limited"
        assert await endings(*asks) == ["answered"] * 2

    play(scenario, slots=1, tenants={"a": TenantSettings(max_concurrency=2, tokens_per_minute=300)})
