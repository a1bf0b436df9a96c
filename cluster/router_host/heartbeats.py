"""A frontend notices here that the supervisor or the routing process is alive but silent, and stops waiting for it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from cluster.process.hangs import CHECK_EVERY_S
from cluster.process.service import first_of
from llm_engine.spec.errors import RequestError
from router.calls import Ping
from router.frontend.router_client import RouterClient
from worker_link.rpc import Result, RpcCall

TICK_S = 1.0
PATIENCE_TICKS = 10


class Heartbeat:
    """A peer's silence, counted in ticks so that a frontend which was itself held up does not blame the peer."""

    def __init__(self, peer: str) -> None:
        self._fault = f"{peer} does not answer"
        self._silent_ticks = 0
        self._lost = asyncio.Event()

    @property
    def faults(self) -> list[str]:
        return [self._fault] if self._lost.is_set() else []

    def beat(self) -> None:
        self._silent_ticks = 0
        self._lost.clear()

    async def watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_S)
            self._silent_ticks += 1
            if self._silent_ticks >= PATIENCE_TICKS:
                self._lost.set()

    async def ask(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Wait for a call for as long as the peer is heard. A silent peer is sent none, as it would act on it later."""
        if self._lost.is_set():
            await self._give_up()
        return await first_of(call(), self._give_up())

    async def _give_up(self) -> NoReturn:
        await self._lost.wait()
        raise RequestError("unavailable", f"{self._fault}; see `clusterctl logs`")


class WatchfulRouterClient(RouterClient):
    """A client whose readiness and calls take account of both heartbeats. Each request has a deadline of its own.

    Requests are served without the supervisor, so its silence only degrades the cluster.
    """

    def __init__(self, supervisor: Heartbeat, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._supervisor, self._routing = supervisor, Heartbeat("the routing process")

    @property
    def ready(self) -> bool:
        return super().ready and not self._routing.faults

    @property
    def degraded(self) -> list[str]:
        return [*super().degraded, *self._routing.faults, *self._supervisor.faults]

    def watch(self) -> None:
        """Begin to watch both peers."""
        self._tasks.start("watch the supervisor", self._supervisor.watch)
        self._tasks.start("watch the routing process", self._routing.watch)
        self._tasks.start("ping the routing process", self._ping)

    async def call(self, call: RpcCall[Result]) -> Result:
        return await self._routing.ask(partial(super().call, call))

    async def _ping(self) -> NoReturn:
        while True:
            with suppress(RequestError):
                await super().call(Ping())
                self._routing.beat()
            await asyncio.sleep(CHECK_EVERY_S)
