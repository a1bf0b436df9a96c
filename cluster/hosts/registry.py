"""Track the hosts that workers run on: prepare each for its first worker, and account for its memory."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.hosts.stores import HostStore
from cluster.hosts.tasks import LogPosition, kill_ranks, prepare_host, read_logs, receive_adapter, wake_ranks
from cluster.process.logs import append_log
from cluster.process.pids import Pid
from cluster.runtime.actors import WorkerSetup
from cluster.runtime.joined_ray import live_nodes, session_folder
from cluster.runtime.placement import bound_stores, check_memory, rank_bytes
from llm_engine.checkpoint.lora.content import stored_adapter
from llm_engine.parallel.cores import BOARD_SLOTS
from llm_engine.planning.machine import free_memory_bytes
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.config import Adapter
from llm_engine.spec.errors import StartError

T = TypeVar("T")
NODE_LABEL = "ray.io/node-id"
LOGS_EVERY_S = 1.0
CLEAR_TIMEOUT_S = 5.0  # the host may be gone, which Ray takes much longer to notice

_task = ray.remote(num_cpus=0, max_retries=0)(lambda function, *arguments: function(*arguments))
# This one's process ends after the call, and takes its memory with it.
_task_in_new_process = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(
    lambda function, *arguments: function(*arguments)
)


class Host:
    """This class stands for the host of `up`, whose files and processes the supervisor can reach by itself."""

    def __init__(self, address: str, setup: WorkerSetup, budget_bytes: int, unreachable: Collection[int]) -> None:
        self.address, self.setup = address, setup
        self.unreachable = tuple(sorted(unreachable))  # the stores that its workers cannot use
        self._config = setup.config  # with the model's folder on the host of `up`, where it is measured
        self._budget_bytes = budget_bytes  # what was free for workers before the first came
        self._slots: dict[int, int] = {}  # of the core board, with the bytes that the rank in each may come to use

    async def check_room(self, degrees: Sequence[int]) -> None:
        """Raise StartError unless workers of these tensor-parallel degrees fit in memory."""
        if self.setup.config.device == "cpu":  # else Ray gives each rank the share of a GPU that its pool fits
            free_bytes = await self._run(free_memory_bytes)
            # A KV cache takes its memory only as it fills, so not all that is free now can be promised.
            free_bytes = min(free_bytes, self._budget_bytes - sum(self._slots.values()))
            needed_bytes = sum(degree * rank_bytes(self._config, degree) for degree in degrees)
            check_memory(self.address, needed_bytes, free_bytes)

    def take_slots(self, degree: int) -> list[int]:
        """Reserve a slot for each rank on the core board, through which a host's workers share its cores."""
        slots = [slot for slot in range(BOARD_SLOTS) if slot not in self._slots][:degree]
        if len(slots) < degree:
            raise StartError(f"{self.address} can run at most {BOARD_SLOTS} worker processes")
        self._slots.update(dict.fromkeys(slots, rank_bytes(self._config, degree)))
        return slots

    async def wake(self, pids: Sequence[Pid]) -> None:
        """Make a worker's actors take the calls that wait for them. A host that is gone is no error."""
        with suppress(StartError, TimeoutError):
            await asyncio.wait_for(self._run(wake_ranks, pids), CLEAR_TIMEOUT_S)

    async def release(self, slots: Sequence[int], pids: Sequence[Pid]) -> None:
        """Kill a worker's ranks, and free their slots."""
        try:
            await self._run(kill_ranks, pids, self.setup.core_board, slots)
        finally:
            for slot in slots:
                del self._slots[slot]

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.to_thread(function, *arguments)


class OtherHost(Host):
    """Any other host has its own model files, core board and logs, and is reached through Ray tasks."""

    def __init__(self, node: dict[str, Any], setup: WorkerSetup, own_stores: Collection[int]) -> None:
        folder = session_folder(node) / f"clusterctl-{secrets.token_hex(4)}"
        setup_there = replace(setup, core_board=folder / "cores", log_folder=folder)
        super().__init__(node["NodeManagerAddress"], setup_there, 0, set(bound_stores(setup.stores)) - set(own_stores))
        self._node_id, self._copies = node["NodeID"], setup.log_folder
        self._log_positions: dict[str, LogPosition] = {}
        self._store_bytes = sum(setup.stores[index].capacity_bytes for index in own_stores)

    async def prepare(self) -> None:
        """Fetch the model there, fill its disk caches, and measure its free memory."""
        config = replace(self.setup.config, adapters=(), default_adapter=None)  # Workers know adapters by their ids.
        config = await self._run(prepare_host, config, self.setup.core_board, task=_task_in_new_process)
        self.setup = replace(self.setup, config=config)
        self._budget_bytes = await self._run(free_memory_bytes) - self._store_bytes

    async def copy_adapter(self, adapter: Adapter, needed: Iterable[Adapter]) -> None:
        """Send an adapter's content there, so that the host needs neither the user's folder nor the hub."""
        content, ids = await asyncio.to_thread(lambda: bytes(stored_adapter(adapter.id))), [each.id for each in needed]
        await self._run(receive_adapter, self.setup.config, adapter, content, ids, task=_task_in_new_process)

    async def copy_logs(self) -> None:
        """Copy its workers' logs into the log folder of `up`, for as long as the host lives."""
        positions = self._log_positions
        while await asyncio.to_thread(lambda: self._node_id in live_nodes()):
            with suppress(StartError):
                while True:
                    for name, (position, text) in (
                        await self._run(read_logs, self.setup.log_folder, positions)
                    ).items():
                        append_log(self._copies / name, text)
                        positions[name] = position
                    await asyncio.sleep(LOGS_EVERY_S)
            await asyncio.sleep(LOGS_EVERY_S)

    async def release(self, slots: Sequence[int], pids: Sequence[Pid]) -> None:
        with suppress(StartError, TimeoutError):
            await asyncio.wait_for(super().release(slots, pids), CLEAR_TIMEOUT_S)

    async def _run(self, function: Callable[..., T], *arguments: object, task: Any = _task) -> T:
        here = NodeAffinitySchedulingStrategy(self._node_id, soft=False)
        try:
            return await task.options(name=function.__name__, scheduling_strategy=here).remote(function, *arguments)
        except RayTaskError as error:
            raise StartError(f"the host {self.address} cannot be used: {error.cause}") from error
        except RayError as error:
            raise StartError(f"the host {self.address} cannot be used: Ray says {type(error).__name__}") from error


