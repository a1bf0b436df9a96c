"""One frontend's process. It imports neither Ray nor torch, and ends when the supervisor does."""

import asyncio
import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvloop

from cluster.process.children import channel_to_parent
from cluster.process.garbage_collection import calm_collector
from cluster.process.logs import start_logging
from cluster.process.open_files import watch_open_files
from cluster.router_host import calls
from router.calls import Ping
from router.catalog import Catalog
from router.frontend.router_client import RouterClient, dial_router
from router.frontend.server import Frontends
from router.stats.totals import TotalsFolder
from worker_link.rpc import Result, RpcCall
from worker_link.stream import dial

logger = logging.getLogger("router")
FLUSH_S = 0.1


class SupervisedFrontend:
    """An HTTP and a gRPC server that answer the supervisor's calls. It is their `SupervisorClient` too."""

    _listening = False

    async def run(self) -> None:
        handlers = [
            calls.StartFrontend.handled_by(lambda call: self._start(call.name, call.setup, call.catalog)),
            calls.OpenPorts.handled_by(lambda _: self._open_ports()),
            calls.SetCatalog.handled_by(lambda call: self._frontends.models.set_catalog(call.catalog)),
            calls.GetInUse.handled_by(lambda _: self._frontends.models.in_use()),
            calls.StopFrontend.handled_by(self._stop),
            Ping.handled_by(lambda _: self._router.supervisor_heartbeat.beat()),
        ]
        self._supervisor = await channel_to_parent(handlers)
        await self._supervisor.run()
        os._exit(0)

    async def call(self, call: RpcCall[Result]) -> Result:
        async with self._router.supervisor_heartbeat.while_heard():
            return await self._supervisor.call(call)

    async def _start(self, name: str, setup: calls.RouterSetup, catalog: Catalog) -> None:
        """Load the tokenizers, and connect to the routing process."""
        start_logging(Path(setup.log_folder), "router")
        watch_open_files()
        logger.info("%s is starting in process %d", name, os.getpid())
        dials = partial(dial_router, setup.socket_path), partial(dial, secret=setup.secret)
        board = TotalsFolder(setup.totals_folder)
        self._router: RouterClient = RouterClient(name, catalog, board, *dials)
        self._frontends: Frontends = Frontends(setup.frontend, self._router, self)
        await self._frontends.models.set_catalog(catalog)
        await self._router.start()

    async def _open_ports(self) -> None:
        self._listening = True
        await self._frontends.start()
        self._router.watch_supervisor()  # The supervisor's pings begin now.
        calm_collector()

    async def _stop(self, call: calls.StopFrontend) -> None:
        if not self._listening:
            return
        self._frontends.fail_readiness()
        await asyncio.sleep(call.delay_s)
        self._router.stop_admitting()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._router.idle(), call.grace_s)
        await self._router.close()
        await asyncio.sleep(FLUSH_S)
        await self._frontends.close()


if __name__ == "__main__":
    uvloop.run(SupervisedFrontend().run())
