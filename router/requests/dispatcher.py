"""The fronts hand requests to the dispatcher, and the supervisor hands it workers. It runs on one event loop."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from kv_store.connector import Connector
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from router.kv.tier import Tier
from router.requests.admission import Admission
from router.requests.cache_control import CacheControl
from router.requests.context import Context
from router.requests.generation import Generation
from router.requests.lifecycle import RequestLifecycle
from router.requests.state import RequestState
from router.routing.policy import Policy
from router.routing.registry import WorkerRegistry
from router.routing.worker import Worker
from router.settings import DispatchSettings, Role
from router.stats.meters import Meters
from router.stats.recent import TICK_S, Recent, Window, find_bottleneck
from router.stats.status import Counters, Status, StoreStatus, WorkerStatus
from worker_link.stream import dial


class Dispatcher:
    """This class owns the queue, the workers and the stores, and starts a `RequestLifecycle` for each request."""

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
        self.meters, self._tasks = Meters(), BackgroundTasks()
        self.registry = WorkerRegistry(
            config, tiers, settings.worker_timeout_s, self._tasks, on_lost, admission.retry, self.meters.stepped
        )
        policy = Policy(settings, config.token_budget, config.layout.block_size)
        self._context = Context(config, settings, self.registry, tiers, admission, policy, Counters(), self.meters)
        self._window = Window(self.meters, config.max_num_seqs, config.num_blocks)
        self.cache = CacheControl(self._context, self._launch)
        self._secret = secret
        self._admitting = True
        self._states: set[RequestState] = set()

    @property
    def ready(self) -> bool:
        return self._admitting and bool(self.registry.workers)

    @property
    def degraded(self) -> list[str]:
        """List what is not as it should be, in words that may be shown without a key."""
        stores = [f"the {tier.spec.kind} store is not in use" for tier in self._context.tiers if tier.fault]
        return stores + [f"{worker_id} is being replaced" for worker_id in sorted(self.registry.absent)]

    async def start(self) -> None:
        """Check the stores, and start the background tasks."""
        tiers = self._context.tiers
        self.cache.restore_pins()  # first, so that adopting a full store does not evict them
        await asyncio.gather(*(tier.check() for tier in tiers))
        self._tasks.start("worker watch", self.registry.watch)
        self._tasks.start("recent figures", self._tick)
        self._tasks.start("pinned prefixes", self.cache.maintain)
        for tier in tiers:
            self._tasks.start(f"{tier.spec.kind} store", tier.maintain)

    async def close(self) -> None:
        """End every request with an error, and let go of the workers and the stores."""
        self.stop_admitting()
        for state in list(self._states):
            state.end(RequestError("shutting_down", "the cluster shut down before the request finished"))
        for worker_id in list(self.registry.workers):
            self.registry.remove(worker_id, "the cluster shut down")
        await self._tasks.close()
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

    def submit(self, request: EngineRequest) -> Generation:
        """Start a request, and return its stream. Raises RequestError if the queue is full."""
        return self._launch(request).generation

    def stop_admitting(self) -> None:
        self._admitting = False

    async def idle(self) -> None:
        """Wait until no request is under way."""
        while self._states:
            await next(iter(self._states)).ended.wait()

    async def attach(self, worker_id: str, role: Role, host: str, port: int, unreachable: Iterable[int] = ()) -> None:
        """Dial a worker and start to use it. `unreachable` holds the indexes of the stores that its host lacks."""
        self.registry.add(worker_id, role, await dial(host, port, self._secret), unreachable)

    def detach(self, worker_id: str, cause: str) -> None:
        """Stop using a worker at once. Its streams migrate."""
        self.registry.detach(worker_id, cause)

    async def drain(self, worker_id: str) -> None:
        """Move a worker's streams away, and detach it. With nowhere to go, they finish where they are."""
        worker = self._serving(worker_id)
        worker.draining = True
        worker.migrate_streams()
        if worker.remotes:
            await worker.emptied.wait()
        if not worker.lost:
            self.registry.remove(worker_id, "it was drained")

    def retire(self, worker_id: str) -> None:
        """Forget a worker that is gone for good, so that its absence is no fault."""
        self.registry.remove(worker_id, "it was retired")
        self.registry.absent.discard(worker_id)

    def reassign(self, worker_id: str, new_id: str, role: Role) -> None:
        """Put a worker in the other pool, under a name that says so. Its streams move if prompts will come."""
        worker = self._serving(worker_id)
        worker.id, worker.role = new_id, role
        self.registry.workers[new_id] = self.registry.workers.pop(worker_id)
        if role == "prefill" and any(other.role == "decode" for other in self.registry.ready):
            worker.migrate_streams()
        self._context.admission.retry()

    def status(self) -> Status:
        context, recent = self._context, self.recent()
        return Status(
            [WorkerStatus.of(worker, context.config.num_blocks) for worker in self.registry.workers.values()],
            [StoreStatus.of(tier, context.counters.prompt_tokens) for tier in context.tiers],
            replace(context.counters, task_failures=self._tasks.failures.total()),
            len(context.admission),
            recent,
            find_bottleneck(recent),
        )

    def recent(self) -> Recent:
        """Return the figures of the last few seconds."""
        ledgers = [tier.ledger for tier in self._context.tiers]
        leased = max((ledger.leased_bytes / ledger.capacity_bytes for ledger in ledgers), default=0.0)
        return self._window.read(self.registry.ready, len(self._context.admission), leased)

    async def _tick(self) -> None:
        while True:
            self._window.tick(asyncio.get_running_loop().time())
            await asyncio.sleep(TICK_S)

    def _serving(self, worker_id: str) -> Worker:
        if worker_id not in self.registry.workers:
            raise ValueError(
                f"no worker {worker_id!r} is serving; choose from {', '.join(sorted(self.registry.workers))}"
            )
        return self.registry.workers[worker_id]

    def _launch(self, request: EngineRequest) -> RequestState:
        self.check_room()
        self._context.counters.requests += 1
        state = RequestState(request, self._context, self._states.discard)
        self._states.add(state)
        state.spawn(RequestLifecycle(state).run())
        return state
