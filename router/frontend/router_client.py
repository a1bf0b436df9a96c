"""A frontend's links: to the routing process, and to each worker for its tokens.

A frontend outlives the routing process: the successor is sent every request that is still open, with its tokens so far.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from itertools import count

from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.errors import RequestError
from llm_engine.spec.images import ImageFiles
from llm_engine.spec.request import EngineRequest
from router.calls import CancelRequests, ListRequests, Ping
from router.catalog import Catalog
from router.frontend.accounting import DeploymentView
from router.frontend.generation import AnswerSoFar, Generation
from router.frontend.heartbeat import Heartbeat
from router.frontend.request import FrontendRequest
from router.frontend.request_history import RequestHistory
from router.messages import EMPTY_QUEUE, Announcement, FromFrontend, Hello, TicketMessage, ToFrontend
from router.stats.requests import Cancelled, RequestList, RequestRecord
from router.stats.totals import ModelTotals, TotalsBoard
from worker_link.messages import StreamedToken
from worker_link.rpc import CallError, ChannelClosedError, Result, RpcCall, RpcChannel
from worker_link.stream import Link, StreamLink

logger = logging.getLogger("clusterctl.router")
RECONNECT_EVERY_S = 0.02
HEAD_START_S = 0.1
"""A new routing process hears of running requests this much sooner, from all the frontends, than of those that wait."""
REDIAL_EVERY_S = 1.0
PING_EVERY_S = 2.0
PATIENCE_S = 10.0
"""Requests wait for a new routing process for this long, or for the queue's timeout if that is longer."""
REPLACED = "the routing process was replaced"


async def dial_router(path: str) -> Link[ToFrontend, FromFrontend]:
    return StreamLink(*await asyncio.open_unix_connection(path), ToFrontend)


