"""Divide a host's memory among a cluster's processes, KV pools and stores."""

from dataclasses import dataclass
from typing import NamedTuple

from llm_engine.planning.sizing import (
    CPU_PROCESS_BYTES,
    GIB,
    MIB,
    MemoryNeeds,
    PoolBudget,
    WeightsDoNotFitError,
    check_weights_fit,
)
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import format_size, parse_size

STORE_HEADROOM = 1.5  # A store's server may take this many times what it holds.
_DEFAULT_SHARE = 0.5  # of the machine, for the whole cluster
_LEAST_SHARE = 0.25  # of the memory that the weights leave free, for all KV, where they alone fill the default share
_MOST_SHARE = 0.5  # of that memory, for the pools, unless `--memory` allows more
_POOL_CAP_BYTES = 2 * GIB  # A CPU decodes too slowly to make use of more,
_POOL_CAP_SEQUENCES = 4  # unless this many sequences of full length need it.
_STORE_FLOOR_SHARE = 0.25  # Under `--memory`, the stores keep this much of the KV's memory, whatever the pools need.
GPU_PROCESS_BYTES = 2 * GIB  # of the host's memory, for torch and the CUDA libraries


class OtherParts(NamedTuple):
    """Besides its workers, a cluster has these on a host."""

    size_bytes: int = 0  # of its other processes
    sized_store_bytes: int = 0  # of the stores in memory whose size the user has set
    unsized_stores: int = 0  # the number of the other stores in memory


NO_OTHER_PARTS = OtherParts()


@dataclass(frozen=True)
class HostMemory:
    """What a host has, and what the cluster's workers must leave to its other parts."""

    free_bytes: int
    total_bytes: int
    limit_bytes: int | None  # from `--memory`
    others: OtherParts

    def cpu_pool_budget(self, needs: MemoryNeeds, workers: int) -> PoolBudget:
        """Give each pool, and each store, an equal part of what the weights and the processes leave."""
        weight_bytes, process_bytes = _cpu_bytes(needs, workers)
        check_weights_fit(needs.model, weight_bytes, self.free_bytes, process_bytes)
        left_bytes = self.free_bytes - weight_bytes - process_bytes
        room_bytes = self._room(needs, weight_bytes, process_bytes)
        if self.limit_bytes:
            most_bytes = int(room_bytes * (1 - _STORE_FLOOR_SHARE)) if self.others.unsized_stores else room_bytes
            most_default_bytes = most_bytes
        else:
            most_bytes, most_default_bytes = left_bytes, int(left_bytes * _MOST_SHARE)
            room_bytes = max(room_bytes, int(left_bytes * _LEAST_SHARE))
        one, several = (needs.blocks_for_sequences(n) * needs.layout.block_bytes for n in (1, _POOL_CAP_SEQUENCES))
        part_bytes = int(room_bytes / (workers + STORE_HEADROOM * self.others.unsized_stores))
        default_bytes = min(max(part_bytes, one), most_default_bytes // workers, max(_POOL_CAP_BYTES, several))
        return PoolBudget(most_bytes // workers, default_bytes)

    def after_workers(self, needs: MemoryNeeds, workers: int, pool_bytes: int | None) -> tuple[int, int | None]:
        """Return the largest default size of a store, and what `--memory` leaves for stores and ranks.

        `pool_bytes` is each worker's pool, or None if the pools and the weights are on GPUs.
        """
        weight_bytes, process_bytes = _cpu_bytes(needs, workers) if pool_bytes else (0, workers * GPU_PROCESS_BYTES)
        left_bytes = self._room(needs, weight_bytes, process_bytes) - workers * (pool_bytes or 0)
        store_bytes = _each_store(left_bytes, self.others)
        if self.limit_bytes:
            shared_bytes = (needs.shared_weight_bytes or 0) if pool_bytes else 0
            return store_bytes, self.limit_bytes - self.others.size_bytes - shared_bytes
        layout = needs.layout
        return max(
            store_bytes, needs.sequence_tokens * layout.token_bytes + layout.state_blocks * layout.block_bytes
        ), None

    def _room(self, needs: MemoryNeeds, weight_bytes: int, process_bytes: int) -> int:
        """Return the bytes for pools and unsized stores. Raise WeightsDoNotFitError if `--memory` leaves none."""
        others = self.others
        bound_bytes = self.limit_bytes or int(self.total_bytes * _DEFAULT_SHARE)
        for_workers = min(bound_bytes - others.size_bytes, self.free_bytes) - others.sized_store_bytes
        if self.limit_bytes and for_workers <= weight_bytes + process_bytes:
            stores = f", the stores {format_size(others.sized_store_bytes)}" if others.sized_store_bytes else ""
            limited = bound_bytes - others.size_bytes < self.free_bytes
            place = f"--memory {format_size(bound_bytes)}" if limited else f"the free {format_size(self.free_bytes)}"
            raise WeightsDoNotFitError(
                f"{needs.model} does not fit in {place}: its weights take {format_size(weight_bytes)}{stores} and "
                f"the processes {format_size(process_bytes + others.size_bytes)}, before any KV cache",
                "raise --memory, or use a smaller model or fewer workers",
            )
        return for_workers - weight_bytes - process_bytes


def head_store_bytes(limit_bytes: int | None, others: OtherParts) -> int | None:
    """Return the largest default size of a store on a host that has no worker, or raise StartError."""
    taken_bytes = others.size_bytes + others.sized_store_bytes
    if limit_bytes and limit_bytes <= taken_bytes:
        raise StartError(
            f"the router and the stores take {format_size(taken_bytes)}, which is more than --memory "
            f"{format_size(limit_bytes)}; raise it"
        )
    return limit_bytes and _each_store(limit_bytes - taken_bytes, others)


def memory_limit_bytes(memory: str | int | None) -> int | None:
    """Read the value of `--memory`, or raise StartError."""
    try:
        limit_bytes = None if memory is None else parse_size(str(memory))
    except ValueError as error:
        raise StartError(f"--memory: {error}") from None
    if limit_bytes and limit_bytes < MIB:
        raise StartError(f"--memory {memory} is only {limit_bytes:,} bytes; give it a unit, as in 8GiB")
    return limit_bytes


def _each_store(left_bytes: int, others: OtherParts) -> int:
    return int(left_bytes / STORE_HEADROOM / max(1, others.unsized_stores))


def _cpu_bytes(needs: MemoryNeeds, workers: int) -> tuple[int, int]:
    """Return what the workers' weights take, and what their processes take besides."""
    return needs.shared_weight_bytes or needs.weight_bytes * workers, workers * CPU_PROCESS_BYTES
