"""A deployment's LoRA adapters, which the supervisor keeps so that they outlive every router and worker."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from cluster.model_setup import ResolveAdapter
from llm_engine.checkpoint.lora.holds import AdapterHolds
from llm_engine.config import Adapter, EngineConfig
from llm_engine.spec.adapters import check_count, check_name
from llm_engine.spec.errors import StartError

IMPORT_ATTEMPTS = 3


class AdapterRegistry:
    """An adapter is copied to every host before any frontend hears its name, and stays until its last request ends."""

    def __init__(self, config: EngineConfig, publish: Callable[[], Awaitable[None]]) -> None:
        """`publish` sends the catalog, in which `served` and `unnamed_ids` are, to the router's processes."""
        self._config, self._publish = config, publish
        self._served = {adapter.name: adapter for adapter in config.adapters}
        self._unnamed: dict[str, Adapter] = {}  # by id: replaced, removed, or still being added
        self._adding = asyncio.Lock()
        self._holds = AdapterHolds()
        for adapter in config.all_adapters:
            self._holds.hold(adapter.id)

    @property
    def served(self) -> tuple[Adapter, ...]:
        return tuple(self._served.values())

    @property
    def unnamed_ids(self) -> tuple[str, ...]:
        return tuple(self._unnamed)

    def needed(self) -> tuple[Adapter, ...]:
        """Return the adapters that every host must have: those served, and those that requests may still use."""
        return *self._named(), *self._unnamed.values()

    async def add(
        self, name: str, source: str, model_names: Collection[str], copy: Callable[[Adapter], Awaitable[None]]
    ) -> Adapter:
        """Check an adapter, `copy` it to the other hosts, and name it. Raise StartError if it cannot be served."""
        check_name(name, model_names)
        async with self._adding:
            check_count(len(self._served.keys() | {name}))
            adapter = await self._import(name, source)
            self._unnamed[adapter.id] = adapter  # A host that joins during the copy gets it too.
            await self._publish()  # A worker that was about to drop the same content now keeps it.
            await copy(adapter)
            if replaced := self._served.get(name):
                self._unnamed[replaced.id] = replaced
            self._served[name] = adapter
            del self._unnamed[adapter.id]
            await self._publish()
            return adapter

    async def remove(self, name: str) -> None:
        removed = self._served.pop(name)
        self._unnamed[removed.id] = removed
        await self._publish()

    async def drop_unused(self, in_use: Callable[[], Awaitable[set[str]]]) -> None:
        """Have every host drop each adapter that has lost its name, unless it is `in_use` by a request."""
        async with self._adding:  # What is being added may have the same content.
            if not (candidates := set(self._unnamed)):
                return
            used = await in_use()
            named = {adapter.id for adapter in self._named()}  # The same content may have a second name.
            unused = candidates.difference(named, used)
            for adapter_id in unused | (candidates & named):
                del self._unnamed[adapter_id]
            if unused:
                self._holds.release(unused)
                await self._publish()

    def close(self) -> None:
        self._holds.close()

    def _named(self) -> tuple[Adapter, ...]:
        default = [self._config.default_adapter] if self._config.default_adapter else []
        return *default, *self._served.values()

    async def _import(self, name: str, source: str) -> Adapter:
        """Copy an adapter into this host's disk cache, and hold it there. Until then another process may remove it."""
        for _ in range(IMPORT_ATTEMPTS):
            adapter = await ResolveAdapter(self._config, name, source).run_in_child(source)
            if self._holds.hold(adapter.id):
                return adapter
        raise StartError(f"another process keeps removing the copy of {source} from the disk cache; stop that process")