class RouterClient:
    """A frontend's requests and its links. It runs on the frontend's event loop."""

    def __init__(
        self,
        name: str,
        catalog: Catalog,
        board: TotalsBoard,
        dial_router: Callable[[], Awaitable[Link[ToFrontend, FromFrontend]]],
        dial_worker: Callable[[str, int, str], Awaitable[Link[StreamedToken, None]]],
    ) -> None:
        """`dial_worker` takes a host, a port and the frontend's id. A dial that fails raises OSError."""
        self.board, self._dial_router, self._dial_worker = board, dial_router, dial_worker
        self.id = f"{name}-{secrets.token_hex(8)}"  # Tokens for the frontend that this one replaces must not reach it.
        self._tasks = BackgroundTasks()
        self._totals = ModelTotals(name, board, self._tasks)
        self._views: dict[str, DeploymentView] = {}
        self._tickets = count()
        self._requests: dict[int, FrontendRequest] = {}  # by ticket
        self._history = RequestHistory()
        self._channel: RpcChannel | None = None  # None while there is no routing process
        self._heartbeat = Heartbeat("the routing process")
        self.supervisor_heartbeat = Heartbeat("the supervisor")  # Requests are served without it.
        self._announced = Announcement(ready=False, degraded=[], workers=[], queues={})
        self._listeners: dict[tuple[str, int], asyncio.Task[None]] = {}  # by the worker's address
        self._connected, self._idle = asyncio.Event(), asyncio.Event()
        self._admitting = True
        self.set_catalog(catalog)

    @property
    def ready(self) -> bool:
        return self._admitting and self._announced.ready and not self._heartbeat.faults

    @property
    def degraded(self) -> list[str]:
        """List what is not as it should be, in words that may be shown without a key."""
        replaced = [] if self._channel else ["the routing process is being replaced"]
        return self._announced.degraded + replaced + self._heartbeat.faults + self.supervisor_heartbeat.faults

    async def start(self) -> None:
        """Return once the routing process has answered."""
        self._tasks.start("link to the routing process", self._stay_connected)
        await self._connected.wait()
        self._tasks.start("watch the routing process", self._heartbeat.watch)
        self._tasks.start("ping the routing process", self._ping)

    def set_catalog(self, catalog: Catalog) -> None:
        self.catalog, earlier, self._views = catalog, self._views, {}
        for deployment in catalog.deployments:
            view = earlier.get(deployment.id) or DeploymentView(deployment, self._totals.of(deployment.name))
            view.deployment, self._views[deployment.id] = deployment, view
        self._history.keep_only([deployment.name for deployment in catalog.deployments])
        self._follow_queues()

    def view(self, deployment_id: str | None) -> DeploymentView:
        """Return the view of a deployment. What belongs to none, as a call with a wrong key does, gets the first."""
        return self._views[deployment_id if deployment_id in self._views else self.catalog.deployments[0].id]

    def watch_supervisor(self) -> None:
        self._tasks.start("watch the supervisor", self.supervisor_heartbeat.watch)

    async def close(self) -> None:
        """End every request with an error, and close the links."""
        self.stop_admitting()
        self._fail_requests(RequestError("shutting_down", "the cluster shut down before the request finished"))
        await self._tasks.close()

    def stop_admitting(self) -> None:
        self._admitting = False

    async def idle(self) -> None:
        """Wait until no request is under way."""
        while self._requests:
            self._idle.clear()
            await self._idle.wait()

    def adapters_in_use(self, deployment_id: str) -> set[str]:
        """Return the ids of the LoRA adapters of a deployment's requests that are under way."""
        requests = (each.request for each in self._requests.values())
        return {request.adapter for request in requests if request.adapter and request.deployment == deployment_id}

    def check_room(
        self, tenant: str = "", fairness_id: str = "", priority: int | None = None, deployment_id: str | None = None
    ) -> None:
        """Raise what `submit` would, before any work is spent on the request. This asks no other process.

        While its priority or its model is not known, a request is refused only if it would be with any.
        """
        ids = [each.id for each in self.catalog.current] if deployment_id is None else [deployment_id]
        if not self._admitting:
            error = RequestError("shutting_down", "the cluster is shutting down")
        elif all(self._queue_is_full(self.view(each), tenant, fairness_id, priority) for each in ids):
            error = RequestError("overloaded", "the cluster is full, and so is its queue; retry later")
        else:
            return
        totals = self.view(deployment_id).totals
        totals.counters.refused += 1
        if error.code == "overloaded":
            totals.meters.shed += 1
        totals.save()
        raise error

    def submit(
        self, request: EngineRequest, so_far: AnswerSoFar | None = None, image_files: ImageFiles | None = None
    ) -> Generation:
        """Start a request, or go on with an answer, and return its stream. Raises RequestError if the queue is full.

        If the queue has filled up just now, the stream raises that error.
        """
        self.check_room(request.tenant, request.fairness_id, request.priority, request.deployment)
        self.view(request.deployment).totals.counters.requests += 1
        owned = FrontendRequest(self, next(self._tickets), request, so_far, image_files or {})
        self._requests[owned.ticket] = owned
        if self._channel:
            owned.submit(owned.ticket)
        return owned.generation

    async def call(self, call: RpcCall[Result]) -> Result:
        """Make one of the calls of `router/calls.py`, again if the routing process dies. Raises RequestError."""
        self._totals.save()
        try:
            async with self._heartbeat.while_heard():
                return await self._call_until_answered(call)
        except CallError as error:
            message = str(error) if error.code else "the routing process failed; see `clusterctl logs router`"
            raise RequestError(error.code or "internal_error", message) from None

    def send(self, message: FromFrontend) -> None:
        """Send a message, if there is a routing process. A successor needs nothing but what it is sent at its start."""
        if self._channel:
            self._channel.send(message)

    def submit_again(self, request: FrontendRequest, cause: str) -> None:
        """Have a request go on under a new ticket. Without a routing process, it waits for the successor."""
        if self._channel:
            ticket = next(self._tickets)
            self._requests[ticket] = self._requests.pop(request.ticket)
            request.submit(ticket, cause)

    def forget(self, request: FrontendRequest) -> None:
        del self._requests[request.ticket]
        if not self._requests:
            self._idle.set()

    def remember(self, record: RequestRecord) -> None:
        self._history.add(record)

    def _list_requests(self, call: ListRequests) -> RequestList:
        return self._history.list([each.progress for each in self._requests.values()], call.query)

    def _cancel_requests(self, call: CancelRequests) -> Cancelled:
        ids = []
        for each in list(self._requests.values()):
            request = each.request
            is_named = call.id in (None, request.call_id or request.id)
            if is_named and call.tenant in (None, request.tenant) and not each.progress.is_complete:
                logger.info("request %s is cancelled by an operator", request.id)
                each.end(RequestError("cancelled", "an operator cancelled the request"))
                ids.append(request.id)
        return Cancelled(ids)

    def _queue_is_full(self, view: DeploymentView, tenant: str, fairness_id: str, priority: int | None) -> bool:
        if not self._channel:
            waiting = (each.request for each in self._requests.values() if not each.progress.admitted)
            own = [each for each in waiting if (each.tenant, each.deployment) == (tenant, view.deployment.id)]
            return len(own) >= max(1, view.deployment.dispatch.max_queued)
        if not (refusal := view.queue.refusals.get(tenant)):
            return False
        if priority is None:
            priority = self.catalog.tenant(tenant).min_priority
        return priority is not None and refusal.applies_to(fairness_id, priority)

    async def _call_until_answered(self, call: RpcCall[Result]) -> Result:
        while True:
            with suppress(ChannelClosedError):
                if self._channel:
                    return await self._channel.call(call)
            await asyncio.sleep(RECONNECT_EVERY_S)

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(PING_EVERY_S)
            await self._call_until_answered(Ping())
            self._heartbeat.beat()

    async def _stay_connected(self) -> None:
        clock = asyncio.get_running_loop().time
        lost_at = clock()
        handlers = [ListRequests.handled_by(self._list_requests), CancelRequests.handled_by(self._cancel_requests)]
        while True:
            with suppress(OSError):
                channel = RpcChannel(await self._dial_router(), handlers)
                channel.send(Hello(self.id))
                try:
                    await channel.run(partial(self._handle, channel))
                finally:
                    if self._channel:
                        self._channel, lost_at = None, clock()
            away_s = clock() - lost_at
            if away_s > max(PATIENCE_S, *(each.dispatch.queue_timeout_s for each in self.catalog.current)):
                message = f"the routing process has been down for {away_s:.0f} s; see `clusterctl logs supervisor`"
                self._fail_requests(RequestError("queue_timeout", message))
            await asyncio.sleep(RECONNECT_EVERY_S)

    def _handle(self, channel: RpcChannel, message: Announcement | TicketMessage) -> None:
        if isinstance(message, Announcement):
            self._announced = message
            self._follow_queues()
            self._follow(message.workers)
            if not self._channel:
                self._use_new_router(channel)
        elif request := self._requests.get(message.ticket):
            request.handle(message)

    def _follow_queues(self) -> None:
        for deployment_id, view in self._views.items():
            view.queue = self._announced.queues.get(deployment_id, EMPTY_QUEUE)

    def _use_new_router(self, channel: RpcChannel) -> None:
        """Submit all that is open to a routing process that has just answered, running requests first."""

        def submit_all(requests: list[FrontendRequest]) -> None:
            for request in requests:
                if self._channel is channel and request.ticket in self._requests:
                    self.submit_again(request, REPLACED)

        self._channel = channel
        self._heartbeat.beat()
        waiting = [request for request in self._requests.values() if not request.progress.admitted]
        asyncio.get_running_loop().call_later(HEAD_START_S, submit_all, waiting)
        submit_all([request for request in self._requests.values() if request.progress.admitted])
        self._connected.set()

    def _fail_requests(self, error: RequestError) -> None:
        for request in list(self._requests.values()):
            request.end(error)

    def _follow(self, addresses: list[tuple[str, int]]) -> None:
        """Listen to these workers, and soon to no others. The last tokens of one that has left may still come."""
        for address in addresses:
            if address not in self._listeners:
                self._listeners[address] = self._tasks.start("link to a worker", partial(self._listen, address))
        for address in self._listeners.keys() - set(addresses):
            asyncio.get_running_loop().call_later(REDIAL_EVERY_S / 2, self._listeners.pop(address).cancel)

    async def _listen(self, address: tuple[str, int]) -> None:
        """Take one worker's tokens. Until this link is up, the worker starts none of this frontend's requests."""
        while True:
            with suppress(OSError), closing(await self._dial_worker(*address, self.id)) as link:
                while True:
                    self._deliver(await link.receive())
            await asyncio.sleep(REDIAL_EVERY_S)

    def _deliver(self, frame: list[StreamedToken]) -> None:
        """Give each token to its request. No variable of a waiting task may keep a request that has ended."""
        for streamed in frame:
            if request := self._requests.get(streamed.ticket):
                request.receive(streamed)
