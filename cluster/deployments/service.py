"""One deployment, as the supervisor keeps it: its pools, its adapters, and whether it sleeps."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Literal

from cluster.deployments.adapters import AdapterRegistry
from cluster.plans import LocalPlans
from cluster.process.service import Progress
from cluster.runtime.placement import NoRoomError
from cluster.settings import ModelSettings
from cluster.workers.autoscaling import Autoscaler
from cluster.workers.pools import PoolServices, WorkerPools
from cluster.workers.resizing import usable_targets
from llm_engine.planning.sizing import describe_capacity
from llm_engine.spec.errors import StartError
from llm_engine.weights_id import system_fingerprint, weights_id
from router.catalog import Deployment
from router.stats.recent import Recent

Stage = Literal["new", "current", "retired"]
"""A deployment is new until its names point to it, and retired once they no longer do."""


class DeploymentService:
    """The owner of a deployment's workers. It is awake from its creation, and has workers from its `start`."""

    def __init__(
        self,
        deployment_id: str,
        settings: ModelSettings,
        plans: LocalPlans,
        services: PoolServices,
        publish: Callable[[], Awaitable[None]],
        note: Progress,
    ) -> None:
        """`publish` sends the catalog to the router's processes. Raise StartError if the settings do not suit."""
        self.id, self.plans, self.config = deployment_id, plans, plans.config
        self.stage: Stage = "new"
        self.is_asleep = False
        self.last_error = ""  # why it could not be woken
        self.previous: DeploymentService | None = None  # what a rollback returns to
        self._router, self._publish, self._note = services.router, publish, note
        self.adapters = AdapterRegistry(self.config, publish)
        plans.needed_adapters = self.adapters.needed
        self.pools = WorkerPools(deployment_id, settings, plans, services, note)
        self.configure(settings)

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def state(self) -> Literal["serving", "sleeping", "waking", "unavailable"]:
        if any(worker.state == "ready" for worker in self.pools.workers):
            return "serving"
        if self.is_asleep:
            return "waking" if any(worker.state == "starting" for worker in self.pools.workers) else "sleeping"
        return "unavailable"

    def configure(self, settings: ModelSettings) -> None:
        """Take settings that differ only in what the running workers do not depend on."""
        targets = usable_targets(settings.autoscaling, bool(self.config.pooling))
        self.settings = self.pools.settings = replace(settings, autoscaling=targets)
        self.autoscaler = Autoscaler(targets, self.pools, self._recent, self._note) if targets else None

    def record(self) -> Deployment:
        """Return its entry in the catalog."""
        return Deployment(
            id=self.id,
            names=self.settings.names,
            config=replace(self.config, adapters=self.adapters.served),
            dispatch=replace(self.settings.dispatch, kv_shards=self.config.kv_shards),
            chat=self.settings.chat,
            is_current=self.stage == "current",
            is_asleep=self.is_asleep,
            unnamed_adapter_ids=self.adapters.unnamed_ids,
        )

    def describe(self) -> dict[str, Any]:
        """Return its entry in `clusterctl model list --json`."""
        config = self.config
        adapter_id = config.default_adapter.id if config.default_adapter else ""
        return {
            "name": self.name,
            "names": self.settings.names,
            "model": config.name,
            "state": self.state,
            "task": config.task,
            "system_fingerprint": system_fingerprint(config, adapter_id),
            "weights_id": weights_id(config, adapter_id),
            "max_model_len": config.max_model_len,
            "prefill": self.pools.sizes["prefill"],
            "decode": self.pools.sizes["decode"],
            "idle_timeout_s": self.settings.idle_timeout_s or 0.0,
            "adapters": [adapter.name for adapter in self.adapters.served],
            "previous_model": self.previous.config.name if self.previous else "",
            "last_error": self.last_error,
            "notes": config.notes,
        }

    def describe_workers(self) -> list[dict[str, Any]]:
        """Return its entries in the workers of `clusterctl status --json`."""
        workers = sorted(
            self.pools.workers, key=lambda worker: (worker.role != "prefill", len(worker.name), worker.name)
        )
        state = {"state": "draining"} if self.stage == "retired" else {}
        return [worker.describe() | {"model": self.name} | state for worker in workers]

    async def report_start(self) -> None:
        """Tell the user of the pools, the KV caches and the objectives."""
        config, workers = self.config, self.pools.workers
        if self.pools.sizes != self.settings.pools:
            kind = "A reranker" if config.task == "rerank" else "An embedding model"
            self._note(f"{kind} needs no decode workers, so none is started; --prefill adds workers")
        blocks = {each.name: each.tp_group.claim.blocks for each in workers}
        cache = f"{'int8 ' if config.layout.int8 else ''}KV cache"
        if config.is_encoder:
            self._note(f"An encoder has no KV cache; an input may have {config.max_model_len:,} tokens")
        for size in dict.fromkeys(filter(None, blocks.values())):
            names = [name for name in blocks if blocks[name] == size]
            whose = f"Each worker's {cache}" if len(names) == len(blocks) else f"The {cache} of {', '.join(names)}"
            capacity = describe_capacity(config, size * config.layout.block_bytes)
            self._note(f"{whose}: {capacity}; a request may have {config.max_model_len:,}")
        if objectives := await self._router.objectives(self.id):
            self._note(f"Objectives: {objectives.summary}")

    async def start(self, progress: Progress = lambda _: None) -> None:
        """Start its workers unless it has some, or raise StartError and start none."""
        async with self.pools.changing:
            if not self.pools.workers:
                await self.pools.start(progress)
            if self.is_asleep:
                self.is_asleep, self.last_error = False, ""
                await self._publish()
                self._note("Its workers have woken")

    async def wake(self) -> None:
        """Start a sleeping deployment's workers, unless other models need the memory. Raise StartError if they fail."""
        try:
            if self.is_asleep:
                await self.start()
        except StartError as error:
            if self.last_error != str(error):
                self._note(f"Cannot wake: {error}")
            self.last_error = str(error)
            if not isinstance(error, NoRoomError):
                raise

    async def sleep(self, after_idle_s: float) -> bool:
        """Give up the workers, if no request has come for so long and nothing changes them. Return whether it has."""
        if self.is_asleep or self.pools.changing.locked():
            return False
        async with self.pools.changing:
            if not await self._router.put_to_sleep(self.id, after_idle_s):
                return False
            self.is_asleep = True  # No other catalog may be sent between the router's answer and this.
            await asyncio.gather(self._publish(), self.pools.stop())
        return True

    async def close(self) -> None:
        """Free all that it holds. It must have left the catalog."""
        async with self.pools.changing:
            await self.pools.stop()
            await self.plans.release()
            self.adapters.close()

    async def _recent(self) -> Recent | None:
        return await self._router.recent(self.id)
