"""Divide a host's memory among a cluster's processes, KV pools and stores."""

from dataclasses import dataclass
from typing import NamedTuple

from llm_engine.planning.sizing import (
    GIB,
    GPU_PROCESS_BYTES,
    MIB,
    MemoryNeeds,
    PoolBudget,
    WeightsDoNotFitError,
    check_weights_fit,
)
from llm_engine.spec.errors import StartError
from llm_engine.spec.sizes import format_size, parse_size

STORE_HEADROOM = 1.5  # A store's server may take this many times what it holds.
DEFAULT_SHARE = 0.5  # of the machine, for the whole cluster
_LEAST_SHARE = 0.25  # of the memory that the weights leave free, for all KV, where they alone fill the default share
_MOST_SHARE = 0.5  # of that memory, for the pools, unless `--memory` allows more
_POOL_CAP_BYTES = 2 * GIB  # A CPU decodes too slowly to make use of more,
_POOL_CAP_SEQUENCES = 4  # unless this many sequences of full length need it.
_LEAST_STORE_BYTES = 64 * MIB
_STORE_FLOOR_SHARE = 0.25  # Under `--memory`, the stores keep this much of the KV's memory, whatever the pools need.


class OtherParts(NamedTuple):
    """Besides its workers, a cluster has these on a host."""

    size_bytes: int = 0  # of its other processes
    sized_store_bytes: int = 0  # of the stores in memory whose size the user has set
    unsized_stores: int = 0  # the number of the other stores in memory
    free_bytes: int | None = None  # on a host that serves already: what would be free with no workers and empty stores
    busy_gpus: tuple[str, ...] = ()  # the ids of those that other models use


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
        if self.limit_bytes and self.others.unsized_stores:
            stores_bytes = room_bytes - workers * part_bytes
            kept_bytes = _leave_room_to_grow(needs, workers, room_bytes, stores_bytes)
            part_bytes += (stores_bytes - kept_bytes) // workers
            most_default_bytes = max(most_bytes, workers * part_bytes)
        default_bytes = min(max(part_bytes, one), most_default_bytes // workers, max(_POOL_CAP_BYTES, several))
        return PoolBudget(max(most_bytes // workers, default_bytes), default_bytes)

    def after_workers(self, needs: MemoryNeeds, workers: int, pool_bytes: int | None) -> tuple[int, int]:
        """Return the largest default size of a store, and what the workers take when their pools are full.

        `pool_bytes` is each worker's pool, or None if the pools and the weights are on GPUs.
        """
        on_gpus = pool_bytes is None
        weight_bytes, process_bytes = (0, workers * GPU_PROCESS_BYTES) if on_gpus else _cpu_bytes(needs, workers)
        room_bytes, pools_bytes = self._room(needs, weight_bytes, process_bytes), workers * (pool_bytes or 0)
        left_bytes, planned_bytes = room_bytes - pools_bytes, weight_bytes + process_bytes + pools_bytes
        if self.limit_bytes:
            left_bytes = left_bytes if on_gpus else _leave_room_to_grow(needs, workers, room_bytes, left_bytes)
            return _each_store(left_bytes, self.others), planned_bytes
        layout = needs.layout
        sequence_bytes = needs.sequence_tokens * layout.token_bytes + layout.state_blocks * layout.block_bytes
        return max(_each_store(left_bytes, self.others), sequence_bytes), planned_bytes

    def _room(self, needs: MemoryNeeds, weight_bytes: int, process_bytes: int) -> int:
        """Return the bytes for pools and unsized stores. Raise WeightsDoNotFitError if `--memory` leaves none."""
        others = self.others
        bound_bytes = self.limit_bytes or int(self.total_bytes * DEFAULT_SHARE)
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


def _leave_room_to_grow(needs: MemoryNeeds, workers: int, room_bytes: int, stores_bytes: int) -> int:
    """Return what the stores keep of their equal part. Pools can give room back later, and stores cannot.

    If that is enough, they give up as much as lets an update fit beside the least pools, or else one more worker.
    """
    pool_bytes = needs.blocks_for_sequences(1) * needs.layout.block_bytes
    spare_bytes = room_bytes - workers * pool_bytes
    useful_bytes = max(pool_bytes // 2, 2 * needs.layout.stored_bytes(needs.layout.hit_tokens), _LEAST_STORE_BYTES)
    least_bytes = min(stores_bytes, int(STORE_HEADROOM * useful_bytes))
    update_bytes = sum(_cpu_bytes(needs, workers)) + workers * pool_bytes
    worker_bytes = needs.process_bytes + pool_bytes + (0 if needs.shared_weight_bytes else needs.weight_bytes)
    for growth_bytes in (update_bytes, worker_bytes):
        if spare_bytes - growth_bytes >= least_bytes:
            return min(stores_bytes, spare_bytes - growth_bytes)
    return stores_bytes


def _each_store(left_bytes: int, others: OtherParts) -> int:
    return int(left_bytes / STORE_HEADROOM / max(1, others.unsized_stores))


def _cpu_bytes(needs: MemoryNeeds, workers: int) -> tuple[int, int]:
    """Return what the workers' weights take, and what their processes take besides."""
    return needs.shared_weight_bytes or needs.weight_bytes * workers, workers * needs.process_bytes
