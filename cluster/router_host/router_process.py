"""This module is the router's process. It imports neither Ray nor torch, and ends when the supervisor does."""

import asyncio
import logging
import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from cluster.process.garbage_collection import calm_collector
from cluster.process.logs import start_logging
from cluster.process.open_files import watch_open_files
from cluster.process.rpc import CallError, RpcChannel
from cluster.router_host.service import RouterSetup
from cluster.router_host.status import merge_status
from cluster.stores.proxy import StoreProxy
from kv_store.connector import Connector
from kv_store.factory import open_connector
from kv_store.spec import StoreSpec
from llm_engine.spec.config import Adapter
from router.requests.dispatcher import Dispatcher
from router.server import Fronts
from router.settings import Role
from router.stats.metrics import Metrics
from router.stats.recent import Recent

logger = logging.getLogger("router")
FLUSH_S = 0.1


class SupervisedRouter:
    """This class runs the router, and its public methods answer the supervisor's calls."""

    async def run(self) -> None:
        own = (self.start, self.listen, self.shut_down, self.ping, self.metrics, self.recent, self.set_adapters)
        of_workers = (self.attach, self.detach, self.drain, self.reassign, self.retire)
        self._supervisor = await RpcChannel.parent({call.__name__: call for call in (*own, *of_workers)})
        await self._supervisor.closed()
        os._exit(0)

    async def start(self, plain_setup: object, workers: dict[str, list[Any]]) -> None:
        """Build the router, and connect it to the workers that an earlier router had."""
        setup = msgspec.convert(plain_setup, RouterSetup)
        start_logging(Path(setup.log_folder), "router")
        watch_open_files()
        logger.info("starting in process %d", os.getpid())

        def connect(spec: StoreSpec) -> Connector:
            index = setup.stores.index(spec)
            return StoreProxy(spec, index, self._supervisor) if index in setup.proxied else open_connector(spec)

        self._dispatcher = Dispatcher(setup.config, setup.dispatch, setup.stores, setup.secret, self._lost, connect)
        await self._dispatcher.start()
        self._metrics = Metrics(self._dispatcher, (*setup.front.served_model_names, setup.config.name)[0])
        self._fronts = Fronts(
            setup.config, setup.front, self._dispatcher, ClusterAdmin(self._supervisor, self._dispatcher)
        )
        await asyncio.gather(*(self._reattach(worker_id, *place) for worker_id, place in workers.items()))

    async def listen(self) -> None:
        await self._fronts.start()
        calm_collector()

    async def attach(self, worker_id: str, role: Role, host: str, port: int, unreachable: list[int]) -> None:
        await self._dispatcher.attach(worker_id, role, host, port, unreachable)

    async def detach(self, worker_id: str, cause: str) -> None:
        self._dispatcher.detach(worker_id, cause)

    async def drain(self, worker_id: str) -> None:
        await self._dispatcher.drain(worker_id)

    async def reassign(self, worker_id: str, new_id: str, role: Role) -> None:
        try:
            self._dispatcher.reassign(worker_id, new_id, role)
        except ValueError:
            raise CallError(f"{worker_id} was lost just as it was to change role; try again") from None

    async def retire(self, worker_id: str) -> None:
        with suppress(ValueError):  # it was not serving
            await self._dispatcher.drain(worker_id)
        self._dispatcher.retire(worker_id)

    async def set_adapters(self, adapters: list[object]) -> None:
        self._fronts.set_adapters(msgspec.convert(adapters, list[Adapter]))

    async def recent(self) -> Recent:
        return self._dispatcher.recent()

    async def shut_down(self, delay_s: float, grace_s: float) -> None:
        """Fail readiness, admit requests for `delay_s` more, and give them `grace_s` to finish."""
        self._fronts.fail_readiness()
        await asyncio.sleep(delay_s)
        self._dispatcher.stop_admitting()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._dispatcher.idle(), grace_s)
        await self._dispatcher.close()
        await asyncio.sleep(FLUSH_S)
        await self._fronts.close()

    async def metrics(self) -> list[tuple[str, str, dict[str, str], float]]:
        families = self._metrics.collect()
        return [(s.name, family.documentation, s.labels, s.value) for family in families for s in family.samples]

    async def ping(self) -> None:
        """Answer, to show that the event loop turns."""

    async def _reattach(self, worker_id: str, *attachment: Any) -> None:
        try:
            await self.attach(worker_id, *attachment)
        except Exception as error:
            self._lost(worker_id, f"the new router cannot reach it: {error!r}")

    def _lost(self, worker_id: str, cause: str) -> None:
        self._supervisor.tell("lost", worker_id, cause)


class ClusterAdmin:
    """This class carries out the admin API's calls in a real cluster, by passing them to the supervisor."""

    def __init__(self, supervisor: RpcChannel, dispatcher: Dispatcher) -> None:
        self._supervisor, self._dispatcher = supervisor, dispatcher

    async def status(self) -> dict[str, Any]:
        processes = await self._supervisor.call("describe")
        dispatcher = self._dispatcher
        return merge_status(processes, asdict(dispatcher.status()) | {"degraded": dispatcher.degraded})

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
            return await self._supervisor.call(method, *arguments)
        except CallError as error:
            raise ValueError(str(error)) from None


if __name__ == "__main__":
    uvloop.run(SupervisedRouter().run())
