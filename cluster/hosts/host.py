"""One host that workers run on, with its memory budget, its core board and its logs."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from cluster.hosts.budget import HostBudget
from cluster.hosts.tasks import LogPosition, create_board, kill_ranks, read_logs, read_memory
from cluster.process.logs import append_log
from cluster.process.pids import Pid, send_signal
from cluster.runtime.actors import WAKE_SIGNAL, WorkerSetup
from cluster.runtime.node_tasks import Node, address_of, live_nodes, run_on, session_folder
from cluster.runtime.placement import bound_stores
from cluster.settings import ClusterSettings
from cluster.stores.servers import with_host_stores, with_started_stores
from kv_store.spec import StoreSpec
from llm_engine.parallel.cores import BOARD_SLOTS
from llm_engine.planning.host_memory import OtherParts, memory_limit_bytes
from llm_engine.spec.background import BackgroundTasks
from llm_engine.spec.errors import StartError

T = TypeVar("T")
LOGS_EVERY_S = 1.0
CLEAR_TIMEOUT_S = 5.0  # the host may be gone, which Ray takes much longer to notice


class Host:
    """The host of `up`, whose files and processes the supervisor can reach by itself."""

    budget: HostBudget

    def __init__(self, address: str, setup: WorkerSetup, unreachable: Collection[int]) -> None:
        self.address, self.setup = address, setup
        self.unreachable = tuple(sorted(unreachable))  # the stores that its workers cannot use
        self._slots: set[int] = set()  # of the core board

    async def open_budget(self, memory: str | None, others: OtherParts, stores: Iterable[StoreSpec]) -> None:
        """Measure what is free before the first worker comes. `stores` will come to take some of that."""
        others = with_started_stores(others, stores)
        self.budget = HostBudget(self.address, memory_limit_bytes(memory), others, await self._run(read_memory, ()))

    async def measure(self) -> HostBudget:
        """Return the budget, brought up to date with what other programs take."""
        pids = [pid for claim in self.budget.claims for pid in claim.pids]
        self.budget.update(await self._run(read_memory, pids))
        return self.budget

    def take_slots(self, degree: int) -> list[int]:
        """Reserve a slot for each rank on the core board, through which a host's workers share its cores."""
        slots = [slot for slot in range(BOARD_SLOTS) if slot not in self._slots][:degree]
        if len(slots) < degree:
            raise StartError(f"{self.address} can run at most {BOARD_SLOTS} worker processes")
        self._slots.update(slots)
        return slots

    async def wake(self, pids: Sequence[Pid]) -> None:
        """Make a worker's actors take the calls that wait for them. A host that is gone is no error."""
        with suppress(StartError, TimeoutError):
            await asyncio.wait_for(self._run(send_signal, pids, WAKE_SIGNAL), CLEAR_TIMEOUT_S)

    async def release(self, slots: Sequence[int], pids: Sequence[Pid]) -> None:
        """Kill a worker's ranks, and free their slots."""
        try:
            await self._run(kill_ranks, pids, self.setup.core_board, slots)
        finally:
            self._slots.difference_update(slots)

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.to_thread(function, *arguments)


class OtherHost(Host):
    """Any other host. It has its own core board and logs, and is reached through Ray tasks."""

    def __init__(self, node: Node, setup: WorkerSetup, own_stores: Collection[int]) -> None:
        folder = session_folder(node) / f"clusterctl-{secrets.token_hex(4)}"
        setup_there = replace(setup, core_board=folder / "cores", log_folder=folder)
        super().__init__(address_of(node), setup_there, set(bound_stores(setup.stores)) - set(own_stores))
        self._node, self._copies, self._own_stores = node, setup.log_folder, own_stores
        self._log_positions: dict[str, LogPosition] = {}

    async def prepare(self, settings: ClusterSettings, background: BackgroundTasks) -> Host:
        """Make its core board, measure its free memory, and begin to copy its logs."""
        await self._run(create_board, self.setup.core_board)
        others = with_host_stores(settings.stores, settings.store_size_bytes)
        await self.open_budget(settings.memory, others, (self.setup.stores[index] for index in self._own_stores))
        background.start(f"copy the logs of {self.address}", self._copy_logs)
        return self

    async def _copy_logs(self) -> None:
        """Copy its workers' logs into the log folder of `up`, for as long as the host lives."""
        positions = self._log_positions
        while await asyncio.to_thread(lambda: self._node["NodeID"] in live_nodes()):
            with suppress(StartError):
                while True:
                    added = await self._run(read_logs, self.setup.log_folder, positions)
                    for name, (position, text) in added.items():
                        append_log(self._copies / name, text)
                        positions[name] = position
                    await asyncio.sleep(LOGS_EVERY_S)
            await asyncio.sleep(LOGS_EVERY_S)

    async def release(self, slots: Sequence[int], pids: Sequence[Pid]) -> None:
        with suppress(StartError, TimeoutError):
            await asyncio.wait_for(super().release(slots, pids), CLEAR_TIMEOUT_S)

    async def _run(self, function: Callable[..., T], *arguments: object) -> T:
        return await run_on(self._node, function, *arguments)
