"""The supervisor's side of one frontend's process."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from cluster.router_host import calls
from cluster.router_host.child import ChildService
from llm_engine.config import Adapter
from worker_link.rpc import ChannelClosedError, Handler

CLOSE_S = 10.0


class FrontendService(ChildService):
    """A service that keeps one frontend running on the ports that all the frontends share."""

    def __init__(
        self, index: int, setup: calls.RouterSetup, handlers: Sequence[Handler], start_timeout_s: float
    ) -> None:
        super().__init__(f"front-{index}", "cluster.router_host.frontend_process", handlers, start_timeout_s)
        self._setup = setup
        self.serving = self._listening = False
        self._starting = asyncio.Lock()

    def describe(self) -> dict[str, object]:
        return {"id": self.name} | super().describe()

    async def listen(self) -> None:
        """Open the ports. The first process waits for this, so that /ready never tells of half a cluster."""
        await self._start_step(calls.OpenPorts())
        self.serving = self._listening = True

    async def set_adapters(self, adapters: tuple[Adapter, ...]) -> None:
        """Have this frontend, and every later one, serve exactly these adapters."""
        async with self._starting:
            self._setup = replace(self._setup, config=replace(self._setup.config, adapters=adapters))
            with suppress(ChannelClosedError):
                await self._channel.call(calls.ServeAdapters(adapters))

    async def adapters_in_use(self) -> set[str]:
        """Return the ids of the adapters that this frontend's requests have, or may yet get; none if it is dead."""
        async with self._starting:
            with suppress(ChannelClosedError):
                return await self._channel.call(calls.GetAdaptersInUse())
        return set()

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
            await self._start_step(calls.StartFrontend(self.name, self._setup))
        if self._listening:
            await self.listen()
