"""The supervisor keeps the list of LoRA adapters here, so that it outlives every router and worker."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from typing import BinaryIO

from cluster.model_setup import resolve_adapter
from cluster.process.rpc import CallError
from llm_engine.checkpoint.lora.content import hold_adapter
from llm_engine.spec.adapters import check_count, check_name
from llm_engine.spec.config import Adapter, EngineConfig


class AdapterRegistry:
    """An adapter is copied to every host before any front hears its name. A removal only takes the name away."""

    def __init__(self, config: EngineConfig, served_names: Collection[str], request_timeout_s: float) -> None:
        self._config, self._model_names, self._timeout_s = config, (*served_names, config.name), request_timeout_s
        self._served = {adapter.name: adapter for adapter in config.adapters}
        self._unnamed: dict[Adapter, float] = {}  # with the time until which a request may still use each
        self._adding = asyncio.Lock()
        self._held: dict[str, BinaryIO] = {}
        self._hold_needed()

    @property
    def served(self) -> tuple[Adapter, ...]:
        return tuple(self._served.values())

    def needed(self) -> tuple[Adapter, ...]:
        """Return the adapters that a new host must have: those served, and those that requests may still use."""
        self._unnamed = {adapter: until for adapter, until in self._unnamed.items() if until > time.monotonic()}
        own = [self._config.default_adapter] if self._config.default_adapter else []
        return *own, *self.served, *self._unnamed

    async def add(self, name: str, source: str, copy: Callable[[Adapter], Awaitable[None]]) -> Adapter:
        """Check an adapter, `copy` it to the other hosts, and name it. Raise StartError if it cannot be served."""
        check_name(name, self._model_names)
        async with self._adding:
            check_count(len(self._served.keys() | {name}))
            adapter = await resolve_adapter(self._config, name, source)
            self._keep(adapter)  # A host that joins during the copy gets it too.
            await copy(adapter)
            if replaced := self._served.get(name):
                self._keep(replaced)
            self._served[name] = adapter
            return adapter

    def remove(self, name: str) -> None:
        if name not in self._served:
            raise CallError(f"there is no adapter {name!r:.200}; `clusterctl lora list` shows them")
        self._keep(self._served.pop(name))

    def _keep(self, adapter: Adapter) -> None:
        self._unnamed[adapter] = time.monotonic() + self._timeout_s
        self._hold_needed()

    def _hold_needed(self) -> None:
        """Keep the disk cache from pruning the adapters that are needed, and let it prune the others."""
        needed = {adapter.id for adapter in self.needed()}
        for adapter_id in self._held.keys() - needed:
            self._held.pop(adapter_id).close()
        self._held |= {adapter_id: hold_adapter(adapter_id) for adapter_id in needed - self._held.keys()}
