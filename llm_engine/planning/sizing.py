"""How large a worker's KV pool is, and how long a sequence it can hold. Pure arithmetic."""

from dataclasses import dataclass

from llm_engine.planning.machine import Gpu
from llm_engine.spec.errors import StartError
from llm_engine.spec.layout import KVLayout

MIB, GIB = 2**20, 2**30
_CPU_POOL_SHARE = 0.5  # of the memory that weights leave; the rest is for the store, Ray and the user
_CPU_POOL_CAP_BYTES = 2 * GIB  # a CPU decodes too slowly to make use of more,
_CPU_POOL_CAP_SEQUENCES = 4  # unless this many sequences of full length need it
CPU_PROCESS_BYTES = 300 * MIB
_GPU_PROCESS_BYTES = 2 * GIB  # activations, attention scores and the libraries' workspaces


@dataclass(frozen=True)
class Demand:
    """What one worker asks of memory. Where workers have ranks, each rank counts as one, of the largest size."""

    model: str
    layout: KVLayout
    weight_bytes: int
    shared_weight_bytes: int | None  # of all the workers of a host together, if they map the same files
    vocab_size: int
    sequence_tokens: int
    token_budget: int
    max_num_seqs: int

    def blocks_for_sequences(self, count: int) -> int:
        tokens = self.sequence_tokens
        return count * self.layout.peak_blocks(tokens) + self.layout.step_blocks(tokens, self.token_budget)


@dataclass(frozen=True)
class Room:
    """The bytes for one worker's pool."""

    most_bytes: int
    default_bytes: int


def cpu_room(demand: Demand, workers: int, free_bytes: int) -> Room:
    weights = demand.shared_weight_bytes or demand.weight_bytes * workers
    overhead = workers * CPU_PROCESS_BYTES
    check_weights_fit(demand.model, weights, free_bytes, overhead)
    each = (free_bytes - weights - overhead) // workers
    cap = max(_CPU_POOL_CAP_BYTES, demand.blocks_for_sequences(_CPU_POOL_CAP_SEQUENCES) * demand.layout.block_bytes)
    return Room(each, min(int(each * _CPU_POOL_SHARE), cap))


def gpu_room(demand: Demand, gpus: list[Gpu], utilization: float) -> Room:
    """Every worker has the same pool, and may be given any of the GPUs."""
    usable = min(gpu.free_bytes - int(gpu.total_bytes * (1 - utilization)) for gpu in gpus)
    overhead = _GPU_PROCESS_BYTES + 2 * 4 * demand.token_budget * demand.vocab_size  # a step's logits, twice
    check_weights_fit(demand.model, demand.weight_bytes, max(0, usable), overhead, "GPU memory")
    left = usable - demand.weight_bytes - overhead
    return Room(left, left)


def check_weights_fit(model: str, weight_bytes: int, free_bytes: int, overhead: int = 0, kind: str = "memory") -> None:
    if weight_bytes + overhead >= free_bytes:
        besides = f" and running it {_size(overhead)}" if overhead else ""
        raise StartError(
            f"{model} does not fit in {kind}: its weights take {_size(weight_bytes)}{besides}, but "
            f"{_size(free_bytes)} is free; use a smaller model, fewer workers or a 16-bit --dtype"
        )


def pool_blocks(demand: Demand, room: Room, asked: int | None) -> int:
    block_bytes = demand.layout.block_bytes
    if asked is None:
        # Counting every group in full leaves a window model room to cache prefixes, too.
        useful = demand.max_num_seqs * len(demand.layout.groups) * demand.layout.blocks_for(demand.sequence_tokens)
        return min(room.default_bytes // block_bytes, useful)
    if asked * block_bytes > room.most_bytes:
        raise StartError(
            f"--num-blocks {asked} takes {_size(asked * block_bytes)} a worker, but {_size(room.most_bytes)} is "
            f"free for each; use at most {room.most_bytes // block_bytes}"
        )
    return asked


def sequence_limit(demand: Demand, num_blocks: int, explicit: bool) -> int:
    """The longest sequence to accept: the one asked for, or, if the user did not ask, the longest that fits."""
    wanted = demand.sequence_tokens
    fits = demand.layout.max_tokens(num_blocks, demand.token_budget, wanted)
    if fits < wanted and (explicit or fits < 2):
        needed = demand.blocks_for_sequences(1)
        raise StartError(
            f"a sequence of {wanted:,} tokens needs {needed:,} KV blocks ({_size(needed * demand.layout.block_bytes)})"
            f", but the pool has {num_blocks:,}, which hold {fits:,} tokens; "
            "raise --num-blocks, free memory or lower --max-model-len"
        )
    return fits


def _size(size_bytes: int) -> str:
    return f"{size_bytes / GIB:,.1f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:,.1f} MiB"
