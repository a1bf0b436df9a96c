"""A world of several models, whose real deployments are updated, rolled back, put to sleep and removed."""

import asyncio
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

from cluster.deployments.registry import FORGET_AFTER_S, Deployments
from cluster.runtime.placement import NoRoomError
from cluster.settings import ModelSettings
from cluster.workers.names import WorkerNames
from llm_engine.config import EngineOptions
from llm_engine.spec.errors import RequestError, StartError
from llm_engine.weights_id import system_fingerprint, weights_id
from router.dispatch.dispatcher import RESUME_WAIT_S
from router.settings import ChatSettings
from tests.simulation.world import World
from worker_link.rpc import CallError

MODELS = ("first", "second")


class VirtualPools:
    """One deployment's workers. The world has memory for those of only so many deployments."""

    def __init__(self, world, deployment_id, plans):
        self._world, self._deployment_id, self._config = world, deployment_id, plans.config
        self.sizes = Counter(name.split("-")[0] for name in world.first_names)
        self.workers, self.changing = [], asyncio.Lock()

    @property
    def steady(self):
        return bool(self.workers) and not self.changing.locked()

    def uses(self, address):
        return True

    async def start(self, progress):
        world = self._world

        def fits_without(owners):
            return sum(each._deployment_id not in owners for each in world.with_memory) < world.room

        while not fits_without(()):
            if not await world.deployments.free_room("host", fits_without):
                raise NoRoomError("there is no room")
        world.with_memory.add(self)
        for role in self.sizes.elements():
            self.workers.append(SimpleNamespace(name=(name := world.worker_names.take(role)), state="ready"))
            await asyncio.sleep(world.random.choice([0.01, 0.4]))
            world.names.append(name)
            world.unreachable[name], world.owners[name] = [], (self._deployment_id, self._config)
            world._start_worker(name)

    async def stop(self):
        world = self._world
        for name in [worker.name for worker in self.workers]:
            world.names.remove(name)
            world.check_worker_at_rest_soon(world.workers.pop(name))
            for dispatcher in world.routing.dispatchers.values():
                dispatcher.retire(name)
        await asyncio.sleep(0.05)
        while self.workers:
            world.worker_names.release(self.workers.pop().name)
        world.with_memory.discard(self)


class VirtualRouterService:
    """The supervisor's calls to the routing process. Each takes a moment, and finds it there or not."""

    def __init__(self, world):
        self._world = world

    async def _routing(self):
        await asyncio.sleep(self._world.loop.delay_s(0.002))
        return self._world.router and self._world.routing

    async def send_catalog(self):
        if routing := await self._routing():
            routing.set_catalog(self._world.catalog())

    async def try_out(self, deployment_id):
        while not (routing := await self._routing()):
            pass
        try:
            await routing.dispatchers[deployment_id].try_out()
        except RequestError as error:
            raise StartError(error.message) from None

    async def put_to_sleep(self, deployment_id, after_idle_s):
        routing = await self._routing()
        has_slept = bool(routing) and routing.dispatchers[deployment_id].sleep(after_idle_s)
        self._world.changes["sleep"] += has_slept
        return has_slept

    async def idle_times(self):
        routing = await self._routing()
        return routing.idle_times() if routing else {}


class VirtualFrontendService:
    def __init__(self, world, index):
        self._world, self._index = world, index

    async def send_catalog(self):
        await asyncio.sleep(self._world.loop.delay_s(0.01))
        self._world.frontends[self._index].client.set_catalog(self._world.catalog())

    async def in_use(self):
        await asyncio.sleep(self._world.loop.delay_s(0.002))
        return {deployment_id: set() for deployment_id in self._world.frontends[self._index].open_calls}


