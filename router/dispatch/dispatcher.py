"""The routing process's main object. It gets requests from the frontends, and workers from the supervisor."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from kv_store.connector import Connector
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from llm_engine.config import EngineConfig
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.errors import RequestError
from router import calls
from router.dispatch.admission import AdmissionQueue
from router.dispatch.cache_control import CacheControl
from router.dispatch.kv.tier import Tier
from router.dispatch.lifecycle import RequestLifecycle
from router.dispatch.placement.policy import RoutingPolicy
from router.dispatch.seats import Seating
from router.dispatch.state import ConnectedFrontend, DispatchContext, RequestState
from router.dispatch.tenants.shares import Tenants
from router.dispatch.window import TICK_S, Window
from router.dispatch.worker import AttachedWorker
from router.dispatch.worker_registry import WorkerRegistry
from router.messages import Announcement, Cancel, FinishSample, FromFrontend, Hello, RequestFailed, Submit, ToFrontend
from router.settings import DispatchSettings, Role
from router.stats.meters import Meters
from router.stats.metrics import Metrics
from router.stats.recent import Recent, find_bottleneck
from router.stats.status import ObjectivesStatus, Status
from router.stats.totals import Totals, TotalsBoard
from worker_link.messages import KeepAdapters, Stepped
from worker_link.rpc import Handler, RpcChannel
from worker_link.stream import Link, StreamLink, dial

logger = logging.getLogger("clusterctl.router")


class Dispatcher:
    """The owner of the queue, the workers and the stores. It starts a `RequestLifecycle` for each submission."""

    def __init__(
        self,
        config: EngineConfig,
        settings: DispatchSettings,
        stores: Sequence[StoreSpec],
        secret: str,
        on_lost: Callable[[str, str], None],
        connect: Callable[[StoreSpec], Connector] = open_connector,
        board: TotalsBoard | None = None,
    ) -> None:
        """`on_lost` is told the id of a worker that must be replaced, and why."""
        self.board = board or TotalsBoard()
        self._tasks = BackgroundTasks()
        totals = Totals("router", self.board, self._tasks)
        admission = AdmissionQueue(settings, self._announce)
        caching = bool(stores) and settings.store_cache and config.prefix_cache
        tiers = [Tier(index, connect(spec), caching, self._on_change) for index, spec in enumerate(stores)]
        callbacks = on_lost, self._on_change, admission.retry_after_report, self._on_step
        self.registry = WorkerRegistry(config, tiers, settings.worker_timeout_s, self._tasks, *callbacks)
        policy = RoutingPolicy(settings, config.token_budget, config.layout.block_size)
        seating = Seating(config.layout, admission.retry)
        parts = self.registry, tiers, admission, seating, Tenants(settings.tenants), policy, totals
        self._context = DispatchContext(config, settings, *parts, caching)
        self._window = Window(totals.meters, config.max_num_seqs, config.num_blocks)
        self.cache = CacheControl(self._context, self._launch)
        self._frontend_channels: list[RpcChannel] = []
        self._announced = Announcement(ready=False, degraded=[], refusals={}, workers=[])
        self._keep_adapters = KeepAdapters([adapter.id for adapter in config.all_adapters])
        self._secret = secret
        self._admitting = True
        self._states: dict[RequestState, None] = {}

    @property
    def meters(self) -> Meters:
        """Return the meters of the whole cluster."""
        return self._context.totals.whole()[1]

    @property
    def ready(self) -> bool:
        return self._admitting and bool(self.registry.workers)

    @property
    def degraded(self) -> list[str]:
        """List what is not as it should be, in words that may be shown without a key."""
        stores = [f"the {tier.spec.kind} store is not in use" for tier in self._context.tiers if tier.fault]
        return stores + [f"{worker_id} is being replaced" for worker_id in sorted(self.registry.absent)]

    async def start(self) -> None:
        """Check the stores, and start the background tasks."""
        tiers = self._context.tiers
        self.cache.restore_pins()  # first, so that adopting a full store does not evict them
        await asyncio.gather(*(tier.check() for tier in tiers))
        self._tasks.start("worker watch", self.registry.watch)
        self._tasks.start("recent figures", self._tick)
        self._tasks.start("pinned prefixes", self.cache.maintain)
        for tier in tiers:
            self._tasks.start(f"{tier.spec.kind} store", tier.maintain)

    async def close(self) -> None:
        """End every request with an error, and let go of the workers and the stores."""
        self._admitting = False
        for state in list(self._states):
            state.end(RequestError("shutting_down", "the cluster shut down before the request finished"))
        for worker_id in list(self.registry.workers):
            self.registry.remove(worker_id, "the cluster shut down")
        await self._tasks.close()
        for channel in self._frontend_channels:
            channel.close()
        for tier in self._context.tiers:
            await tier.tidy()
            tier.close()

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
            for state in [state for state in frontend.requests.values() if state.unfinished]:
                logger.warning("request %s is cancelled, because its frontend is gone", state.request.id)
                self._context.totals.counters.cancelled += 1
                state.cancel()
            self._context.totals.save()

    async def idle(self) -> None:
        """Wait until no request is under way."""
        while self._states:
            await next(iter(self._states)).ended.wait()

    async def attach(self, worker_id: str, role: Role, host: str, port: int, unreachable: Iterable[int] = ()) -> None:
        """Dial a worker and start to use it. `unreachable` holds the indexes of the stores that its host lacks."""
        link = await dial(host, port, secret=self._secret)
        self.registry.add(worker_id, role, link, unreachable, (host, port))
        self.registry.workers[worker_id].send(self._keep_adapters)

    def set_adapters(self, served_ids: list[str], needed_ids: list[str]) -> None:
        """Put in force the pins of the served LoRA adapters alone, and have the workers keep the needed ones alone."""
        self.cache.set_adapters(served_ids)
        self._keep_adapters = KeepAdapters(needed_ids)
        for worker in self.registry.workers.values():
            worker.send(self._keep_adapters)

    def detach(self, worker_id: str, cause: str) -> None:
        """Stop using a worker at once. Its streams migrate."""
        self.registry.detach(worker_id, cause)

    async def drain(self, worker_id: str) -> None:
        """Move a worker's streams away, and detach it. With nowhere to go, they finish where they are."""
        worker = self._serving(worker_id)
        worker.draining = True
        worker.migrate_streams()
        if worker.remotes:
            await worker.emptied.wait()
        if not worker.lost:
            self.registry.remove(worker_id, "it was drained")

    def retire(self, worker_id: str) -> None:
        """Forget a worker that is gone for good, so that its absence is no fault."""
        self.registry.remove(worker_id, "it was retired")
        self.registry.absent.discard(worker_id)
        self._on_change()

    def reassign(self, worker_id: str, new_id: str, role: Role) -> None:
        """Put a worker in the other pool, under a name that says so. Its streams move if prompts will come."""
        worker = self._serving(worker_id)
        worker.id, worker.role, worker.works_as = new_id, role, role
        self.registry.workers[new_id] = self.registry.workers.pop(worker_id)
        if role == "prefill" and any(other.role == "decode" for other in self.registry.ready):
            worker.migrate_streams()
        self._on_change()

    def status(self) -> Status:
        context, recent = self._context, self.recent()
        counters, meters = context.totals.whole()
        step_s = min((each.costs_alone.decode_s(1, 0) for each in self.registry.ready if each.is_measured), default=0.0)
        return Status(
            [worker.status() for worker in self.registry.workers.values()],
            [tier.status(meters.hit_tokens[tier.index], counters.prompt_tokens) for tier in context.tiers],
            counters,
            len(context.admission),
            recent,
            find_bottleneck(recent),
            ObjectivesStatus.of(context.policy.objectives, context.settings.objectives, meters.verdicts, step_s),
        )

    def queued_of(self, tenant: str) -> int:
        share = self._context.tenants.active.get(tenant)
        return share.num_waiting if share else 0

    def recent(self) -> Recent:
        """Return the figures of the last few seconds."""
        ledgers = [tier.ledger for tier in self._context.tiers]
        leased = max((ledger.leased_bytes / ledger.capacity_bytes for ledger in ledgers), default=0.0)
        return self._window.read(self.registry.ready, len(self._context.admission), leased)

    async def _tick(self) -> None:
        while True:
            self._window.tick(asyncio.get_running_loop().time(), self.meters)
            self._on_change()
            await asyncio.sleep(TICK_S)

    def _serving(self, worker_id: str) -> AttachedWorker:
        if worker_id not in self.registry.workers:
            raise ValueError(
                f"no worker {worker_id!r} is serving; choose from {', '.join(sorted(self.registry.workers))}"
            )
        return self.registry.workers[worker_id]

    def _handle(self, frontend: ConnectedFrontend, message: Hello | Submit | FinishSample | Cancel) -> None:
        match message:
            case Hello():
                frontend.id = message.frontend
            case Submit():
                try:
                    self._launch(message, frontend)
                except RequestError as error:
                    frontend.send(RequestFailed(message.ticket, error.code, error.message, error.retry_after_s))
            case FinishSample() if state := frontend.requests.get(message.ticket):
                state.stop(state.samples[message.sample], message.tokens)
            case Cancel() if state := frontend.requests.get(message.ticket):
                state.cancel(message.tokens)

    def _launch(self, submit: Submit, frontend: ConnectedFrontend) -> RequestState:
        """Start a request, or start it again from what its frontend has. Raises RequestError if it is refused."""
        state = frontend.requests.get(submit.earlier.ticket) if submit.earlier else None
        if not state:
            if not self._admitting:
                raise RequestError("shutting_down", "the cluster is shutting down")
            request = submit.request
            if not submit.earlier:
                now_s = asyncio.get_running_loop().time()
                self._context.tenants.get(request.tenant, now_s).limits.check(request, submit.input_tokens, now_s)
                self._context.admission.check_room(request)
            if request.cache_tenant:
                request = replace(request, shared_tokens=self.cache.shared_tokens(request))
            state = RequestState(request, submit, frontend, self._context, self._states.pop)
            self._states[state] = None
        lifecycle = RequestLifecycle(state, submit)
        state.take_submission(submit)
        state.spawn(lifecycle.run())
        return state

    def _on_step(self, worker: AttachedWorker, step: Stepped) -> None:
        self._context.totals.meters.stepped(worker.works_as, step.seconds)
        self._context.policy.balance.observe_step(worker, step.prompts_s, step.streams_s)

    def _on_change(self) -> None:
        """React to a worker or a store that has come or gone, or to the time that has passed."""
        self._context.policy.update(self.registry.ready, asyncio.get_running_loop().time())
        self._context.admission.retry()
        self._announce()

    def _announce(self) -> None:
        """Tell the frontends how the cluster stands, if that has changed."""
        addresses = [worker.address for worker in self.registry.workers.values()]
        refusals, objectives = self._context.admission.refusals, self._context.policy.objectives
        announcement = Announcement(self.ready, self.degraded, refusals, addresses, objectives)
        if announcement != self._announced:
            self._announced = announcement
            for channel in self._frontend_channels:
                channel.send(announcement)

    def _call_handlers(self) -> list[Handler]:
        cache = self.cache
        return [
            calls.Ping.handled_by(lambda _: None),
            calls.GetStatus.handled_by(lambda _: (self.status(), self.degraded)),
            calls.GetMetricsText.handled_by(lambda call: Metrics(self, call.model_name, call.tenant).text()),
            calls.GetCacheStats.handled_by(lambda _: cache.stats()),
            calls.WarmPrefix.handled_by(lambda call: cache.warm(call.token_ids, call.cache_salt, call.adapter)),
            calls.PinPrefix.handled_by(lambda call: cache.pin(call.token_ids, call.cache_salt, call.adapter)),
            calls.UnpinPrefix.handled_by(lambda call: cache.unpin(call.token_ids, call.cache_salt, call.adapter)),
            calls.ListPins.handled_by(lambda _: cache.pins()),
            calls.RemovePin.handled_by(lambda call: cache.remove_pin(call.pin_id)),
            calls.ClearAllCaches.handled_by(lambda _: cache.clear()),
        ]
