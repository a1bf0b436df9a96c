"""Start the workers of the prefill and decode pools, keep them running, and change how many there are."""

import asyncio
from dataclasses import replace
from itertools import count
from typing import NoReturn

import ray

from cluster.hosts.registry import Hosts
from cluster.plans import LocalPlans
from cluster.process.service import Progress
from cluster.router_host.services import RouterService
from cluster.runtime.node_tasks import live_nodes
from cluster.runtime.placement import check_room
from cluster.settings import ClusterSettings
from cluster.workers.resizing import check_sizes, first_sizes, plan_resize
from cluster.workers.tp_group import TPGroup
from cluster.workers.worker import WorkerService
from llm_engine.spec.errors import StartError
from router.settings import Role
from worker_link.rpc import CallError

POLL_S = 0.2


class WorkerPools:
    """All the workers. Changes to the pools run one at a time."""

    def __init__(
        self, settings: ClusterSettings, hosts: Hosts, plans: LocalPlans, router: RouterService, note: Progress
    ) -> None:
        self._plans = plans
        self.workers: list[WorkerService] = []
        self._settings, self._hosts, self._router, self._note = settings, hosts, router, note
        self._restart_loops: dict[WorkerService, asyncio.Task[NoReturn]] = {}
        self._changing = asyncio.Lock()

    @property
    def pools(self) -> dict[Role, int]:
        return {role: len(self._pool(role)) for role in self._settings.pools}

    @property
    def steady(self) -> bool:
        """Tell whether every worker is ready, and no change is under way."""
        return not self._changing.locked() and all(worker.state == "ready" for worker in self.workers)

    def find(self, name: str) -> WorkerService | None:
        return next((worker for worker in self.workers if worker.name == name), None)

    async def start(self, progress: Progress) -> None:
        config, asked = self._hosts.setup.config, self._settings
        settings = replace(asked, pools=first_sizes(asked.pools, bool(config.pooling)))
        if settings.pools != asked.pools:
            self._note("An embedding model needs no decode workers, so none is started; --prefill adds workers")
        if not settings.ray_address:  # another's Ray may grow to meet the demand
            check_room(settings.ranks, config.device, ray.cluster_resources(), config.ranks_per_gpu)
        for role, size in settings.pools.items():
            for _ in range(size):
                self._add_worker(role, planned=True)
        progress("Loading the model in " + ", ".join(worker.name for worker in self.workers))
        await asyncio.gather(*(worker.start() for worker in self.workers))
        self._hosts.restrict_to_store_hosts()
        for worker in self.workers:
            self._keep(worker)

    async def scale(self, prefill: int | None = None, decode: int | None = None) -> dict[Role, int]:
        """Return once the pools have these sizes. Growth comes first, so that its failure changes nothing."""
        async with self._changing:
            now, settings = self.pools, self._settings
            wanted: dict[Role, int] = {
                "prefill": now["prefill"] if prefill is None else prefill,
                "decode": now["decode"] if decode is None else decode,
            }
            check_sizes(
                wanted, settings.dispatch.disaggregate, settings.autoscaling, bool(self._hosts.setup.config.pooling)
            )
            ready = {role: sum(worker.state == "ready" for worker in self._pool(role)) for role in now}
            steps = plan_resize(now, wanted, ready if settings.interchangeable else dict.fromkeys(now, 0))
            await self._grow(steps.add)
            for role in steps.move_to:
                donors = [worker for worker in self.workers if worker.role != role and worker.state == "ready"]
                if not donors:
                    raise CallError(f"no worker is ready to become a {role} worker; try again")
                old_name = donors[-1].name
                await donors[-1].change_role(self._free_name(role), role)
                self._note(f"{old_name} is now {donors[-1].name}")
            # Those that serve nothing go first, and then the newest.
            spare = {role: sorted(self._pool(role), key=lambda worker: worker.state != "ready") for role in now}
            leaving = [spare[role].pop() for role in steps.remove]
            if last := self._last_to_serve(leaving):
                raise CallError(f"no other worker serves, so {last.name} is kept; `clusterctl status` says why")
            await asyncio.gather(*map(self._retire, leaving))
            if wanted != now:
                self._note(f"The pools have {wanted['prefill']} prefill and {wanted['decode']} decode workers")
            return self.pools

    async def drain(self, name: str) -> None:
        """Empty a worker, and return once its replacement serves. Raise CallError if that does not come about."""
        async with self._changing:
            if not (worker := self.find(name)):
                names = ", ".join(each.name for each in self.workers)
                raise CallError(f"there is no worker {name!r}; choose from {names}")
            if worker.state != "ready":
                raise CallError(f"{name} is {worker.state}; only a ready worker can be drained")
            if failures := await self._replace([worker]):
                raise CallError(f"{name} is drained, but {failures[0]}")

    async def drain_node(self, node: str) -> list[str]:
        """Empty the node with this address or id, for good. Return the workers that it had, once they serve again."""
        async with self._changing:
            nodes = await asyncio.to_thread(live_nodes)
            chosen = {node_id for node_id, each in nodes.items() if node in (node_id, each["NodeManagerAddress"])}
            if not chosen:
                addresses = sorted({each["NodeManagerAddress"] for each in nodes.values()})
                raise CallError(f"Ray has no live node {node!r}; choose from {', '.join(addresses)}")
            if not self._hosts.usable(nodes.keys() - chosen):
                raise CallError(f"{node} is the only node that workers can run on; add one, or use `clusterctl down`")
            drained: set[str] = set()
            failures: list[str] = []
            with self._hosts.draining(chosen):
                while there := [worker for worker in self.workers if worker.tp_group.node_id in chosen]:
                    drained.update(worker.name for worker in there)
                    failures += await self._replace([worker for worker in there if worker.state == "ready"])
                    await asyncio.sleep(POLL_S)
            if failures:
                raise CallError(f"{node} is empty, but {'; '.join(failures)}")
            return sorted(drained)

    async def _replace(self, leaving: list[WorkerService]) -> list[str]:
        """Drain these ready workers, and describe each replacement that fails to start.

        If no others serve, one replacement starts first. Its failure raises CallError, and changes nothing.
        """
        successors: dict[WorkerService, WorkerService] = {}
        if last := self._last_to_serve(leaving):
            try:
                (successors[last],) = await self._grow([last.role])
            except StartError as error:
                raise CallError(f"no other worker serves or could start, so {last.name} is kept: {error}") from error

        async def drain(worker: WorkerService) -> str | None:
            if worker in successors:
                await self._retire(worker)
                await successors[worker].take_over(worker)
            elif worker.state == "ready" and (cause := await worker.drain()):
                return f"the replacement of {worker.name} did not start, and is being tried again: {cause}"
            return None

        # All at once, so that no stream moves to a neighbour that is about to go too.
        return [failure for failure in await asyncio.gather(*map(drain, leaving)) if failure]

    def _last_to_serve(self, leaving: list[WorkerService]) -> WorkerService | None:
        """Return one of these workers that serves, if none would without them."""
        ready = [worker for worker in self.workers if worker.state == "ready"]
        return ready[-1] if ready and set(ready) <= set(leaving) else None

    async def _grow(self, roles: list[Role]) -> list[WorkerService]:
        """Start a worker for each of these roles. If one fails, withdraw them all."""
        setup = self._hosts.setup
        if roles and not self._settings.ray_address:
            degrees = [setup.degree(role) for role in roles]
            ranks = sum(degrees) + sum(setup.degree(worker.role) for worker in self.workers)
            await self._hosts.own.check_room(setup.config, degrees)
            check_room(ranks, setup.config.device, ray.cluster_resources(), setup.config.ranks_per_gpu)
        added = [self._add_worker(role, planned=False) for role in roles]
        try:
            async with asyncio.TaskGroup() as starts:
                for worker in added:
                    starts.create_task(self._start_and_keep(worker))
        except ExceptionGroup as failures:
            await asyncio.gather(*map(self._retire, added))
            raise StartError(f"{failures.exceptions[0]}; the pools are as they were") from failures
        return added

    async def _start_and_keep(self, worker: WorkerService) -> None:
        await worker.start()
        self._keep(worker)

    def _add_worker(self, role: Role, planned: bool) -> WorkerService:
        """Add a worker that has yet to start. `planned` says that this host's memory was planned with it."""
        settings = self._settings

        def new_tp_group(name: str, role: Role, replacement: bool) -> TPGroup:
            sized = (planned or replacement) and not settings.ray_address  # There, it may be placed on any host.
            return TPGroup(name, role, self._hosts, self._plans, sized)

        self.workers.append(
            WorkerService(self._free_name(role), role, new_tp_group, self._router, settings.start_timeout_s)
        )
        return self.workers[-1]

    def _keep(self, worker: WorkerService) -> None:
        self._restart_loops[worker] = asyncio.create_task(worker.keep_running(self._note))

    async def _retire(self, worker: WorkerService) -> None:
        if restart_loop := self._restart_loops.pop(worker, None):
            restart_loop.cancel()
            await asyncio.wait([restart_loop])
        await worker.retire()
        self.workers.remove(worker)

    def _pool(self, role: Role) -> list[WorkerService]:
        return [worker for worker in self.workers if worker.role == role]

    def _free_name(self, role: Role) -> str:
        names = (f"{role}-{index}" for index in count())
        return next(name for name in names if not self.find(name))
