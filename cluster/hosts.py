"""The hosts that workers are placed on: what each must be given first, and what it has room for."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.actors import WorkerSetup
from cluster.host_chores import LogPosition, Pid, clear_after, prepare_host, read_logs
from cluster.logs import append_log
from cluster.placement import bound_stores, check_memory, rank_bytes
from llm_engine.cores import BOARD_SLOTS
from llm_engine.models.machine import free_memory_bytes
from llm_engine.spec.errors import StartError

T = TypeVar("T")
NODE_LABEL = "ray.io/node-id"
LOGS_EVERY_S = 1.0
CLEAR_TIMEOUT_S = 5.0  # the host may be gone, which Ray takes much longer to notice

_chore = ray.remote(num_cpus=0, max_retries=0)(lambda function, *arguments: function(*arguments))
_heavy_chore = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(  # its process ends, and takes its memory with it
    lambda function, *arguments: function(*arguments)
)


class Host:
    """The host of `up`, whose files and processes the supervisor can reach by itself."""

    def __init__(self, address: str, setup: WorkerSetup, budget_bytes: int) -> None:
        self.address, self.setup = address, setup
        self.unreachable: tuple[int, ...] = ()  # the stores that its workers cannot use
        self._config = setup.config  # with the model's folder on the host of `up`, where it is measured
        self._budget_bytes = budget_bytes  # what was free for workers before the first came
        self._slots: dict[int, int] = {}  # of the core board, with the bytes that the rank in each may come to use

    async def check_room(self, degrees: Sequence[int]) -> None:
        """Raises StartError unless workers of these degrees fit in memory."""
        if self.setup.config.device == "cpu":  # else each rank has a GPU to itself
            free_bytes = await self._run(free_memory_bytes)
            # A pool takes its memory only as it fills, so not all that is free now can be promised.
            free_bytes = min(free_bytes, self._budget_bytes - sum(self._slots.values()))
            needed_bytes = sum(degree * rank_bytes(self._config, degree) for degree in degrees)
            check_memory(self.address, needed_bytes, free_bytes)

    def take_slots(self, degree: int) -> list[int]:
        slots = [slot for slot in range(BOARD_SLOTS) if slot not in self._slots][:degree]
        if len(slots) < degree:
            raise StartError(f"{self.address} can run at most {BOARD_SLOTS} worker processes")
        self._slots.update(dict.fromkeys(slots, rank_bytes(self._config, degree)))
        return slots

    async def release(self, slots: Sequence[int], pids: Sequence[Pid]) -> None:
        try:
            await self._run(clear_after, pids, self.setup.core_board, slots)
        finally:
            for slot in slots:
                del self._slots[slot]

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.to_thread(function, *arguments)


class OtherHost(Host):
    """It has its own copy of the model, core board and log files."""

    def __init__(self, node: dict[str, Any], setup: WorkerSetup) -> None:
        # Among Ray's own files, which the host's owner already clears away.
        folder = Path(node["RayletSocketName"]).parents[1] / f"clusterctl-{secrets.token_hex(4)}"
        super().__init__(node["NodeManagerAddress"], replace(setup, core_board=folder / "cores", log_folder=folder), 0)
        self.unreachable = bound_stores(setup.stores)
        self._node_id, self._copies = node["NodeID"], setup.log_folder

    async def prepare(self) -> None:
        if len(self.unreachable) == len(self.setup.stores):
            raise StartError(
                f"a worker on {self.address} would share no store with the others, since each --store serves only "
                "the host of `up`; add --store valkey://HOST:PORT"
            )
        config = await self._run(prepare_host, self.setup.config, self.setup.core_board, task=_heavy_chore)
        self.setup = replace(self.setup, config=config)
        self._budget_bytes = await self._run(free_memory_bytes)

    async def copy_logs(self) -> None:
        """Into the log folder of `up`, for as long as the host lives."""
        positions: dict[str, LogPosition] = {}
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

    async def _run(self, function: Callable[..., T], *arguments: object, task: Any = _chore) -> T:
        here = NodeAffinitySchedulingStrategy(self._node_id, soft=False)
        try:
            return await task.options(name=function.__name__, scheduling_strategy=here).remote(function, *arguments)
        except RayTaskError as error:
            raise StartError(f"the host {self.address} cannot be used: {error.cause}") from error
        except RayError as error:
            raise StartError(f"the host {self.address} cannot be used: Ray says {type(error).__name__}") from error


class Hosts:
    def __init__(self, setup: WorkerSetup) -> None:
        self.setup = setup
        self.emptied: set[str] = set()  # the ids of drained nodes, which get no more workers
        self._own_node = ray.get_runtime_context().get_node_id()
        in_memory = sum(spec.capacity_bytes for spec in setup.stores if spec.owned and spec.kind != "file")
        self.own = Host(ray.util.get_node_ip_address(), setup, free_memory_bytes() - in_memory)
        self._others: dict[str, asyncio.Task[Host]] = {}  # by node id
        self._copying: set[asyncio.Task[None]] = set()
        self._only_own = False

    def keep_to_the_stores(self) -> None:
        """From now on, place no worker where it would only be refused."""
        self._only_own = len(bound_stores(self.setup.stores)) == len(self.setup.stores)

    def usable(self, node_ids: Collection[str]) -> bool:
        """Whether any of them may still be given workers."""
        return self._own_node in node_ids if self._only_own else not self.emptied.issuperset(node_ids)

    def selector(self) -> dict[str, str]:
        """The labels that a node must have, whatever the role."""
        if self._only_own:
            return {NODE_LABEL: self._own_node}
        return {NODE_LABEL: f"!in({','.join(sorted(self.emptied))})"} if self.emptied else {}

    async def of(self, node_id: str) -> Host:
        """Prepares it, once for all its workers. Raises StartError."""
        node = (await asyncio.to_thread(live_nodes)).get(node_id)
        if node is None or node_id in self.emptied:
            raise StartError("the node that Ray chose has been lost or drained")
        if node["NodeManagerAddress"] == self.own.address:
            return self.own
        task = self._others.get(node_id)
        if task is None or (task.done() and task.exception()):
            task = self._others[node_id] = asyncio.create_task(self._prepare(OtherHost(node, self.setup)))
        return await asyncio.shield(task)

    async def _prepare(self, host: OtherHost) -> Host:
        await host.prepare()
        self._copying.add(task := asyncio.create_task(host.copy_logs()))
        task.add_done_callback(self._copying.discard)
        return host


def live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
