"""The routing process. It imports little, since streams wait for its start when it is replaced."""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

import uvloop

from cluster.process.children import channel_to_parent
from cluster.process.garbage_collection import calm_collector
from cluster.process.logs import start_logging
from cluster.process.open_files import watch_open_files
from cluster.router_host import calls
from cluster.stores.proxy import StoreProxy
from kv_store.connector import Connector
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from router.calls import Ping
from router.dispatch.dispatcher import Dispatcher
from router.stats.metrics import Metrics, TenantMetrics
from router.stats.status import ObjectivesStatus
from router.stats.totals import TotalsFolder, sum_tenants
from worker_link.rpc import CallError

logger = logging.getLogger("router")
REPORT_WAIT_S = 0.2
COSTS_WAIT_S = 5.0
CACHE_FILL_WAIT_S = 5.0


class SupervisedRouter:
    """A dispatcher that answers the supervisor's calls."""

    _dispatcher: Dispatcher

    async def run(self) -> None:
        handlers = [
            calls.StartRouter.handled_by(self._start),
            calls.AttachWorker.handled_by(lambda call: self._dispatcher.attach(call.worker_id, *call.attachment)),
            calls.DetachWorker.handled_by(lambda call: self._dispatcher.detach(call.worker_id, call.cause)),
            calls.EmptyWorker.handled_by(self._empty_worker),
            calls.ReassignWorker.handled_by(self._reassign),
            calls.SetAdapterIds.handled_by(self._set_adapters),
            calls.GetRecent.handled_by(lambda _: self._dispatcher.recent()),
            calls.GetObjectives.handled_by(lambda _: self._objectives()),
            calls.GetMetricSamples.handled_by(lambda _: self._metric_samples()),
            calls.StopRouter.handled_by(lambda _: self._stop()),
            Ping.handled_by(lambda _: None),
        ]
        self._supervisor = await channel_to_parent(handlers)
        await self._supervisor.run()
        os._exit(0)

    async def _start(self, call: calls.StartRouter) -> None:
        """Scan the stores, connect to the workers that an earlier routing process had, and let the frontends in."""
        self._setup = setup = call.setup
        start_logging(Path(setup.log_folder), "router")
        watch_open_files()
        logger.info("the routing process is starting in process %d", os.getpid())

        def connect(spec: StoreSpec) -> Connector:
            index = setup.stores.index(spec)
            return StoreProxy(spec, index, self._supervisor) if index in setup.proxied else open_connector(spec)

        board = TotalsFolder(setup.totals_folder)
        self._dispatcher = Dispatcher(
            setup.config, setup.dispatch, setup.stores, setup.secret, self._lost, connect, board
        )
        self._set_adapters(call.adapters)
        await self._dispatcher.start()
        await asyncio.gather(*(self._reattach(*each) for each in call.workers.items()))
        with suppress(TimeoutError):  # With their reports, each stream goes back to the worker that has its KV.
            await asyncio.wait_for(self._dispatcher.registry.all_reported(), REPORT_WAIT_S)
        Path(setup.socket_path).unlink(missing_ok=True)
        self._server = await asyncio.start_unix_server(self._dispatcher.accept_frontend, setup.socket_path)
        calm_collector()

    async def _empty_worker(self, call: calls.EmptyWorker) -> None:
        if not call.for_good or call.worker_id in self._dispatcher.registry.workers:
            await self._dispatcher.drain(call.worker_id)
        if call.for_good:
            self._dispatcher.retire(call.worker_id)

    def _reassign(self, call: calls.ReassignWorker) -> None:
        try:
            self._dispatcher.reassign(call.worker_id, call.new_id, call.role)
        except ValueError:
            raise CallError(f"{call.worker_id} was lost just as it was to change role; try again") from None

    def _set_adapters(self, call: calls.SetAdapterIds) -> None:
        self._dispatcher.set_adapters(call.served_ids, call.needed_ids)

    async def _stop(self) -> None:
        """Delete what the stores should not keep. The frontends have ended their requests by now."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.idle(), CACHE_FILL_WAIT_S)
        self._server.close()
        await self._dispatcher.close()

    async def _objectives(self) -> ObjectivesStatus:
        """Return the objectives, once the workers have reported the costs from which some may be taken."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.registry.all_reported(), COSTS_WAIT_S)
        return self._dispatcher.status().objectives

    def _metric_samples(self) -> list[calls.MetricSample]:
        model_names = self._setup.frontend.served_model_names or [self._setup.config.name]
        tenants = TenantMetrics(sum_tenants(self._dispatcher.board), model_names[0])
        families = [*Metrics(self._dispatcher, model_names[0]).collect(), *tenants.collect()]
        return [(s.name, family.documentation, s.labels, s.value) for family in families for s in family.samples]

    async def _reattach(self, worker_id: str, attachment: calls.Attachment) -> None:
        try:
            async with asyncio.timeout(self._setup.dispatch.worker_timeout_s):
                await self._dispatcher.attach(worker_id, *attachment)
        except Exception as error:
            self._lost(worker_id, f"the new router cannot reach it: {error!r}")

    def _lost(self, worker_id: str, cause: str) -> None:
        self._supervisor.tell(calls.ReplaceLostWorker(worker_id, cause))


if __name__ == "__main__":
    uvloop.run(SupervisedRouter().run())
