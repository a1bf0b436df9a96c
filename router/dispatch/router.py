"""The routing process's main object. It gives each frontend's requests to the dispatchers of their deployments."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from kv_store.connector import Connector
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.errors import RequestError
from router import calls
from router.catalog import Catalog
from router.dispatch.cache_control import CacheControl
from router.dispatch.context import SharedParts
from router.dispatch.dispatcher import Dispatcher, Supervisor
from router.dispatch.exporter import Exporter
from router.dispatch.frontend_calls import cancel_requests, list_requests
from router.dispatch.kv.tier import Tier
from router.dispatch.state import ConnectedFrontend
from router.dispatch.tenants.limits import ClusterLimits
from router.dispatch.window import TICK_S
from router.dispatch.worker_registry import WATCH_INTERVAL_S
from router.messages import (
    Announcement,
    Cancel,
    FinishSample,
    FromFrontend,
    Hello,
    ImageFile,
    RequestFailed,
    Submit,
    ToFrontend,
)
from router.settings import CacheSettings
from router.stats.metrics import Collector, metrics_text
from router.stats.status import CacheStats, ClusterStatus, Status
from router.stats.totals import ModelTotals, Totals, TotalsBoard, sum_totals
from worker_link.rpc import Handler, RpcChannel
from worker_link.stream import Link, StreamLink

logger = logging.getLogger("clusterctl.router")


class Router:
    """The owner of what all the deployments share: the frontends' links, the stores, the pins and tenants' limits."""

    def __init__(
        self,
        catalog: Catalog,
        stores: Sequence[StoreSpec],
        cache: CacheSettings,
        supervisor: Supervisor,
        connect: Callable[[StoreSpec], Connector] = open_connector,
        board: TotalsBoard | None = None,
    ) -> None:
        self.board = board or TotalsBoard()
        self.dispatchers: dict[str, Dispatcher] = {}  # by deployment, in the catalog's order
        self._supervisor = supervisor
        self._tasks = BackgroundTasks()
        self._totals = ModelTotals("router", self.board, self._tasks)
        self._tiers = [
            Tier(index, connect(spec), cache.in_stores, self._on_change) for index, spec in enumerate(stores)
        ]
        self.cache = CacheControl(self._tiers, cache.pins_file, self.dispatchers)
        self._shared = SharedParts(self._tiers, ClusterLimits(), self._tasks, self.cache.shared_tokens, self._announce)
        self._frontend_channels: list[RpcChannel] = []
        self._announced = Announcement(ready=False, degraded=[], workers=[], queues={})
        self._admitting = True
        self._exporter = Exporter(self._by_model, _model_status)
        self.set_catalog(catalog)
        if self._first_totals.has_predecessor:
            self._first_totals.meters.lost_processes["router"] += 1

    @property
    def _first_totals(self) -> Totals:
        """What belongs to the whole cluster is counted under its first model."""
        return next(iter(self.dispatchers.values())).context.totals

    @property
    def degraded(self) -> list[str]:
        """List what is not as it should be, in words that may be shown without a key."""
        stores = [f"the {tier.spec.kind} store is not in use" for tier in self._tiers if tier.fault]
        absent = sorted(worker_id for each in self.dispatchers.values() for worker_id in each.registry.absent)
        return stores + [f"{worker_id} is being replaced" for worker_id in absent]

    async def start(self) -> None:
        """Check the stores, and start the background tasks. The pins are in force, so a full store keeps them."""
        await asyncio.gather(*(tier.check() for tier in self._tiers))
        self._tasks.start("worker watch", self._watch_workers)
        self._tasks.start("recent figures", self._tick)
        self._tasks.start("pinned prefixes", self.cache.maintain)
        for tier in self._tiers:
            self._tasks.start(f"{tier.spec.kind} store", tier.maintain)

    async def close(self) -> None:
        """End every request with an error, and let go of the workers and the stores."""
        self._admitting = False
        for dispatcher in self.dispatchers.values():
            dispatcher.close(RequestError("shutting_down", "the cluster shut down before the request finished"))
        await self._tasks.close()
        for channel in self._frontend_channels:
            channel.close()
        for tier in self._tiers:
            await tier.tidy()
            tier.close()

    def set_catalog(self, catalog: Catalog) -> None:
        """Have a dispatcher for each of these deployments, and for no other."""
        self._shared.limits.configure(catalog.tenants)
        earlier = self.dispatchers.copy()
        self.dispatchers.clear()
        for deployment in catalog.deployments:
            totals = self._totals.of(deployment.name)
            dispatcher = earlier.pop(deployment.id, None) or Dispatcher(
                deployment, self._shared, totals, self._supervisor
            )
            self.dispatchers[deployment.id] = dispatcher
            dispatcher.follow(deployment)
        for dispatcher in earlier.values():
            dispatcher.close(_gone())
        self.cache.follow_deployments()
        self._announce()

    async def accept_frontend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self.serve_frontend(StreamLink(reader, writer, FromFrontend))

    async def serve_frontend(self, link: Link[FromFrontend, ToFrontend]) -> None:
        """Serve one frontend until its link closes, which ends its requests."""
        self._announce()
        channel = RpcChannel(link, self._call_handlers())
        frontend = ConnectedFrontend(channel.send)
        self._frontend_channels.append(channel)
        channel.send(self._announced)
        try:
            await channel.run(partial(self._handle, frontend))
        finally:
            self._frontend_channels.remove(channel)
            self._first_totals.meters.lost_processes["frontend"] += 1
            for state in list(frontend.requests.values()):
                self.dispatchers[state.request.deployment].expect_resumes()
                if state.unfinished:
                    logger.warning("request %s is cancelled, because its frontend is gone", state.request.id)
                    state.context.totals.counters.cancelled += 1
                    state.cancel()
            self._totals.save()

    async def idle(self) -> None:
        """Wait until no request is under way."""
        for dispatcher in list(self.dispatchers.values()):
            await dispatcher.idle()

    def idle_times(self) -> dict[str, float]:
        """Return for how many seconds each deployment has been idle, if it is."""
        times = ((deployment_id, each.idle_s) for deployment_id, each in self.dispatchers.items())
        return {deployment_id: idle_s for deployment_id, idle_s in times if idle_s is not None}

    def status(self) -> ClusterStatus:
        self._totals.save()
        counters, meters = sum_totals(self.board)
        stores = [tier.status(meters.hit_tokens[tier.index], counters.prompt_tokens) for tier in self._tiers]
        models = {name: _model_status(dispatchers) for name, dispatchers in self._by_model().items()}
        return ClusterStatus(models, stores, counters, self.degraded)

    def metrics(self, tenant: str = "") -> list[Collector]:
        """Return the series of all models. `tenant` is that of the key which asks."""
        return self._exporter.collectors(tenant)

    def cache_stats(self) -> CacheStats:
        status = self.status()
        hits, prompt_tokens = status.counters.cached_tokens, status.counters.prompt_tokens
        on_workers = hits - sum(store.hit_tokens for store in status.stores)
        return CacheStats(prompt_tokens, hits, hits / max(1, prompt_tokens), on_workers, status.stores)

    def _by_model(self) -> dict[str, list[Dispatcher]]:
        """Return the dispatchers of each model's name, the current one first."""
        models: dict[str, list[Dispatcher]] = {}
        for dispatcher in self.dispatchers.values():
            models.setdefault(dispatcher.deployment.name, []).append(dispatcher)
        return models

    async def _watch_workers(self) -> None:
        while True:
            await asyncio.sleep(WATCH_INTERVAL_S)
            for dispatcher in self.dispatchers.values():
                dispatcher.registry.lose_silent_workers()

    async def _tick(self) -> None:
        while True:
            for dispatcher in self.dispatchers.values():
                dispatcher.tick()
            await asyncio.sleep(TICK_S)

    def _handle(self, frontend: ConnectedFrontend, message: Hello | Submit | FinishSample | Cancel | ImageFile) -> None:
        match message:
            case Hello():
                frontend.id = message.frontend
            case Submit():
                try:
                    self._dispatcher_for(message.request.deployment).launch(message, frontend)
                except RequestError as error:
                    frontend.send(RequestFailed(message.ticket, error.code, error.message, error.retry_after_s))
            case FinishSample() if state := frontend.requests.get(message.ticket):
                state.stop(state.samples[message.sample], message.tokens)
            case Cancel() if state := frontend.requests.get(message.ticket):
                state.cancel(message.tokens)
            case ImageFile() if state := frontend.requests.get(message.ticket):
                state.take_image_file(message.digest, message.file)

    def _dispatcher_for(self, deployment_id: str) -> Dispatcher:
        if not self._admitting:
            raise RequestError("shutting_down", "the cluster is shutting down")
        if deployment_id not in self.dispatchers:
            raise _gone()
        return self.dispatchers[deployment_id]

    def _on_change(self) -> None:
        """React to a store that has come or gone."""
        for dispatcher in self.dispatchers.values():
            dispatcher.on_change()

    def _announce(self) -> None:
        """Tell the frontends how the cluster stands, if that has changed."""
        dispatchers = self.dispatchers.values()
        announcement = Announcement(
            ready=self._admitting and any(each.ready for each in dispatchers),
            degraded=self.degraded,
            workers=[worker.address for each in dispatchers for worker in each.registry.workers.values()],
            queues={each.deployment.id: each.queue_state for each in dispatchers},
        )
        if announcement != self._announced:
            self._announced = announcement
            for channel in self._frontend_channels:
                channel.send(announcement)

    def _call_handlers(self) -> list[Handler]:
        cache, of = self.cache, self._dispatcher_for
        return [
            calls.Ping.handled_by(lambda _: None),
            calls.GetStatus.handled_by(lambda _: self.status()),
            calls.GetMetricsText.handled_by(lambda call: metrics_text(self.metrics(call.tenant))),
            calls.GetGatewayMetricsText.handled_by(lambda _: self._exporter.gateway_text()),
            calls.GetCacheStats.handled_by(lambda _: self.cache_stats()),
            calls.ListRequests.handled_by(partial(list_requests, self._frontend_channels)),
            calls.CancelRequests.handled_by(partial(cancel_requests, self._frontend_channels)),
            calls.WarmPrefix.handled_by(lambda call: cache.warm(of(call.deployment), call)),
            calls.PinPrefix.handled_by(lambda call: cache.pin(of(call.deployment), call)),
            calls.UnpinPrefix.handled_by(lambda call: cache.unpin(of(call.deployment), call)),
            calls.ListPins.handled_by(lambda _: cache.pins()),
            calls.RemovePin.handled_by(lambda call: cache.remove_pin(call.pin_id)),
            calls.ClearAllCaches.handled_by(lambda _: cache.clear()),
        ]


def _model_status(dispatchers: Sequence[Dispatcher]) -> Status:
    """Return the status of a model's first deployment, with the workers and the queues of all."""
    statuses = [dispatcher.status() for dispatcher in dispatchers]
    workers = [worker for status in statuses for worker in status.workers]
    return replace(statuses[0], workers=workers, queued=sum(status.queued for status in statuses))


def _gone() -> RequestError:
    return RequestError("model_not_found", "the request's weights are no longer served; send it again from its start")
