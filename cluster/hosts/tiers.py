"""Start a cluster's stores, and number them as the tiers that the router and the workers know."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol
from urllib.parse import urlsplit

from cluster.hosts.stores import HostStore, other_hosts
from cluster.process.service import Progress
from cluster.runtime.node_tasks import Node, address_of
from cluster.settings import ClusterSettings
from cluster.stores.servers import capacity_on_host, note_on_small_store, plan_stores, shared_store_bytes, sizing_config
from cluster.stores.service import StoreService
from kv_store.spec import StoreSpec
from llm_engine.config import EngineConfig
from llm_engine.planning.sizing import describe_capacity
from llm_engine.spec.background import BackgroundTasks


class PlannedModel(Protocol):
    """What the sizes of the stores depend on."""

    config: EngineConfig

    def store_bytes(self, address: str) -> int | None: ...


class Tiers:
    """The stores, sized for the models that the cluster starts with."""

    def __init__(
        self, settings: ClusterSettings, models: Sequence[PlannedModel], note: Progress, background: BackgroundTasks
    ) -> None:
        self.own: list[StoreService] = []  # those that this host runs or reaches
        self._all: list[StoreService | HostStore] = []
        self._settings, self._models, self._note, self._background = settings, models, note, background
        self._config = sizing_config([model.config for model in models])

    @property
    def specs(self) -> tuple[StoreSpec, ...]:
        return tuple(tier.spec for tier in self._all)

    @property
    def of_other_hosts(self) -> dict[int, HostStore]:
        return {index: tier for index, tier in enumerate(self._all) if isinstance(tier, HostStore)}

    async def start(self) -> None:
        settings, config = self._settings, self._config
        sizing = settings.store_size_bytes, config, settings.run_folder, settings.store_password, config.store_bytes
        stores = await asyncio.to_thread(plan_stores, settings.stores, *sizing)
        self.own = [StoreService(store, settings.start_timeout_s) for store in stores]
        await asyncio.gather(*(service.start() for service in self.own))
        of_model = f" of {config.name}" if len(self._models) > 1 and not config.is_encoder else ""
        for store in stores:
            self._note(f"Store {store.spec.kind}: {describe_capacity(config, store.spec.capacity_bytes)}{of_model}")
            if note := note_on_small_store([model.config for model in self._models], store.spec):
                self._note(note)
        # Router and workers know a tier by its index, so the hosts that can have one are fixed here.
        nodes = await asyncio.to_thread(other_hosts) if settings.ray_address else []
        for text, service in zip(settings.stores, self.own, strict=True):
            self._all.append(service)
            if service.spec.owned and service.spec.kind == "vineyard":
                self._all += [self._host_store(text, service.spec, node) for node in nodes]

    def describe(self, own_address: str) -> list[dict[str, Any]]:
        return [{"host": urlsplit(tier.spec.url).hostname or own_address} | tier.describe() for tier in self._all]

    def _host_store(self, text: str, spec: StoreSpec, node: Node) -> HostStore:
        """Return another host's tier of this `--store`. Unless that host has made a plan, it has this host's size."""
        settings = self._settings
        most_bytes = shared_store_bytes(model.store_bytes(address_of(node)) for model in self._models)
        if most_bytes is not None:
            size_bytes = capacity_on_host(text, settings.store_size_bytes, self._config, most_bytes)
            spec = replace(spec, capacity_bytes=size_bytes)
        return HostStore(spec, node, self._note, self._background, settings.start_timeout_s)
