"""Size a worker's KV pool, and find the longest sequence that it can hold."""

from dataclasses import dataclass

from llm_engine.cache.layout import KVLayout
from llm_engine.config import EngineConfig
from llm_engine.layers.parts import Matrix
from llm_engine.spec.batch import STAGING_BYTES
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import DTYPE_BYTES
from llm_engine.spec.sizes import format_size

MIB, GIB = 2**20, 2**30
CPU_PROCESS_BYTES = 300 * MIB
GPU_PROCESS_BYTES = 2 * GIB + STAGING_BYTES  # of the host's memory, for torch, the CUDA libraries and KV transfers
_TUNED_PROCESS_BYTES = 150 * MIB  # It imports no torch, unless it is one rank of several.
_FALLBACK_PROCESS_BYTES = 400 * MIB  # It imports Transformers too.


class WeightsDoNotFitError(StartError):
    """The weights leave no memory for a KV pool. `problem` gives the sizes, so that a caller can add a remedy."""

    def __init__(self, problem: str, remedy: str = "use a smaller model or fewer workers") -> None:
        super().__init__(f"{problem}; {remedy}")
        self.problem = problem


@dataclass(frozen=True)
class MemoryNeeds:
    """A worker needs this of memory. Where workers have ranks, each rank counts as one, of the largest size."""

    model: str
    layout: KVLayout
    weight_bytes: int
    shared_weight_bytes: int | None  # of all the workers of a host together, if they map the same files
    vocab_size: int
    sequence_tokens: int
    token_budget: int
    max_num_seqs: int
    process_bytes: int = CPU_PROCESS_BYTES  # if it runs on a CPU

    def blocks_for_sequences(self, count: int) -> int:
        tokens = self.sequence_tokens
        return count * self.layout.peak_blocks(tokens) + self.layout.step_blocks(tokens, self.token_budget)


@dataclass(frozen=True)
class PoolBudget:
    """One worker's KV pool may take `most_bytes`, and takes `default_bytes` unless the user sets its size."""

    most_bytes: int
    default_bytes: int


def cpu_process_bytes(path: str, degree: int, token_budget: int, vocab_size: int) -> int:
    """Return the allowance for a rank on a CPU, without its weights and its pool."""
    if path == "tuned" and degree == 1:
        logits_bytes = token_budget * vocab_size * DTYPE_BYTES["float32"]
        return min(_TUNED_PROCESS_BYTES + logits_bytes, CPU_PROCESS_BYTES)
    return _FALLBACK_PROCESS_BYTES if path == "fallback" else CPU_PROCESS_BYTES


def check_weights_fit(model: str, weight_bytes: int, free_bytes: int, overhead: int = 0, kind: str = "memory") -> None:
    if weight_bytes + overhead >= free_bytes:
        besides = f" and running it {format_size(overhead)}" if overhead else ""
        raise WeightsDoNotFitError(
            f"{model} does not fit in {kind}: its weights take {format_size(weight_bytes)}{besides}, but "
            f"{format_size(free_bytes)} is free"
        )


def pool_blocks(needs: MemoryNeeds, budget: PoolBudget, asked: int | None) -> int:
    """Return the KV blocks of each pool: as many as were asked for, or else as many as fit and can be used."""
    if not (block_bytes := needs.layout.block_bytes):
        return 0
    if asked is None:
        # Counting every group in full leaves a window model room to cache prefixes, too.
        layout, tokens = needs.layout, needs.sequence_tokens
        states = 2 + tokens // layout.hit_tokens  # the running one, its copy, and the snapshots
        useful = needs.max_num_seqs * (len(layout.groups) * layout.blocks_for(tokens) + states * layout.state_blocks)
        return min(budget.default_bytes // block_bytes, useful)
    if asked * block_bytes > budget.most_bytes:
        raise StartError(
            f"--num-blocks {asked} takes {format_size(asked * block_bytes)} a worker, but "
            f"{format_size(budget.most_bytes)} is left for each; use at most {budget.most_bytes // block_bytes}"
        )
    return asked


def sequence_limit(needs: MemoryNeeds, num_blocks: int, explicit: bool) -> int:
    """Return the longest sequence to accept: the one asked for, or else the longest that fits."""
    wanted = needs.sequence_tokens
    fits = needs.layout.max_tokens(num_blocks, needs.token_budget, wanted)
    if fits < wanted and (explicit or fits < 2):
        needed = needs.blocks_for_sequences(1)
        raise StartError(
            f"a sequence of {wanted:,} tokens needs {needed:,} KV blocks "
            f"({format_size(needed * needs.layout.block_bytes)}), but the pool has {num_blocks:,}, which hold "
            f"{fits:,} tokens; raise --num-blocks or --memory, free memory or lower --max-model-len"
        )
    return fits


def describe_weights(config: EngineConfig) -> str:
    """Say what the model's weights take in memory, and in which format."""
    kind = config.quantization if config.weight_formats else config.weight_dtype
    whole = f"{format_size(config.weight_bytes)} in {kind}"
    active_bytes = active_weight_bytes(config)
    return whole if active_bytes == config.weight_bytes else f"{whole}, with {format_size(active_bytes)} active"


def describe_capacity(config: EngineConfig, size_bytes: int) -> str:
    """Say how much of the model's KV fits in a cache of this size."""
    layout = config.layout
    if config.is_encoder:
        return f"{size_bytes / MIB:,.0f} MiB, which encoders do not use"
    room = f"{size_bytes / MIB:,.0f} MiB, room for {size_bytes // layout.token_bytes:,} tokens"
    state_tokens = layout.state_blocks * layout.block_size
    return f"{room}, less {state_tokens:,} for each recurrent state" if state_tokens else room


def active_weight_bytes(config: EngineConfig) -> int:
    """Return the size of the weights without the experts that one token leaves unread."""
    if config.decoder is None:
        return config.weight_bytes

    def row_bytes(part: Matrix) -> int:
        stored = config.weight_formats.get(part.name)
        return stored.row_bytes(len(part.inputs)) if stored else len(part.inputs) * DTYPE_BYTES[config.weight_dtype]

    idle = (linear for operation in config.decoder.operations for linear in operation.idle_weights)
    return config.weight_bytes - sum(len(part.outputs) * row_bytes(part) for linear in idle for part in linear.parts)
