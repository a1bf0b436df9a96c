"""This module is one frontend's process. It imports neither Ray nor torch, and ends when the supervisor does."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from cluster.process.garbage_collection import calm_collector
from cluster.process.logs import start_logging
from cluster.process.open_files import watch_open_files
from cluster.process.rpc import CallError, RpcChannel
from cluster.router_host.child import RouterSetup
from cluster.router_host.heartbeats import Heartbeat, WatchfulRouterClient
from cluster.router_host.status import merge_status
from llm_engine.config import Adapter
from router.frontend.router_client import RouterClient, dial_router
from router.frontend.server import Frontends
from router.stats.totals import TotalsFolder
from worker_link.stream import dial_for_tokens

logger = logging.getLogger("router")
FLUSH_S = 0.1


class SupervisedFrontend:
    """This class runs an HTTP and a gRPC server, and its public methods answer the supervisor's calls."""

    _frontends: Frontends | None = None

    async def run(self) -> None:
        self._heartbeat = Heartbeat("the supervisor")
        calls = (self.start, self.listen, self.set_adapters, self.adapters_in_use, self.shut_down, self.ping)
        self._supervisor = await RpcChannel.parent({call.__name__: call for call in calls})
        await self._supervisor.closed()
        os._exit(0)

    async def start(self, name: str, plain_setup: object) -> None:
        """Load the tokenizer, and connect to the routing process."""
        setup = msgspec.convert(plain_setup, RouterSetup)
        start_logging(Path(setup.log_folder), "router", shared=True)
        watch_open_files()
        logger.info("%s is starting in process %d", name, os.getpid())
        dials = partial(dial_router, setup.socket_path), partial(dial_for_tokens, secret=setup.secret)
        board = TotalsFolder(setup.totals_folder)
        self._router = WatchfulRouterClient(self._heartbeat, name, setup.dispatch, board, *dials)
        self._frontends = Frontends(
            setup.config, setup.frontend, self._router, ClusterAdmin(self._ask_supervisor, self._router)
        )
        await self._router.start()

    async def listen(self) -> None:
        assert self._frontends
        await self._frontends.start()
        self._router.watch()  # The supervisor's pings begin now.
        calm_collector()

    async def set_adapters(self, adapters: list[object]) -> None:
        assert self._frontends
        self._frontends.set_adapters(msgspec.convert(adapters, list[Adapter]))

    async def adapters_in_use(self) -> set[str]:
        assert self._frontends
        return self._frontends.adapters_in_use()

    async def shut_down(self, delay_s: float, grace_s: float) -> None:
        if not self._frontends:
            return
        self._frontends.fail_readiness()
        await asyncio.sleep(delay_s)
        self._router.stop_admitting()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._router.idle(), grace_s)
        await self._router.close()
        await asyncio.sleep(FLUSH_S)
        await self._frontends.close()

    async def ping(self) -> None:
        """Answer, to show that the event loop turns."""
        self._heartbeat.beat()

    async def _ask_supervisor(self, method: str, *arguments: object) -> Any:
        return await self._heartbeat.ask(partial(self._supervisor.call, method, *arguments))


class ClusterAdmin:
    """This class carries out the admin API's calls in a real cluster, by passing them to the supervisor."""

    def __init__(self, ask_supervisor: Callable[..., Awaitable[Any]], router: RouterClient) -> None:
        self._ask_supervisor, self._router = ask_supervisor, router

    async def status(self) -> dict[str, Any]:
        work = await self._router.call("status")  # This waits for a routing process, so its pid is read afterwards.
        return merge_status(await self._ask_supervisor("describe"), work)

    async def drain(self, worker_id: str) -> None:
        await self._change("drain", worker_id)

    async def drain_node(self, node: str) -> list[str]:
        return await self._change("drain_node", node)

    async def scale(self, prefill: int | None, decode: int | None) -> dict[str, int]:
        return await self._change("scale", prefill, decode)

    async def add_adapter(self, name: str, source: str) -> dict[str, Any]:
        return await self._change("add_adapter", name, source)

    async def remove_adapter(self, name: str) -> None:
        await self._change("remove_adapter", name)

    async def _change(self, method: str, *arguments: object) -> Any:
        try:
            return await self._ask_supervisor(method, *arguments)
        except CallError as error:
            raise ValueError(str(error)) from None


if __name__ == "__main__":
    uvloop.run(SupervisedFrontend().run())