class ModelsWorld(World):
    """Each deployment has other weights, so a stream that changed deployments would show a wrong token."""

    def __init__(self, seed):
        super().__init__(seed)
        self.first_names, self.names, self.owners = self.names, [], {}
        self.worker_names, self.with_memory, self.room = WorkerNames(), set(), self.random.choice([1, 2, 9])
        self.changes, self._weights = Counter(), count(1)
        self.fault_rate *= 3

    def run(self, scenario):
        def pools(deployment_id, settings, plans, services, note):
            return VirtualPools(self, deployment_id, plans)

        with (
            patch("cluster.deployments.service.WorkerPools", pools),
            patch("cluster.deployments.registry.make_plans", lambda *_: self._new_plans()),
        ):
            return super().run(scenario)

    def catalog(self):
        return self.deployments.catalog()

    async def wake(self, deployment_id):
        await asyncio.sleep(self.loop.delay_s(0.002))
        for each in self.deployments.all:
            if each.id == deployment_id:
                self.changes["wake"] += each.is_asleep
                return await asyncio.shield(self._spawn(each.wake()))  # It outlives the router that has asked.
        return None

    async def _start(self):
        services = SimpleNamespace(router=VirtualRouterService(self), hosts=None)
        frontends = [VirtualFrontendService(self, index) for index in range(self.frontend_count)]
        self.deployments = Deployments(SimpleNamespace(tenants=self.limits), services, frontends, lambda line: None)
        for name in MODELS:
            self.deployments.create(self._model(name), self._new_plans()).stage = "current"
        await super()._start()
        for deployment in self.deployments.all:
            await deployment.start()
        self._spawn(self._release_unused())

    async def _release_unused(self):
        while True:
            await asyncio.sleep(0.5)
            await self.deployments.release_unused()

    def _model(self, name):
        idle_timeout_s = self.random.choice([None, 0.01, 0.2])
        return ModelSettings(
            (name,), EngineOptions(), self.settings, ChatSettings(), {}, {}, None, 1, idle_timeout_s, {}
        )

    def _new_plans(self):
        weights = f"fake-{next(self._weights)}"
        config = replace(self.config, weights_id=weights, fingerprint=weights)
        return SimpleNamespace(config=config, make=AsyncMock(), release=AsyncMock())

    def _owner(self, name):
        return self.owners[name]

    def _request(self, number):
        return replace(super()._request(number), label=self.random.choice(MODELS))

    def _pause_s(self):
        return self.random.choice([0, 0, 0.01, 0.3, 2])

    @contextmanager
    def _bound(self, frontend, request, config):
        catalog = frontend.client.catalog
        if config:
            began_on = weights_id(config, ""), system_fingerprint(config, "")
            deployment = catalog.find_for_resume(request.label, request.tenant, *began_on)
            assert deployment.config.weights_id == config.weights_id, f"{request.id} has lost its weights"
            self.changes["resume on retired weights"] += not deployment.is_current
        else:
            deployment = catalog.find(request.label, request.tenant)
        frontend.open_calls[deployment.id] += 1
        try:
            yield replace(request, deployment=deployment.id), deployment.config
        finally:
            frontend.open_calls -= Counter([deployment.id])

    def _faults(self):
        changes = [self._update, self._update, self._roll_back, self._remove]
        return super()._faults() + [lambda change=change: self._spawn(self._change(change)) for change in 2 * changes]

    async def _change(self, change):
        async with self.deployments.changing:
            with suppress(StartError, CallError):  # There is no room, or no such model.
                await change(self.random.choice(MODELS))
                self.changes[change.__name__] += 1

    async def _update(self, name):
        await self.deployments.switch(await self.deployments.prepare([self._model(name)]))

    async def _roll_back(self, name):
        await self.deployments.roll_back(name)

    async def _remove(self, name):
        await self.deployments.switch(await self.deployments.prepare([], [name]), [name])

    def check_worker_at_rest_soon(self, worker):
        """A worker that is put to sleep must have no request left. It is ended whether or not it has."""

        def check():
            scheduler = worker.node.scheduler
            if worker.process.alive and not worker.process.frozen and (scheduler.running or scheduler.waiting):
                self.problems.append("a worker that sleeps had work")
            worker.running.cancel()

        self.loop.call_later(0.5, check)

    async def check_at_rest(self):
        async with self.deployments.changing:
            await asyncio.sleep(RESUME_WAIT_S + FORGET_AFTER_S + 15)
        await super().check_at_rest()
        current = self.deployments.current
        previous = [each.previous for each in current if each.previous]
        assert set(self.deployments.all) == {*current, *previous}
        assert all(each.is_asleep for each in (*previous, *(each for each in current if each.settings.idle_timeout_s)))
        assert self.with_memory == {each.pools for each in current if not each.is_asleep}
        assert self.routing.dispatchers.keys() == {each.id for each in self.deployments.all}
        assert self.routing.degraded == [] and all(frontend.client.ready for frontend in self.frontends.values())
