"""Where the fronts hand in jobs, and the supervisor hands in workers. All of it runs on one event loop."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kv_store.connector import Connector
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError
from router.dispatch.admission import Admission
from router.dispatch.cache_control import CacheControl
from router.dispatch.context import Context
from router.dispatch.fleet import Fleet
from router.dispatch.flight import Flight
from router.dispatch.policy import Policy
from router.dispatch.recent import TICK_S, Recent, Window, find_bottleneck
from router.dispatch.status import Counters, Status, StoreStatus, WorkerStatus
from router.dispatch.tier import Tier
from router.dispatch.trip import Trip
from router.dispatch.worker import Worker
from router.generation import Generation, Job
from router.settings import DispatchSettings, Role
from worker_link.stream import dial


class Dispatcher:
    def __init__(
        self,
        config: EngineConfig,
        settings: DispatchSettings,
        stores: Sequence[StoreSpec],
        secret: str,
        on_lost: Callable[[str, str], None],
        connect: Callable[[StoreSpec], Connector] = open_connector,
    ) -> None:
        """`on_lost` is told the id of a worker that must be replaced, and why."""
        admission, caching = Admission(settings), settings.store_cache and config.prefix_cache
        tiers = [Tier(index, connect(spec), caching, admission.retry) for index, spec in enumerate(stores)]
        self.fleet = Fleet(config, tiers, settings.worker_timeout_s, on_lost, admission.retry)
        policy = Policy(settings, config.token_budget, config.layout.block_size)
        self.meters = self.fleet.meters
        self._context = Context(config, settings, self.fleet, tiers, admission, policy, Counters(), self.meters)
        self._window = Window(self.meters, config.max_num_seqs, config.num_blocks)
        self.cache = CacheControl(self._context, self._launch)
        self._secret = secret
        self._admitting = True
        self._trips: set[Trip] = set()
        self._chores: list[asyncio.Task[None]] = []

    @property
    def ready(self) -> bool:
        return self._admitting and bool(self.fleet.workers)

    @property
    def degraded(self) -> list[str]:
        """What is not as it should be, in words that may be shown without a key."""
        stores = [f"the {tier.spec.kind} store is not in use" for tier in self._context.tiers if tier.fault]
        return stores + [f"{worker_id} is being replaced" for worker_id in sorted(self.fleet.absent)]

    async def start(self) -> None:
        tiers = self._context.tiers
        self.cache.restore_pins()  # first, so that adopting a full store does not evict them
        await asyncio.gather(*(tier.check() for tier in tiers))
        chores = [self.fleet.watch(), self._keep_time(), self.cache.maintain(), *(tier.maintain() for tier in tiers)]
        self._chores = [asyncio.create_task(chore) for chore in chores]

    async def close(self) -> None:
        self.stop_admitting()
        for trip in list(self._trips):
            trip.end(RequestError("shutting_down", "the cluster shut down before the request finished"))
        for worker_id in list(self.fleet.workers):
            self.fleet.remove(worker_id, "the cluster shut down")
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        for tier in self._context.tiers:
            await tier.tidy()
            tier.close()

    def check_room(self) -> None:
        """Raise what `submit` would, before any work is spent on the request."""
        try:
            if not self._admitting:
                raise RequestError("shutting_down", "the cluster is shutting down")
            self._context.admission.check_room()
        except RequestError:
            self._context.counters.refused += 1
            raise

    def submit(self, job: Job) -> Generation:
        return self._launch(job).generation

    def stop_admitting(self) -> None:
        self._admitting = False

    async def idle(self) -> None:
        while self._trips:
            await next(iter(self._trips)).ended.wait()

    async def attach(self, worker_id: str, role: Role, host: str, port: int, unreachable: Iterable[int] = ()) -> None:
        """`unreachable` holds the indexes of the stores that this worker's host cannot use."""
        self.fleet.add(worker_id, role, await dial(host, port, self._secret), unreachable)

    def detach(self, worker_id: str, cause: str) -> None:
        self.fleet.remove(worker_id, cause)

    async def drain(self, worker_id: str) -> None:
        """Move a worker's streams away, and detach it. With nowhere to go, they finish where they are."""
        worker = self._serving(worker_id)
        worker.draining = True
        worker.send_streams_away()
        if worker.legs:
            await worker.emptied.wait()
        if not worker.lost:
            self.fleet.remove(worker_id, "it was drained")

    def retire(self, worker_id: str) -> None:
        """The worker is gone for good, so its absence is no fault."""
        self.fleet.remove(worker_id, "it was retired")
        self.fleet.absent.discard(worker_id)

    def reassign(self, worker_id: str, new_id: str, role: Role) -> None:
        """Put a worker in the other pool, under a name that says so. Its streams move if prompts will come."""
        worker = self._serving(worker_id)
        worker.id, worker.role = new_id, role
        self.fleet.workers[new_id] = self.fleet.workers.pop(worker_id)
        if role == "prefill" and any(other.role == "decode" for other in self.fleet.ready):
            worker.send_streams_away()
        self._context.admission.retry()

    def status(self) -> Status:
        context, recent = self._context, self.recent()
        return Status(
            [WorkerStatus.of(worker, context.config.num_blocks) for worker in self.fleet.workers.values()],
            [StoreStatus.of(tier, context.counters.prompt_tokens) for tier in context.tiers],
            replace(context.counters),
            len(context.admission),
            recent,
            find_bottleneck(recent),
        )

    def recent(self) -> Recent:
        ledgers = [tier.ledger for tier in self._context.tiers]
        leased = max((ledger.leased_bytes / ledger.capacity_bytes for ledger in ledgers), default=0.0)
        return self._window.read(self.fleet.ready, len(self._context.admission), leased)

    async def _keep_time(self) -> None:
        while True:
            self._window.tick(asyncio.get_running_loop().time())
            await asyncio.sleep(TICK_S)

    def _serving(self, worker_id: str) -> Worker:
        if worker_id not in self.fleet.workers:
            raise ValueError(f"no worker {worker_id!r} is serving; choose from {', '.join(sorted(self.fleet.workers))}")
        return self.fleet.workers[worker_id]

    def _launch(self, job: Job) -> Trip:
        self.check_room()
        self._context.counters.requests += 1
        trip = Trip(job, self._context, self._trips.discard)
        self._trips.add(trip)
        trip.spawn(Flight(trip).run())
        return trip
