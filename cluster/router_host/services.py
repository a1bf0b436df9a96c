"""The supervisor's side of the routing process and of each frontend: it keeps them running, and calls them."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from cluster.process.children import spawn_child
from cluster.process.hangs import hung
from cluster.process.service import Service, first_of
from cluster.router_host import calls
from cluster.router_host.calls import Attachment, MetricSample, RouterSetup
from llm_engine.spec.errors import StartError
from router.calls import Ping
from router.catalog import Catalog
from router.settings import Role
from router.stats.recent import Recent
from router.stats.status import ObjectivesStatus
from worker_link.rpc import CallError, ChannelClosedError, Handler, Result, RpcCall

CLOSE_S = 10.0
RETRY_S = 0.1


class ChildService(Service):
    """A Python module in a child process, which is replaced if it ends or stops answering."""

    stable_after_s = 1.0  # Streams wait for it, so only a process that fails at its start is held back.

    def __init__(self, name: str, module: str, handlers: Sequence[Handler], start_timeout_s: float) -> None:
        super().__init__(name, start_timeout_s)
        self._module, self._handlers = module, handlers

    def describe(self) -> dict[str, object]:
        return {"pid": self._process.pid, "restarts": self.restarts, "last_error": self.last_error}

    async def _spawn(self) -> None:
        self._channel, self._process = await spawn_child(self._module, self._handlers)

    async def _start_step(self, call: RpcCall[None]) -> None:
        try:
            await self._channel.call(call)
        except CallError as error:
            raise StartError(str(error)) from error
        except ChannelClosedError as error:
            raise await self._start_failure() from error

    async def _start_failure(self) -> StartError:
        return StartError(f"{self.name} could not start: {await self._exited()}; the logs may say why")

    async def _ended(self) -> str:
        return await first_of(self._exited(), hung(lambda: self._channel.call(Ping()), self._process.pid))

    async def _exited(self) -> str:
        status = await self._process.wait()
        return f"its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"

    async def _clean_up(self) -> None:
        self._channel.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()


class RouterService(ChildService):
    """A service that keeps the routing process running, and remembers which workers it must know."""

    def __init__(
        self, setup: RouterSetup, catalog: Callable[[], Catalog], handlers: Sequence[Handler], start_timeout_s: float
    ) -> None:
        super().__init__("the router", "cluster.router_host.router_process", handlers, start_timeout_s)
        self.supervised = False  # Nothing replaces it before the cluster has started.
        self._setup, self._catalog = setup, catalog
        self._attached: dict[str, Attachment] = {}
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

    async def send_catalog(self) -> None:
        """Send the catalog as it is now. A router that is being replaced gets it at its start."""
        async with self._changing:
            with suppress(ChannelClosedError):
                await self._channel.call(calls.SetCatalog(self._catalog()))

    async def try_out(self, deployment_id: str) -> None:
        """Raise StartError unless a deployment answers a short prompt. A new router is asked again."""
        while True:
            await self._started.wait()
            try:
                return await self._channel.call(calls.TryOut(deployment_id))
            except ChannelClosedError:
                await asyncio.sleep(RETRY_S)
            except CallError as error:
                raise StartError(f"it started, but failed on its first request: {error}") from None

    async def put_to_sleep(self, deployment_id: str, after_idle_s: float) -> bool:
        """Have the router let go of a deployment's workers, if it has been idle for so long. Return whether it has."""
        async with self._changing:
            if not await self._call_if_running(calls.PutToSleep(deployment_id, after_idle_s)):
                return False
            self._attached = {name: at for name, at in self._attached.items() if at.deployment_id != deployment_id}
            return True

    async def idle_times(self) -> dict[str, float]:
        """Return for how many seconds each idle deployment has been so, or nothing while the router is replaced."""
        return await self._call_if_running(calls.GetIdleTimes()) or {}

    async def recent(self, deployment_id: str) -> Recent | None:
        """Return a deployment's latest measurements, or None while the router is being replaced."""
        return await self._call_if_running(calls.GetRecent(deployment_id))

    async def objectives(self, deployment_id: str) -> ObjectivesStatus | None:
        """Return a deployment's objectives in force, or None while the router is being replaced."""
        return await self._call_if_running(calls.GetObjectives(deployment_id))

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
            await self._start_step(calls.StartRouter(self._setup, self._catalog(), self._attached))
            self._started.set()

    async def _clean_up(self) -> None:
        self._started.clear()
        await super()._clean_up()


class FrontendService(ChildService):
    """A service that keeps one frontend running on the ports that all the frontends share."""

    def __init__(
        self,
        index: int,
        setup: RouterSetup,
        catalog: Callable[[], Catalog],
        handlers: Sequence[Handler],
        start_timeout_s: float,
    ) -> None:
        super().__init__(f"front-{index}", "cluster.router_host.frontend_process", handlers, start_timeout_s)
        self._setup, self._catalog = setup, catalog
        self.serving = self._listening = False
        self._starting = asyncio.Lock()

    def describe(self) -> dict[str, object]:
        return {"id": self.name} | super().describe()

    async def listen(self) -> None:
        """Open the ports. The first process waits for this, so that /ready never tells of half a cluster."""
        await self._start_step(calls.OpenPorts())
        self.serving = self._listening = True

    async def send_catalog(self) -> None:
        """Send the catalog as it is now. A frontend that is being replaced gets it at its start."""
        async with self._starting:
            with suppress(ChannelClosedError):
                await self._channel.call(calls.SetCatalog(self._catalog()))

    async def in_use(self) -> dict[str, set[str]]:
        """Return the deployments that have calls here, each with their adapters; none if the frontend is dead."""
        async with self._starting:
            with suppress(ChannelClosedError):
                return await self._channel.call(calls.GetInUse())
        return {}

    async def shut_down(self, delay_s: float, grace_s: float) -> None:
        """Fail readiness, admit requests for `delay_s` more, and give them `grace_s` to finish."""
        self._listening = False  # A replacement would admit requests that nothing waits for.
        with suppress(ChannelClosedError, TimeoutError):
            async with asyncio.timeout(delay_s + grace_s + CLOSE_S):
                await self._channel.call(calls.StopFrontend(delay_s, grace_s))

    async def _clean_up(self) -> None:
        self.serving = False
        await super()._clean_up()

    async def _start(self) -> None:
        async with self._starting:
            await self._spawn()
            await self._start_step(calls.StartFrontend(self.name, self._setup, self._catalog()))
        if self._listening:
            await self.listen()
