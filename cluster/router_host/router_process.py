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
from router.dispatch.router import Router
from router.stats.metrics import TenantMetrics, merge_families
from router.stats.status import ObjectivesStatus
from router.stats.totals import TotalsFolder, sum_tenants
from worker_link.rpc import CallError
from worker_link.stream import dial

logger = logging.getLogger("router")
REPORT_WAIT_S = 0.2
COSTS_WAIT_S = 5.0
CACHE_FILL_WAIT_S = 5.0


class SupervisedRouter:
    """A router that answers the supervisor's calls. It is its dispatchers' `Supervisor` too."""

    _router: Router

    async def run(self) -> None:
        handlers = [
            calls.StartRouter.handled_by(self._start),
            calls.SetCatalog.handled_by(lambda call: self._router.set_catalog(call.catalog)),
            calls.AttachWorker.handled_by(lambda call: self._attach(call.worker_id, call.attachment)),
            calls.DetachWorker.handled_by(self._detach),
            calls.EmptyWorker.handled_by(self._empty_worker),
            calls.ReassignWorker.handled_by(self._reassign),
            calls.TryOut.handled_by(lambda call: self._of(call.deployment_id).try_out()),
            calls.GetIdleTimes.handled_by(lambda _: self._router.idle_times()),
            calls.PutToSleep.handled_by(lambda call: self._of(call.deployment_id).sleep(call.after_idle_s)),
            calls.GetRecent.handled_by(lambda call: self._of(call.deployment_id).recent()),
            calls.GetObjectives.handled_by(lambda call: self._objectives(self._of(call.deployment_id))),
            calls.GetMetricSamples.handled_by(lambda _: self._metric_samples()),
            calls.StopRouter.handled_by(lambda _: self._stop()),
            Ping.handled_by(lambda _: None),
        ]
        self._supervisor = await channel_to_parent(handlers)
        await self._supervisor.run()
        os._exit(0)

    def replace_worker(self, worker_id: str, cause: str) -> None:
        self._supervisor.tell(calls.ReplaceLostWorker(worker_id, cause))

    async def wake(self, deployment_id: str) -> None:
        await self._supervisor.call(calls.WakeDeployment(deployment_id))

    async def _start(self, call: calls.StartRouter) -> None:
        """Scan the stores, connect to the workers that an earlier routing process had, and let the frontends in."""
        self._setup = setup = call.setup
        start_logging(Path(setup.log_folder), "router")
        watch_open_files()
        logger.info("the routing process is starting in process %d", os.getpid())

        def connect(spec: StoreSpec) -> Connector:
            index = setup.stores.index(spec)
            return StoreProxy(spec, index, self._supervisor) if index in setup.proxied else open_connector(spec)

        self._router = Router(call.catalog, setup.stores, setup.cache, self, connect, TotalsFolder(setup.totals_folder))
        await self._router.start()
        await asyncio.gather(*(self._reattach(*each) for each in call.workers.items()))
        with suppress(TimeoutError):  # With their reports, each stream goes back to the worker that has its KV.
            async with asyncio.timeout(REPORT_WAIT_S):
                for dispatcher in self._router.dispatchers.values():
                    await dispatcher.registry.all_reported()
        Path(setup.socket_path).unlink(missing_ok=True)
        self._server = await asyncio.start_unix_server(self._router.accept_frontend, setup.socket_path)
        calm_collector()

    def _of(self, deployment_id: str) -> Dispatcher:
        return self._router.dispatchers[deployment_id]

    def _serving(self, worker_id: str) -> Dispatcher | None:
        return next((each for each in self._router.dispatchers.values() if worker_id in each.registry.workers), None)

    async def _attach(self, worker_id: str, attachment: calls.Attachment) -> None:
        deployment_id, role, host, port, unreachable = attachment
        link = await dial(host, port, secret=self._setup.secret)
        self._of(deployment_id).attach(worker_id, role, link, (host, port), unreachable)

    async def _reattach(self, worker_id: str, attachment: calls.Attachment) -> None:
        if dispatcher := self._router.dispatchers.get(attachment.deployment_id):  # Else it is about to be ended.
            try:
                async with asyncio.timeout(dispatcher.deployment.dispatch.worker_timeout_s):
                    await self._attach(worker_id, attachment)
            except Exception as error:
                self.replace_worker(worker_id, f"the new router cannot reach it: {error!r}")

    def _detach(self, call: calls.DetachWorker) -> None:
        for dispatcher in self._router.dispatchers.values():
            dispatcher.detach(call.worker_id, call.cause)

    async def _empty_worker(self, call: calls.EmptyWorker) -> None:
        if dispatcher := self._serving(call.worker_id):
            await dispatcher.drain(call.worker_id)
        elif not call.for_good:
            raise CallError(f"{call.worker_id} was lost just as it was to be drained")
        for each in self._router.dispatchers.values() if call.for_good else ():
            each.retire(call.worker_id)

    def _reassign(self, call: calls.ReassignWorker) -> None:
        if not (dispatcher := self._serving(call.worker_id)):
            raise CallError(f"{call.worker_id} was lost just as it was to change role; try again")
        dispatcher.reassign(call.worker_id, call.new_id, call.role)

    async def _stop(self) -> None:
        """Delete what the stores should not keep. The frontends have ended their requests by now."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._router.idle(), CACHE_FILL_WAIT_S)
        self._server.close()
        await self._router.close()

    async def _objectives(self, dispatcher: Dispatcher) -> ObjectivesStatus:
        """Return the objectives, once the workers have reported the costs from which some may be taken."""
        with suppress(TimeoutError):
            await asyncio.wait_for(dispatcher.registry.all_reported(), COSTS_WAIT_S)
        return dispatcher.status().objectives

    def _metric_samples(self) -> list[calls.MetricSample]:
        names = dict.fromkeys(each.deployment.name for each in self._router.dispatchers.values())
        tenants = (TenantMetrics(sum_tenants(self._router.board, model=name), name) for name in names)
        families = merge_families([*self._router.metrics(), *tenants])
        return [(s.name, family.documentation, s.labels, s.value) for family in families for s in family.samples]


if __name__ == "__main__":
    uvloop.run(SupervisedRouter().run())
