"""One host's memory is one budget. Each worker has a claim on it, and its KV pool follows the claim's part."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster.hosts.division import WorkerMemory, divide, taken_bytes
from cluster.process.pids import Pid
from cluster.runtime.placement import Shortage
from llm_engine.planning.host_memory import DEFAULT_SHARE, STORE_HEADROOM, OtherParts
from llm_engine.spec.sizes import format_size

NO_MEMORY = WorkerMemory(0, frozenset(), 0, 0, 0)


class MemoryReading(NamedTuple):
    """A host's memory at one moment."""

    total_bytes: int
    free_bytes: int  # counting what the cluster's workers hold, which they can give back


@dataclass(eq=False)
class Claim:
    """A worker's room. It lasts from before the worker's start to its retirement, so a replacement finds it."""

    owner: str  # the worker's deployment
    memory: WorkerMemory = NO_MEMORY
    budget: "HostBudget | None" = None
    blocks: int = 0  # its part of the budget
    cpus: float = 0.0  # of Ray's
    gpus: float = 0.0
    gpu_ids: tuple[str, ...] = ()
    pids: Sequence[Pid] = ()
    resize: Callable[[], Awaitable[None]] | None = None  # It starts to bring a running worker's pool to `blocks`.

    def release(self) -> None:
        if self.budget:
            self.budget.remove(self)


class HostBudget:
    """The claims on one host, and the memory that they share."""

    def __init__(self, address: str, limit_bytes: int | None, others: OtherParts, reading: MemoryReading) -> None:
        """`limit_bytes` is from `--memory`. The stores of `others` all have their sizes, and are still empty."""
        self.claims: list[Claim] = []
        self._address, self._limit_bytes, self._others = address, limit_bytes, others
        self._reading, self._most_free_bytes = reading, reading.free_bytes
        self._shrinking: list[Awaitable[None]] = []

    @property
    def others(self) -> OtherParts:
        """What a plan must leave room for. The running workers are not part of it."""
        return self._others._replace(free_bytes=self._free_bytes + self._stored_bytes)

    def update(self, reading: MemoryReading) -> None:
        self._reading, self._most_free_bytes = reading, max(self._most_free_bytes, reading.free_bytes)

    def shortage(self, new: Sequence[WorkerMemory], without: Collection[str] = ()) -> Shortage | None:
        """Say why new workers do not fit even with the least pools, beside those of all owners but `without`."""
        staying = [claim.memory for claim in self.claims if claim.owner not in without]
        spare_bytes = self._room_bytes - taken_bytes(staying)
        needed_bytes = taken_bytes([*staying, *new]) - taken_bytes(staying)
        if needed_bytes <= spare_bytes:
            return None
        is_limited = self._limit_bytes and self._room_bytes < self._free_bytes
        within = f" within --memory {format_size(self._limit_bytes or 0)}" if is_limited else ""
        return Shortage(
            f"the new workers need at least {format_size(needed_bytes)} of memory, and {self._address} has "
            f"{format_size(max(0, spare_bytes))} to spare{within} with every KV cache at its smallest",
            "ask for fewer workers or a lower --max-model-len or --num-blocks, which `clusterctl model update` changes",
        )

    def add(self, claims: Sequence[Claim]) -> None:
        """Take the room of these claims from the other pools. Await `settled` before any of it is used."""
        for claim in claims:
            claim.budget = self
        self.claims += claims
        self._divide()

    def remove(self, claim: Claim) -> None:
        claim.budget = None
        self.claims.remove(claim)
        self._divide()

    async def settled(self) -> None:
        """Wait until every pool that has had to shrink has given its memory back."""
        while self._shrinking:
            resizing = self._shrinking[0]
            await asyncio.shield(resizing)
            self._shrinking = [each for each in self._shrinking if each is not resizing]

    @property
    def _stored_bytes(self) -> int:
        return int(self._others.sized_store_bytes / STORE_HEADROOM)

    @property
    def _free_bytes(self) -> int:
        """What the host has for workers. A store takes its memory only as it fills, so that is set aside."""
        return min(self._reading.free_bytes, self._most_free_bytes - self._stored_bytes)

    @property
    def _room_bytes(self) -> int:
        """The most that all the workers may take."""
        return min(self._free_bytes, self._left_of(self._limit_bytes)) if self._limit_bytes else self._free_bytes

    def _left_of(self, bound_bytes: int) -> int:
        return bound_bytes - self._others.size_bytes - self._others.sized_store_bytes

    def _divide(self) -> None:
        workers, room_bytes = [claim.memory for claim in self.claims], self._room_bytes
        if not self._limit_bytes:  # One model's plan may pass the default share, and so may the least pools.
            share_bytes = self._left_of(int(DEFAULT_SHARE * self._reading.total_bytes))
            room_bytes = min(room_bytes, max([share_bytes, *(worker.planned_bytes for worker in workers)]))
        for claim, blocks in zip(self.claims, divide(room_bytes, workers), strict=True):
            old_blocks, claim.blocks = claim.blocks, blocks
            if claim.resize and blocks != old_blocks:
                resizing = claim.resize()
                if blocks < old_blocks:
                    self._shrinking.append(resizing)
