"""Divide a host's memory among the workers of all models, with no I/O."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from llm_engine.config import EngineConfig
from llm_engine.planning.sizing import GPU_PROCESS_BYTES, cpu_process_bytes


@dataclass(frozen=True)
class WorkerMemory:
    """What one worker, with all its ranks, takes of its host."""

    own_bytes: int  # its processes, its own copy of any weights, and a draft model's pool
    mapped_weights: frozenset[tuple[Hashable, int]]  # the name and the size of each set that workers can share
    block_bytes: int  # 0 if its pool is on a GPU
    least_blocks: int
    most_blocks: int
    planned_bytes: int = 0  # what its model's plan gives to all the model's workers on this host

    @classmethod
    def of(cls, config: EngineConfig, degree: int) -> "WorkerMemory":
        if config.device == "cuda":
            return cls(degree * GPU_PROCESS_BYTES, frozenset(), 0, config.num_blocks, config.num_blocks)
        is_tuned = config.path == "tuned"
        own_bytes = degree * cpu_process_bytes(config.path, degree, config.token_budget, config.vocab_size)
        mapped = [_mapped_weights(config, degree)] if is_tuned else []
        if not is_tuned:
            own_bytes += config.weight_bytes
        if draft := config.draft:  # Rank 0 alone runs it.
            own_bytes += draft.num_blocks * draft.layout.block_bytes
            mapped.append(_mapped_weights(draft, 1))
        block_bytes = degree * config.layout.split(degree).block_bytes
        blocks = config.least_blocks, config.num_blocks
        return cls(own_bytes, frozenset(mapped), block_bytes, *blocks, config.planned_bytes)

    def blocks_within(self, size_bytes: int) -> int:
        """Return the size of its pool when each pool is offered so many bytes."""
        fitting = size_bytes // self.block_bytes if self.block_bytes else self.most_blocks
        return min(max(fitting, self.least_blocks), self.most_blocks)


def taken_bytes(workers: Iterable[WorkerMemory], pool_bytes: int = 0) -> int:
    """Return what these workers take together when each pool is offered `pool_bytes`. By default, that is the least."""
    workers = list(workers)
    mapped = {weights for worker in workers for weights in worker.mapped_weights}
    own = (worker.own_bytes + worker.blocks_within(pool_bytes) * worker.block_bytes for worker in workers)
    return sum(own) + sum(size_bytes for _, size_bytes in mapped)


def divide(room_bytes: int, workers: Sequence[WorkerMemory]) -> list[int]:
    """Return the blocks of each worker's pool: equal in bytes but for their own bounds, and as many as fit."""
    offers = range(max((worker.most_blocks * worker.block_bytes for worker in workers), default=0) + 1)
    num_fitting = bisect_right(offers, room_bytes, key=lambda offer: taken_bytes(workers, offer))
    return [worker.blocks_within(max(0, num_fitting - 1)) for worker in workers]


def _mapped_weights(config: EngineConfig, degree: int) -> tuple[Hashable, int]:
    name = config.weights_id, config.weight_dtype, config.quantization, config.arithmetic, degree
    return name, config.weight_bytes
