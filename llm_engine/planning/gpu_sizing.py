"""Share a host's GPUs among its workers, and size the KV pool for the memory that is left."""

import math
from collections.abc import Callable

from llm_engine.config import EngineConfig, EngineOptions
from llm_engine.planning.machine import Gpu
from llm_engine.planning.sizing import GIB, MIB, MemoryNeeds, PoolBudget, check_weights_fit

MeasureWorker = Callable[[EngineConfig, list[Gpu], Callable[[str], None]], list[int]]
"""It runs a rank's largest steps on the GPUs, and returns for each the bytes taken, with weights but no KV pool."""

_CONTEXT_BYTES = 640 * MIB  # A process has its CUDA context before it can measure anything.
_TRANSFER_BYTES = 256 * MIB  # for chunks that are copied one by one, beside a step
_COLLECTIVE_BYTES = GIB  # The buffers of NCCL need other ranks, so they are not measured either.
_ESTIMATED_STEP_BYTES = 2 * GIB  # for activations, attention scores and the libraries' workspaces
_FRAGMENTATION = 1.1  # Steps of other shapes leave gaps in torch's cache.


def share_gpus(gpus: list[Gpu], ranks: int) -> tuple[int, bool, list[str]]:
    """Return the ranks on each GPU, whether they map one copy of the weights, and notes for the user."""
    per_gpu = math.ceil(ranks / len(gpus))
    share_weights = per_gpu > 1 and all(gpu.shares_memory for gpu in gpus)
    notes = []
    if per_gpu > 1:
        weights = "one copy of the weights" if share_weights else "a copy of the weights each, as its driver requires"
        notes.append(f"Up to {per_gpu} workers share a GPU, with {weights}.")
    if idle := len(gpus) - math.ceil(ranks / per_gpu):
        notes.append(f"{idle} of {len(gpus)} GPUs stay idle; raise --prefill, --decode or --tp to use them.")
    return per_gpu, share_weights, notes


def gpus_needed(options: EngineOptions, ranks: int) -> int:
    """Return the fewest GPUs that can run the ranks. NCCL refuses two ranks of one worker on the same GPU."""
    return 1 if options.prefill_tp == options.decode_tp == 1 else ranks


def gpu_pool_budget(
    needs: MemoryNeeds, gpu: Gpu, options: EngineOptions, ranks: int, share_weights: bool, measured_bytes: int | None
) -> PoolBudget:
    """Size the pool of each of the `ranks` on this GPU. Without `measured_bytes`, estimate a step."""
    reserved = 1 - options.gpu_memory_utilization
    usable = max(0, gpu.free_bytes - int(gpu.total_bytes * reserved))
    if measured_bytes is None:
        each = _ESTIMATED_STEP_BYTES + 2 * 4 * needs.token_budget * needs.vocab_size  # a step's logits, twice
    else:
        each = int(_FRAGMENTATION * max(0, measured_bytes - needs.weight_bytes)) + _CONTEXT_BYTES + _TRANSFER_BYTES
        each += _COLLECTIVE_BYTES if max(options.prefill_tp, options.decode_tp) > 1 else 0
    weights = needs.weight_bytes * (1 if share_weights else ranks)
    check_weights_fit(needs.model, weights, usable, ranks * each, "GPU memory")
    left = (usable - weights - ranks * each) // ranks
    return PoolBudget(left, left)
