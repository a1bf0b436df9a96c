"""The supervisor's side of the routing process. It tells each new one about the workers."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from cluster.router_host import calls
from cluster.router_host.calls import Attachment, MetricSample, RouterSetup
from cluster.router_host.child import ChildService
from router.settings import Role
from router.stats.recent import Recent
from worker_link.rpc import ChannelClosedError, Handler, Result, RpcCall


class RouterService(ChildService):
    """A service that keeps the routing process running, and remembers which workers it must know."""

    def __init__(self, setup: RouterSetup, handlers: Sequence[Handler], start_timeout_s: float) -> None:
        super().__init__("the router", "cluster.router_host.router_process", handlers, start_timeout_s)
        self.supervised = False  # Nothing replaces it before the cluster has started.
        self._setup = setup
        self._attached: dict[str, Attachment] = {}
        adapter_ids = [adapter.id for adapter in setup.config.all_adapters]
        self._adapters = calls.SetAdapterIds(adapter_ids, adapter_ids)
        self._changing = asyncio.Lock()  # so that a new router hears of each worker exactly once
        self._started = asyncio.Event()

    async def attach(self, worker_id: str, attachment: Attachment) -> None:
        """Connect the router to a worker. If the router is being replaced, wait for the next one."""
        while True:
            await self._started.wait()
            async with self._changing:
                try:
                    await self._channel.call(calls.AttachWorker(worker_id, attachment))
                except ChannelClosedError:
                    if not self.supervised:
                        raise await self._start_failure() from None
                    self._started.clear()
                else:
                    self._attached[worker_id] = attachment
                    return

    async def detach(self, worker_id: str, cause: str) -> None:
        async with self._changing:
            if self._attached.pop(worker_id, None):
                await self._channel.call(calls.DetachWorker(worker_id, cause))

    async def drain(self, worker_id: str) -> None:
        with suppress(ChannelClosedError):  # The worker is replaced all the same, and its streams go on elsewhere.
            await self._channel.call(calls.EmptyWorker(worker_id, for_good=False))

    async def reassign(self, worker_id: str, new_id: str, role: Role) -> None:
        async with self._changing:
            with suppress(ChannelClosedError):  # the next router is told of it as it is now
                await self._channel.call(calls.ReassignWorker(worker_id, new_id, role))
            if attachment := self._attached.pop(worker_id, None):
                self._attached[new_id] = attachment._replace(role=role)

    async def retire(self, worker_id: str) -> None:
        """Return once the worker is empty, and the router no longer misses it."""
        async with self._changing:
            self._attached.pop(worker_id, None)
        with suppress(ChannelClosedError):  # its streams go on elsewhere under the next router
            await self._channel.call(calls.EmptyWorker(worker_id, for_good=True))

    async def set_adapters(self, served_ids: list[str], needed_ids: list[str]) -> None:
        """Tell this router, and every later one, which LoRA adapters are served, and which the workers must keep."""
        async with self._changing:
            self._adapters = calls.SetAdapterIds(served_ids, needed_ids)
            with suppress(ChannelClosedError):
                await self._channel.call(self._adapters)

    async def recent(self) -> Recent | None:
        """Return the router's latest measurements, or None while it is being replaced."""
        return await self._call_if_running(calls.GetRecent())

    async def metrics(self) -> list[MetricSample]:
        """Return the router's metric samples, or none while it is being replaced."""
        return await self._call_if_running(calls.GetMetricSamples()) or []

    async def shut_down(self) -> None:
        await self._call_if_running(calls.StopRouter())

    async def _call_if_running(self, call: RpcCall[Result]) -> Result | None:
        with suppress(ChannelClosedError):
            if self._started.is_set():
                return await self._channel.call(call)
        return None

    async def _start(self) -> None:
        async with self._changing:
            await self._spawn()
            await self._start_step(calls.StartRouter(self._setup, self._attached, self._adapters))
            self._started.set()

    async def _clean_up(self) -> None:
        self._started.clear()
        await super()._clean_up()