class StoreHost(NamedTuple):
    """All workers must run on this host, since no store serves more than one."""

    address: str
    node_id: str


class Hosts:
    """This registry says on which Ray nodes a worker may be placed, and gives the prepared `Host` of a node."""

    def __init__(
        self,
        setup: WorkerSetup,
        stores: Mapping[int, HostStore],
        background: BackgroundTasks,
        adapters: Callable[[], Iterable[Adapter]],
    ) -> None:
        """`stores` holds those of other hosts, by their index among the tiers. A new host is sent `adapters()`."""
        self.setup, self._stores, self._background, self._adapters = setup, stores, background, adapters
        self.drained: set[str] = set()  # the ids of drained nodes, which get no more workers
        self._own_node = ray.get_runtime_context().get_node_id()
        here = [spec for index, spec in enumerate(setup.stores) if index not in stores]
        in_memory = sum(spec.capacity_bytes for spec in here if spec.owned and spec.kind != "file")
        self.own = Host(ray.util.get_node_ip_address(), setup, free_memory_bytes() - in_memory, stores.keys())
        self._others: dict[str, asyncio.Task[OtherHost]] = {}  # by node id
        # If no store serves every host, all workers must share one, which the first of them chooses.
        self._needs_one_host = len(bound_stores(setup.stores)) == len(setup.stores)
        self._store_host: StoreHost | None = None
        self._only_store_host = False

    def restrict_to_store_hosts(self) -> None:
        """From now on, place no worker where it would be refused for lack of a shared store."""
        self._only_store_host = self._needs_one_host

    def usable(self, node_ids: Collection[str]) -> bool:
        """Return whether any of these nodes may still be given workers."""
        return self._store_host.node_id in node_ids if self._store_host else not self.drained.issuperset(node_ids)

    async def selector(self) -> dict[str, str]:
        """Return the labels that a worker's node must have, whatever the worker's role."""
        if not self._only_store_host:
            return {NODE_LABEL: f"!in({','.join(sorted(self.drained))})"} if self.drained else {}
        nodes = await asyncio.to_thread(live_nodes)
        if self._store_host and self._store_host.node_id in nodes:
            return {NODE_LABEL: self._store_host.node_id}
        self._store_host = None
        with_store = {node_id for node_id, node in nodes.items() if self._stores_on(node["NodeManagerAddress"])}
        return {NODE_LABEL: f"in({','.join(sorted(with_store - self.drained | {self._own_node}))})"}

    async def of(self, node_id: str) -> Host:
        """Return the node's host, which is prepared once for all its workers. Raise StartError if it is unusable."""
        node = (await asyncio.to_thread(live_nodes)).get(node_id)
        if node is None or node_id in self.drained:
            raise StartError("the node that Ray chose has been lost or drained")
        address = node["NodeManagerAddress"]
        if self._needs_one_host:
            self._choose_store_host(StoreHost(address, self._own_node if address == self.own.address else node_id))
        if address == self.own.address:
            return self.own
        stores = self._stores_on(address)
        task = self._others.get(node_id)
        if task is None or (task.done() and task.exception()):
            task = self._others[node_id] = asyncio.create_task(self._prepare(OtherHost(node, self.setup, stores)))
        host = await asyncio.shield(task)
        for index in stores:
            await self._stores[index].open(self.drained)
        return host

    async def copy_adapter(self, adapter: Adapter) -> None:
        """Send an adapter to every other host that may run workers, or raise StartError."""
        usable = (await asyncio.to_thread(live_nodes)).keys() - self.drained
        preparing = [asyncio.shield(task) for node_id, task in self._others.items() if node_id in usable]
        # A host that could not be prepared has no workers, and gets every adapter at its next try.
        hosts = [
            each for each in await asyncio.gather(*preparing, return_exceptions=True) if isinstance(each, OtherHost)
        ]
        await asyncio.gather(*(host.copy_adapter(adapter, self._adapters()) for host in hosts))

    def _stores_on(self, address: str) -> list[int]:
        return [index for index, store in self._stores.items() if store.address == address]

    def _choose_store_host(self, place: StoreHost) -> None:
        """Raise StartError unless a worker there would share a store with all the others."""
        if place.address == self.own.address or self._stores_on(place.address):
            self._store_host = self._store_host or place
        if not self._store_host or self._store_host.address != place.address:
            outsider = self._store_host if self._store_host and place.address == self.own.address else place
            raise StartError(
                f"a worker on {outsider.address} would share no store with the others, since no --store serves more "
                "than one host; add --store valkey://HOST:PORT"
            )

    async def _prepare(self, host: OtherHost) -> OtherHost:
        await host.prepare()
        for adapter in {each.id: each for each in self._adapters()}.values():
            await host.copy_adapter(adapter, self._adapters())
        self._background.start(f"copy the logs of {host.address}", host.copy_logs)
        return host
