"""The pools keep a worker that serves through every change. Here they run on stand-ins for Ray and the router."""

import asyncio
from itertools import count
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from cluster.hosts.budget import Claim
from cluster.hosts.registry import Hosts
from cluster.workers import node_drain
from cluster.workers import pools as pools_module
from cluster.workers.names import WorkerNames
from llm_engine.spec.errors import StartError
from worker_link.rpc import CallError

NODES = {"a": {"NodeManagerAddress": "192.0.2.1"}, "b": {"NodeManagerAddress": "192.0.2.2"}}


class World:
    """Workers start on the first node that takes them. `fewest` is the least number that ever ran at once."""

    def __init__(self, monkeypatch, prefill, decode):
        self.running, self.fewest, self.failure, self._pids = set(), prefill + decode, None, count()
        self.hosts = Hosts.__new__(Hosts)
        vars(self.hosts).update(drained=set(), excluded=set(), _store_host=None, _needs_one_host=False)
        self.hosts.claim_room = AsyncMock(side_effect=lambda owner, _, degrees: [Claim(owner) for _ in degrees])
        settings = SimpleNamespace(
            name="model",
            pools={"prefill": prefill, "decode": decode},
            dispatch=SimpleNamespace(disaggregate="auto"),
            autoscaling=None,
            interchangeable=True,
        )
        plans = SimpleNamespace(config=SimpleNamespace(pooling=None), degree=lambda role: 1)
        monkeypatch.setattr(pools_module, "TPGroup", self._group)
        monkeypatch.setattr(node_drain, "live_nodes", lambda: NODES)
        monkeypatch.setattr(node_drain, "POLL_S", 0)
        services = pools_module.PoolServices(self.hosts, AsyncMock(), WorkerNames(), 60)
        self.pools = pools_module.WorkerPools("1", settings, plans, services, lambda line: None)

    def drain_node(self, node):
        return node_drain.drain_node(node, self.hosts, lambda: [self.pools])

    def run(self, scenario):
        async def started():
            await self.pools.start(lambda line: None)
            await scenario()

        asyncio.run(started())

    def serving(self):
        return {worker.name: worker.describe()["pids"][0] for worker in self.pools.workers if worker.state == "ready"}

    def _group(self, *_):
        pid = next(self._pids)
        group = SimpleNamespace(pids=[pid], node_id=None, host=None, config=None, claim=Claim("1"), rename=AsyncMock())

        async def start():
            await asyncio.sleep(0)
            if self.failure:
                raise StartError(self.failure)
            group.node_id = min(NODES.keys() - self.hosts.excluded)
            self.running.add(pid)
            return SimpleNamespace(address=group.node_id, unreachable=()), 0

        async def clean_up():
            group.node_id = None
            self.running.discard(pid)
            self.fewest = min(self.fewest, len(self.running))

        group.start, group.ended, group.clean_up = start, asyncio.Event().wait, clean_up
        return group


def test_the_only_worker_is_replaced_under_its_name_with_no_gap(monkeypatch):
    async def scenario():
        await world.pools.drain("decode-0")
        assert (world.serving(), world.running, world.fewest) == ({"decode-0": 1}, {1}, 1)
        assert [(worker.drains, worker.restarts) for worker in world.pools.workers] == [(1, 0)]

    world = World(monkeypatch, prefill=0, decode=1)
    world.run(scenario)


def test_drains_at_once_and_a_shrinking_leave_the_last_worker_while_no_other_can_start(monkeypatch):
    async def scenario():
        world.failure = "other weights"
        first, second = await asyncio.gather(*map(world.pools.drain, ("decode-0", "prefill-0")), return_exceptions=True)
        assert str(first).startswith("decode-0 is drained, but the replacement of decode-0 did not start")
        assert "prefill-0 is kept: other weights" in str(second)
        with pytest.raises(CallError, match="prefill-0 is kept"):
            await world.pools.scale(prefill=0)
        assert (world.serving(), world.pools.sizes) == ({"prefill-0": 0}, {"prefill": 1, "decode": 1})
        assert not world.pools.steady  # So autoscaling waits.

    world = World(monkeypatch, prefill=1, decode=1)
    world.run(scenario)


def test_a_node_with_every_worker_is_drained_only_once_one_serves_elsewhere(monkeypatch):
    async def scenario():
        before, world.failure = world.serving(), "no node has room"
        with pytest.raises(CallError, match="is kept: no node has room"):
            await world.drain_node("192.0.2.1")
        assert (world.serving(), world.hosts.excluded, world.hosts.drained) == (before, set(), set())
        world.failure = None
        assert await world.drain_node("192.0.2.1") == ["decode-0", "prefill-0"]
        assert world.serving().keys() == before.keys() and world.fewest > 0
        assert ({worker.tp_group.node_id for worker in world.pools.workers}, world.hosts.drained) == ({"b"}, {"a"})

    world = World(monkeypatch, prefill=1, decode=1)
    world.run(scenario)
