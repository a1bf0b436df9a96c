"""Vineyard is shared memory, so each host other than that of `up` gets a server of its own, as one more tier."""

import asyncio
import secrets
import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.process.hangs import hung
from cluster.process.service import Progress, Service, first_of
from cluster.runtime.node_tasks import Node, live_nodes, result_from, session_folder
from cluster.stores.processes import vineyard_launch
from cluster.stores.proxy import StoreCall
from cluster.stores.servers import Store, socket_in
from cluster.stores.service import POLL_S
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.errors import StartError
from router.dispatch.kv.tier import MAX_STORE_CALLS
from worker_link.rpc import CallError, Result


class VineyardActor:
    """The owner of a host's Vineyard server, which ends with it. It makes the router's calls to that server."""

    def start(self, spec: StoreSpec, socket: Path) -> int | None:
        self._store = Store(spec, socket.parent, vineyard_launch(spec, socket))
        self._connector = open_connector(spec)
        self._store.start()
        return self._store.pid

    def serve(self) -> None:
        """Block for as long as the server runs."""
        while self._store.alive():
            time.sleep(POLL_S)
        self._store.stop()

    def ping(self) -> None:
        self._connector.ping()

    def call(self, call: StoreCall[Result]) -> Result:
        return call.run(self._connector)


# `serve` and the supervisor's ping each take one of the actor's threads, as does each of the router's calls.
_Actor: Any = ray.remote(num_cpus=0, max_concurrency=2 + MAX_STORE_CALLS)(VineyardActor)


class HostStore(Service):
    """Another host's Vineyard, which runs from that host's first worker until the host is lost or drained."""

    def __init__(
        self, like: StoreSpec, node: Node, note: Progress, background: BackgroundTasks, start_timeout_s: float
    ) -> None:
        self.address: str = node["NodeManagerAddress"]
        super().__init__(f"the vineyard store on {self.address}", start_timeout_s)
        self._socket = socket_in(session_folder(node) / f"store-{secrets.token_hex(4)}")
        self.spec = replace(like, url=f"vineyard://{quote(str(self._socket))}")
        self._note, self._background = note, background
        self._drained: Collection[str] = ()
        self._opening = asyncio.Lock()
        self._restart_loop: asyncio.Task[None] | None = None
        self._actor: Any = None
        self._pid: int | None = None
        self._loss_unreported = False

    def describe(self) -> dict[str, Any]:
        server = {"host": self.address, "pid": self._pid, "restarts": self.restarts, "last_error": self.last_error}
        return server if self._restart_loop else server | {"state": "unused"}

    async def open(self, drained: Collection[str]) -> None:
        """Start the server unless it runs, or raise StartError. `drained` holds the drained nodes, now and later."""
        async with self._opening:
            if not self._restart_loop:
                self._drained = drained
                try:
                    await self.start()
                except BaseException:
                    await self._clean_up()
                    raise
                self._restart_loop = self._background.start(f"watch {self.name}", self._keep)

    async def call(self, call: StoreCall[Result]) -> Result:
        """Make a call for the router's `StoreProxy`. Raise CallError if it fails."""
        unreported, self._loss_unreported = self._loss_unreported, False  # one failure makes the router list it anew
        if unreported or (self._restart_loop and not self._pid):
            raise CallError(f"its server on {self.address} has ended")
        if not self._restart_loop:
            return call.run(None)
        try:
            return await asyncio.wait_for(self._actor.call.remote(call), call.timeout_s)
        except RayTaskError as error:
            raise CallError(f"on {self.address}: {error.cause}") from None
        except (RayError, TimeoutError):
            raise CallError(f"its host {self.address} did not answer") from None

    async def _keep(self) -> None:
        """Keep the server running until its host is gone."""
        await first_of(self.keep_running(self._note), self._host_gone())
        await self._clean_up()
        self._restart_loop = None

    async def _host_gone(self) -> None:
        while await self._node_id():
            await asyncio.sleep(2 * POLL_S)

    async def _node_id(self) -> str | None:
        nodes = await asyncio.to_thread(live_nodes)
        here = (node_id for node_id, node in nodes.items() if node["NodeManagerAddress"] == self.address)
        return next((node_id for node_id in here if node_id not in self._drained), None)

    async def _start(self) -> None:
        if not (node_id := await self._node_id()):
            raise StartError(f"{self.address} has been lost or drained")
        self._actor = _Actor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)).remote()
        self._pid = await result_from(self.address, self._actor.start.remote(self.spec, self._socket))

    async def _ended(self) -> str:
        return await first_of(self._exited(), hung(lambda: self._actor.ping.remote()))

    async def _exited(self) -> str:
        try:
            await self._actor.serve.remote()
        except RayError:
            return "its actor or its host was lost"
        return "its process ended"

    async def _clean_up(self) -> None:
        if self._actor:
            ray.kill(self._actor)
        self._loss_unreported |= self._pid is not None
        self._actor = self._pid = None


def other_hosts() -> list[Node]:
    """Return one live Ray node of each host but this one."""
    nodes = {node["NodeManagerAddress"]: node for node in live_nodes().values()}
    return [nodes[address] for address in sorted(nodes.keys() - {ray.util.get_node_ip_address()})]
