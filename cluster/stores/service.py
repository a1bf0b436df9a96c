"""Restart a store server that the cluster owns whenever it exits or hangs."""

import asyncio

from cluster.process.hangs import hung
from cluster.process.service import Service, first_of
from cluster.stores.servers import Store
from kv_store.spec import StoreSpec

POLL_S = 0.5


class StoreService(Service):
    def __init__(self, store: Store, start_timeout_s: float) -> None:
        super().__init__(f"the {store.spec.kind} store", start_timeout_s)
        self.store = store

    @property
    def spec(self) -> StoreSpec:
        return self.store.spec

    def describe(self) -> dict[str, object]:
        return {"pid": self.store.pid, "restarts": self.restarts, "last_error": self.last_error}

    async def _start(self) -> None:
        await asyncio.to_thread(self.store.start)

    async def _ended(self) -> str:
        if self.store.pid is None:
            await asyncio.Event().wait()  # The router finds out by itself when the user's server is back.
        return await first_of(self._exited(), hung(lambda: asyncio.to_thread(self.store.ping), self.store.pid))

    async def _exited(self) -> str:
        while self.store.alive():
            await asyncio.sleep(POLL_S)
        return "its process ended"

    async def _clean_up(self) -> None:
        await asyncio.to_thread(self.store.stop)
