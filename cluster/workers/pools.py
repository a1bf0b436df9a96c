"""Start the workers of one deployment's prefill and decode pools, keep them running, and change how many there are."""

import asyncio
from collections.abc import Awaitable, Collection
from dataclasses import dataclass
from typing import NoReturn

from cluster.hosts.budget import Claim
from cluster.hosts.registry import Hosts
from cluster.plans import LocalPlans
from cluster.process.service import Progress
from cluster.router_host.services import RouterService
from cluster.settings import ModelSettings
from cluster.workers.names import WorkerNames
from cluster.workers.resizing import check_sizes, first_sizes, plan_resize
from cluster.workers.tp_group import TPGroup
from cluster.workers.worker import WorkerService
from llm_engine.spec.errors import StartError
from router.settings import Role
from worker_link.rpc import CallError


@dataclass(frozen=True)
class PoolServices:
    """What the pools of all the deployments share."""

    hosts: Hosts
    router: RouterService
    names: WorkerNames
    start_timeout_s: float


class WorkerPools:
    """One deployment's workers. Changes run one at a time, under `changing`."""

    def __init__(
        self, deployment_id: str, settings: ModelSettings, plans: LocalPlans, services: PoolServices, note: Progress
    ) -> None:
        self.settings = settings
        self.sizes = first_sizes(settings.pools, bool(plans.config.pooling))  # They outlast a sleep.
        self.workers: list[WorkerService] = []
        self.changing = asyncio.Lock()
        self._deployment_id, self._plans, self._services, self._note = deployment_id, plans, services, note
        self._restart_loops: dict[WorkerService, asyncio.Task[NoReturn]] = {}

    @property
    def steady(self) -> bool:
        """Tell whether there are workers, every one is ready, and no change is under way."""
        return not self.changing.locked() and {worker.state for worker in self.workers} == {"ready"}

    def find(self, name: str) -> WorkerService | None:
        return next((worker for worker in self.workers if worker.name == name), None)

    def uses(self, address: str) -> bool:
        return any(worker.tp_group.host and worker.tp_group.host.address == address for worker in self.workers)

    def on_nodes(self, node_ids: Collection[str]) -> list[WorkerService]:
        return [worker for worker in self.workers if worker.tp_group.node_id in node_ids]

    async def start(self, progress: Progress) -> None:
        """Start all the workers, or raise StartError and start none. The caller holds `changing`."""
        await self._grow([role for role, size in self.sizes.items() for _ in range(size)], progress)
        self._services.hosts.restrict_to_store_hosts()

    async def stop(self) -> None:
        """End all the workers. The caller holds `changing`."""
        await asyncio.gather(*map(self._retire, self.workers.copy()))

    async def scale(self, prefill: int | None = None, decode: int | None = None) -> dict[Role, int]:
        """Return once the pools have these sizes. Growth comes first, so that its failure changes nothing.

        Pools that sleep take the sizes when they wake.
        """
        async with self.changing:
            now, settings = self.sizes, self.settings
            wanted: dict[Role, int] = {
                "prefill": now["prefill"] if prefill is None else prefill,
                "decode": now["decode"] if decode is None else decode,
            }
            check_sizes(wanted, settings.dispatch.disaggregate, settings.autoscaling, bool(self._plans.config.pooling))
            if not self.workers:
                degrees = [self._plans.degree(role) for role, size in wanted.items() for _ in range(size)]
                await self._services.hosts.check_fit(self._deployment_id, self._plans.config, degrees)
                self.sizes = wanted
                return wanted
            try:
                await self._resize(wanted)
            finally:
                self.sizes = {role: len(self._pool(role)) for role in now}
            if wanted != now:
                self._note(f"The pools have {wanted['prefill']} prefill and {wanted['decode']} decode workers")
            return self.sizes

    async def drain(self, name: str) -> None:
        """Empty a worker, and return once its replacement serves. Raise CallError if that does not come about."""
        async with self.changing:
            if not (worker := self.find(name)):
                raise CallError(f"{name} has left the pools meanwhile")
            if worker.state != "ready":
                raise CallError(f"{name} is {worker.state}; only a ready worker can be drained")
            if failures := await self._replace([worker]):
                raise CallError(f"{name} is drained, but {failures[0]}")

    async def leave_nodes(self, node_ids: Collection[str]) -> list[str]:
        """Drain the ready workers on these nodes, and describe each replacement that fails to start."""
        async with self.changing:
            return await self._replace([worker for worker in self.on_nodes(node_ids) if worker.state == "ready"])

    async def _resize(self, wanted: dict[Role, int]) -> None:
        ready = {role: sum(worker.state == "ready" for worker in self._pool(role)) for role in wanted}
        steps = plan_resize(self.sizes, wanted, ready if self.settings.interchangeable else dict.fromkeys(wanted, 0))
        try:
            await self._grow(steps.add)
        except StartError as error:
            raise StartError(f"{error}; the pools are as they were") from error
        for role in steps.move_to:
            donors = [worker for worker in self.workers if worker.role != role and worker.state == "ready"]
            if not donors:
                raise CallError(f"no worker is ready to become a {role} worker; try again")
            old_name, new_name = donors[-1].name, self._services.names.take(role)
            await self._rename(donors[-1], new_name, donors[-1].change_role(new_name, role))
            self._note(f"{old_name} is now {new_name}")
        # Those that serve nothing go first, and then the newest.
        spare = {role: sorted(self._pool(role), key=lambda worker: worker.state != "ready") for role in wanted}
        leaving = [spare[role].pop() for role in steps.remove]
        if last := self._last_to_serve(leaving):
            raise CallError(f"no other worker serves, so {last.name} is kept; `clusterctl status` says why")
        await asyncio.gather(*map(self._retire, leaving))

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
            if successor := successors.get(worker):
                await self._end(worker)
                await self._rename(successor, worker.name, successor.take_over(worker))
            elif worker.state == "ready" and (cause := await worker.drain()):
                return f"the replacement of {worker.name} did not start, and is being tried again: {cause}"
            return None

        # All at once, so that no stream moves to a neighbour that is about to go too.
        return [failure for failure in await asyncio.gather(*map(drain, leaving)) if failure]

    def _last_to_serve(self, leaving: list[WorkerService]) -> WorkerService | None:
        """Return one of these workers that serves, if none would without them."""
        ready = [worker for worker in self.workers if worker.state == "ready"]
        return ready[-1] if ready and set(ready) <= set(leaving) else None

    async def _grow(self, roles: list[Role], progress: Progress = lambda _: None) -> list[WorkerService]:
        """Start a worker for each of these roles. If one fails, withdraw them all, and raise its error."""
        if not roles:
            return []
        degrees = [self._plans.degree(role) for role in roles]
        claims = await self._services.hosts.claim_room(self._deployment_id, self._plans.config, degrees)
        added = [self._add_worker(role, claim) for role, claim in zip(roles, claims, strict=True)]
        progress("Loading the model in " + ", ".join(worker.name for worker in added))
        try:
            async with asyncio.TaskGroup() as starts:
                for worker in added:
                    starts.create_task(self._start_and_keep(worker))
        except ExceptionGroup as failures:
            await asyncio.gather(*map(self._retire, added))
            raise failures.exceptions[0] from None
        return added

    async def _start_and_keep(self, worker: WorkerService) -> None:
        await worker.start()
        self._restart_loops[worker] = asyncio.create_task(worker.keep_running(self._note))

    def _add_worker(self, role: Role, claim: Claim) -> WorkerService:
        """Add a worker that has yet to start."""
        services = self._services

        def new_tp_group(name: str, role: Role) -> TPGroup:
            return TPGroup(name, role, self.settings.name, services.hosts, self._plans, claim)

        name = services.names.take(role)
        self.workers.append(
            WorkerService(name, role, self._deployment_id, new_tp_group, services.router, services.start_timeout_s)
        )
        return self.workers[-1]

    async def _rename(self, worker: WorkerService, taken_name: str, renaming: Awaitable[None]) -> None:
        """Await what may give a worker a name that is taken for it, and free the name that it then does not have."""
        old_name = worker.name
        try:
            await renaming
        finally:
            self._services.names.release(taken_name if worker.name == old_name else old_name)

    async def _retire(self, worker: WorkerService) -> None:
        await self._end(worker)
        self._services.names.release(worker.name)

    async def _end(self, worker: WorkerService) -> None:
        """End a worker for good. Its name stays taken."""
        if restart_loop := self._restart_loops.pop(worker, None):
            restart_loop.cancel()
            await asyncio.wait([restart_loop])
        await worker.retire()
        self.workers.remove(worker)

    def _pool(self, role: Role) -> list[WorkerService]:
        return [worker for worker in self.workers if worker.role == role]
