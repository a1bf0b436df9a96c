"""The supervisor starts the router's process through this module, and tells each new router about the workers."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from cluster.process.rpc import CallError, ChannelClosedError, Handlers, RpcChannel
from cluster.process.service import Service, first_of
from kv_store.spec import StoreSpec
from llm_engine.spec.config import Adapter, EngineConfig
from llm_engine.spec.errors import StartError
from router.front_settings import FrontSettings
from router.settings import DispatchSettings, Role
from router.stats.recent import Recent

PING_EVERY_S = 2.0
SILENCE_S = 30.0


@dataclass(frozen=True)
class RouterSetup:
    """The router, and each of its replacements, starts from this record."""

    config: EngineConfig
    dispatch: DispatchSettings
    front: FrontSettings
    stores: tuple[StoreSpec, ...]
    secret: str = field(repr=False)
    log_folder: str
    proxied: tuple[int, ...]  # the stores on other hosts, which it reaches through the supervisor


class Attachment(NamedTuple):
    """The router needs these facts to connect to a worker."""

    role: Role
    host: str
    port: int
    unreachable: tuple[int, ...]  # the stores that its host cannot use


class RouterService(Service):
    """This service keeps the router's process running, and remembers which workers it must know."""

    def __init__(self, setup: RouterSetup, handlers: Handlers, start_timeout_s: float) -> None:
        super().__init__("the router", start_timeout_s)
        self._setup, self._handlers = setup, handlers
        self._attached: dict[str, Attachment] = {}
        self._changing = asyncio.Lock()  # so that a new router hears of each worker exactly once
        self._started = asyncio.Event()
        self._listening = False

    def describe(self) -> dict[str, object]:
        return {"pid": self._process.pid, "restarts": self.restarts, "last_error": self.last_error}

    async def listen(self) -> None:
        """Open the ports. The first router waits for this, so that /ready never tells of half a cluster."""
        await self._start_step("listen")
        self._listening = True

    async def attach(self, worker_id: str, attachment: Attachment) -> None:
        """Connect the router to a worker. If the router is being replaced, wait for the next one."""
        while True:
            await self._started.wait()
            async with self._changing:
                try:
                    await self._channel.call("attach", worker_id, *attachment)
                except ChannelClosedError:
                    if not self._listening:  # nothing replaces a router before the cluster has started
                        raise await self._start_failure() from None
                    self._started.clear()
                else:
                    self._attached[worker_id] = attachment
                    return

    async def detach(self, worker_id: str, cause: str) -> None:
        async with self._changing:
            if self._attached.pop(worker_id, None):
                await self._channel.call("detach", worker_id, cause)

    async def drain(self, worker_id: str) -> None:
        await self._channel.call("drain", worker_id)

    async def reassign(self, worker_id: str, new_id: str, role: Role) -> None:
        async with self._changing:
            with suppress(ChannelClosedError):  # the next router is told of it as it is now
                await self._channel.call("reassign", worker_id, new_id, role)
            if attachment := self._attached.pop(worker_id, None):
                self._attached[new_id] = attachment._replace(role=role)

    async def retire(self, worker_id: str) -> None:
        """Return once the worker is empty, and the router no longer misses it."""
        async with self._changing:
            self._attached.pop(worker_id, None)
        with suppress(ChannelClosedError):  # its streams ended with the router
            await self._channel.call("retire", worker_id)

    async def set_adapters(self, adapters: tuple[Adapter, ...]) -> None:
        """Have this router, and every later one, serve exactly these adapters."""
        async with self._changing:
            self._setup = replace(self._setup, config=replace(self._setup.config, adapters=adapters))
            with suppress(ChannelClosedError):
                await self._channel.call("set_adapters", adapters)

    async def recent(self) -> Recent | None:
        """Return the router's latest measurements, or None while it is being replaced."""
        with suppress(ChannelClosedError):
            if self._started.is_set():
                return msgspec.convert(await self._channel.call("recent"), Recent)
        return None

    async def metrics(self) -> list[Any]:
        """Return the router's metric samples, or none while it is being replaced."""
        with suppress(ChannelClosedError):
            if self._started.is_set():
                return await self._channel.call("metrics")
        return []

    async def shut_down(self, delay_s: float, grace_s: float) -> None:
        if self._started.is_set():
            with suppress(ChannelClosedError):
                await self._channel.call("shut_down", delay_s, grace_s)

    async def _start(self) -> None:
        async with self._changing:
            self._channel, self._process = await RpcChannel.spawn("cluster.router_host.router_process", self._handlers)
            await self._start_step("start", self._setup, self._attached)
            if self._listening:
                await self.listen()
            self._started.set()

    async def _start_step(self, method: str, *arguments: object) -> None:
        try:
            await self._channel.call(method, *arguments)
        except CallError as error:
            raise StartError(str(error)) from error
        except ChannelClosedError as error:
            raise await self._start_failure() from error

    async def _start_failure(self) -> StartError:
        return StartError(f"the router could not start: {await self._exited()}; the logs may say why")

    async def _ended(self) -> str:
        return await first_of(self._exited(), self._silent())

    async def _exited(self) -> str:
        status = await self._process.wait()
        return f"its process ended with {f'signal {-status}' if status < 0 else f'status {status}'}"

    async def _silent(self) -> str:
        while True:
            await asyncio.sleep(PING_EVERY_S)
            try:
                with suppress(ChannelClosedError):
                    await asyncio.wait_for(self._channel.call("ping"), SILENCE_S)
            except TimeoutError:
                return f"it did not answer for {SILENCE_S:g} s"

    async def _clean_up(self) -> None:
        self._started.clear()
        self._channel.close()
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()
