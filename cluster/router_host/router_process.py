"""This module is the routing process. It imports little, since streams wait for its start when it is replaced."""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from cluster.process.garbage_collection import calm_collector
from cluster.process.logs import start_logging
from cluster.process.open_files import watch_open_files
from cluster.process.rpc import CallError, RpcChannel
from cluster.router_host.child import RouterSetup
from cluster.stores.proxy import StoreProxy
from kv_store.connector import Connector
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from router.dispatch.dispatcher import Dispatcher
from router.settings import Role
from router.stats.metrics import Metrics
from router.stats.recent import Recent
from router.stats.totals import TotalsFolder

logger = logging.getLogger("router")
REPORT_WAIT_S = 0.2
CACHE_FILL_WAIT_S = 5.0


class SupervisedRouter:
    """This class runs the dispatcher, and its public methods answer the supervisor's calls."""

    async def run(self) -> None:
        own = (self.start, self.shut_down, self.ping, self.metrics, self.recent, self.set_adapters)
        of_workers = (self.attach, self.detach, self.drain, self.reassign, self.retire)
        self._supervisor = await RpcChannel.parent({call.__name__: call for call in (*own, *of_workers)})
        await self._supervisor.closed()
        os._exit(0)

    async def start(self, plain_setup: object, workers: dict[str, list[Any]], adapters: list[list[str]]) -> None:
        """Scan the stores, connect to the workers that an earlier routing process had, and let the frontends in."""
        setup = msgspec.convert(plain_setup, RouterSetup)
        start_logging(Path(setup.log_folder), "router", shared=True)
        watch_open_files()
        logger.info("the routing process is starting in process %d", os.getpid())

        def connect(spec: StoreSpec) -> Connector:
            index = setup.stores.index(spec)
            return StoreProxy(spec, index, self._supervisor) if index in setup.proxied else open_connector(spec)

        self._worker_timeout_s, board = setup.dispatch.worker_timeout_s, TotalsFolder(setup.totals_folder)
        self._dispatcher = Dispatcher(
            setup.config, setup.dispatch, setup.stores, setup.secret, self._lost, connect, board
        )
        self._dispatcher.set_adapters(*adapters)
        await self._dispatcher.start()
        self._metrics = Metrics(self._dispatcher, (*setup.frontend.served_model_names, setup.config.name)[0])
        await asyncio.gather(*(self._reattach(worker_id, *place) for worker_id, place in workers.items()))
        with suppress(TimeoutError):  # With their reports, each stream goes back to the worker that has its KV.
            await asyncio.wait_for(self._dispatcher.registry.all_reported(), REPORT_WAIT_S)
        Path(setup.socket_path).unlink(missing_ok=True)
        self._server = await asyncio.start_unix_server(self._dispatcher.serve_frontend, setup.socket_path)
        calm_collector()

    async def attach(self, worker_id: str, role: Role, host: str, port: int, unreachable: list[int]) -> None:
        await self._dispatcher.attach(worker_id, role, host, port, unreachable)

    async def detach(self, worker_id: str, cause: str) -> None:
        self._dispatcher.detach(worker_id, cause)

    async def drain(self, worker_id: str) -> None:
        await self._dispatcher.drain(worker_id)

    async def reassign(self, worker_id: str, new_id: str, role: Role) -> None:
        try:
            self._dispatcher.reassign(worker_id, new_id, role)
        except ValueError:
            raise CallError(f"{worker_id} was lost just as it was to change role; try again") from None

    async def retire(self, worker_id: str) -> None:
        with suppress(ValueError):  # it was not serving
            await self._dispatcher.drain(worker_id)
        self._dispatcher.retire(worker_id)

    async def set_adapters(self, served_ids: list[str], needed_ids: list[str]) -> None:
        self._dispatcher.set_adapters(served_ids, needed_ids)

    async def recent(self) -> Recent:
        return self._dispatcher.recent()

    async def shut_down(self) -> None:
        """Delete what the stores should not keep. The frontends have ended their requests by now."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.idle(), CACHE_FILL_WAIT_S)
        self._server.close()
        await self._dispatcher.close()

    async def metrics(self) -> list[tuple[str, str, dict[str, str], float]]:
        families = self._metrics.collect()
        return [(s.name, family.documentation, s.labels, s.value) for family in families for s in family.samples]

    async def ping(self) -> None:
        """Answer, to show that the event loop turns."""

    async def _reattach(self, worker_id: str, *attachment: Any) -> None:
        try:
            await asyncio.wait_for(self.attach(worker_id, *attachment), self._worker_timeout_s)
        except Exception as error:
            self._lost(worker_id, f"the new router cannot reach it: {error!r}")

    def _lost(self, worker_id: str, cause: str) -> None:
        self._supervisor.tell("lost", worker_id, cause)


if __name__ == "__main__":
    uvloop.run(SupervisedRouter().run())
