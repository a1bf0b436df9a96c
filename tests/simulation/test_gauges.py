"""What a gateway and an alert read of a simulated cluster, as it is overloaded, updated, put to sleep and harmed."""

import asyncio
from collections import Counter
from dataclasses import replace

from llm_engine.config import Adapter
from router.calls import GetGatewayMetricsText, GetMetricsText
from router.catalog import Catalog, Deployment
from router.dispatch.exporter import KEEP_TEXT_S
from router.settings import TenantSettings
from tests.simulation.test_fair_share import Ask, endings, started, until
from tests.simulation.world import World
from tests.support.fake_model import fake_config
from tests.support.metrics import parse, picked, series, total

BLOCKS, SLOTS = 256, 2
OWNERS = {"prefill-0": "first", "decode-0": "first", "decode-1": "old", "decode-2": "new"}
IDLE = {"waiting": 0, "running": 0, "kv_usage": 0, "block_size": 16}


class TwoModels(World):
    """The model `a` has two pools. The model `b` has two deployments, as during an update, of one worker each."""

    def __init__(self, **settings):
        super().__init__(0, faults=False, roomy=True)
        self.config, self.names = fake_config(num_blocks=BLOCKS, max_num_seqs=SLOTS), list(OWNERS)
        self.unreachable = dict.fromkeys(OWNERS, ())
        self.configure(disaggregate="always", **settings)
        self.frontend_count, self.fault_rate = 2, 1e-9  # A death may leave a put unreported.
        self.extra = ()

    def catalog(self):
        deployments = (
            Deployment("first", ("a",), self.config, self.settings),
            Deployment("new", ("b",), self.config, self.settings),
            *self.extra,
            Deployment("old", ("b",), self.config, self.settings, is_current=False),
        )
        return Catalog(deployments, self.limits)

    def _owner(self, name):
        return OWNERS[name], self.config

    async def read(self, call=None, frontend=0):
        return parse((await self.frontends[frontend].client.call(call or GetMetricsText(""))).decode())

    def held(self, name):
        return self.workers[name].node.scheduler.allocator.pool.held


def test_an_overloaded_model_shows_its_whole_queue_even_behind_an_idle_one():
    async def scenario(world):
        old = await started(Ask(world, "", deployment="old"))
        asks = [Ask(world, "", deployment="new") for _ in range(7)]
        await started(*asks[:SLOTS])
        samples = await world.read(GetGatewayMetricsText())
        seen = picked(samples)
        assert (seen["waiting"], seen["running"]) == (7 - SLOTS, SLOTS + 1)
        assert seen["kv_usage"] == world.held("decode-2") / BLOCKS > world.held("decode-1") / BLOCKS
        assert picked(samples, model_name="a").items() >= (IDLE | {"blocks": 2 * BLOCKS}).items()
        assert picked(samples, model_name="b")["blocks"] == BLOCKS
        gauges = Counter(
            each.name for each in samples if each.name in ("vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        )
        assert set(gauges.values()) == {2}
        assert total(samples, "clusterctl_worker_requests_running", worker="decode-1") == 1
        await endings(*old, *asks)
        await asyncio.sleep(0.1)
        assert picked(await world.read(GetGatewayMetricsText())).items() >= IDLE.items()

    TwoModels().run(scenario)


def test_an_empty_pool_does_not_hide_a_full_one():
    async def scenario(world):
        [ask] = await started(Ask(world, "", max_tokens=100, prompt_tokens=200, deployment="first"))
        await until(lambda: not world.held("prefill-0"))
        await asyncio.sleep(0.01)
        samples = await world.read()
        usage = total(samples, "clusterctl_worker_kv_usage_ratio", worker="decode-0")
        assert picked(samples)["kv_usage"] == usage >= 200 / 16 / BLOCKS
        await ask

    TwoModels().run(scenario)


def test_a_model_without_workers_is_full_unless_it_sleeps_or_is_being_added():
    async def scenario(world):
        adapters = tuple(Adapter(name, "", name, 8) for name in ("sql", "law"))
        model = Deployment("extra", ("c",), replace(world.config, adapters=adapters), world.settings)
        for state, kv_usage, ready, lists in [
            ({"is_current": False}, 0, [], ("sql,law", "")),
            ({"is_asleep": True}, 0, [1], ("", "sql,law")),
            ({}, 1, [0], ("sql,law", "")),
        ]:
            world.extra = (replace(model, **state),)
            world.routing.set_catalog(world.catalog())
            samples = await world.read()
            seen = picked(samples)
            assert (seen["kv_usage"], seen["max_lora"]) == (kv_usage, 2)
            assert (seen["running_adapters"], seen["waiting_adapters"]) == lists
            assert picked(samples, model_name="c")["blocks"] == picked(samples, model_name="a")["max_lora"] == 0
            assert [each.value for each in series(samples, "clusterctl_model_ready", model_name="c")] == ready

    TwoModels().run(scenario)


def test_the_metrics_ports_gauges_are_new_and_its_counters_follow_within_a_second():
    async def scenario(world):
        async def read(frontend):
            samples = await world.read(GetGatewayMetricsText(), frontend)
            return picked(samples)["running"], total(samples, "clusterctl_requests_total")

        assert await read(0) == (0, 0)
        [ask] = await started(Ask(world, "", deployment="new"))
        assert await read(0) == await read(1) == (1, 0)
        await asyncio.sleep(KEEP_TEXT_S)
        assert await read(1) == await read(0) == (1, 1)
        await ask

    TwoModels().run(scenario)


def test_only_a_full_cluster_counts_as_shedding():
    async def scenario(world):
        flood = [Ask(world, "", 50, deployment="new") for _ in range(SLOTS + 3)]
        await asyncio.sleep(0.05)
        flood.append(Ask(world, "", deployment="new"))  # By now its frontend knows that the queue is full.
        limited = [Ask(world, "small", 50, deployment="first") for _ in range(2)]
        assert Counter(await endings(*flood, *limited)) == {"answered": SLOTS + 2, "overloaded": 3, "rate_limited": 1}
        samples = await world.read()
        assert [total(samples, f"clusterctl_requests_{kind}_total") for kind in ("shed", "refused")] == [3, 4]

    TwoModels(max_queued=1, tenants={"small": TenantSettings(max_concurrency=1)}).run(scenario)


def test_each_lost_process_is_counted_once_and_a_drain_is_not():
    async def scenario(world):
        await world.drain("decode-0")
        world.workers["decode-2"].running.cancel()
        await until(lambda: world.lost)
        world.routing.dispatchers["new"].detach("decode-2", "the supervisor has noticed it too")
        world.routing.dispatchers["first"].detach("prefill-0", "the supervisor has noticed it first")
        assert total(await world.read(), "clusterctl_workers_missing", model_name="a") == 1
        world._start_worker("prefill-0")
        world.kill_frontend(1)
        await asyncio.sleep(2)
        world.kill_router()
        await asyncio.sleep(2)
        samples = await world.read()
        lost = {tuple(each.labels.values()): each.value for each in series(samples, "clusterctl_processes_lost_total")}
        assert lost == {("a", "worker"): 1, ("a", "frontend"): 1, ("a", "router"): 1, ("b", "worker"): 1}
        assert total(samples, "clusterctl_workers_missing") == 0

    TwoModels().run(scenario)
