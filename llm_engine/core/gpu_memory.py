"""Measure what a worker takes of a GPU's memory besides its KV pool, by running its largest steps.

The steps run in a process of their own, since a process keeps some of a GPU's memory until it exits.
"""

import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions

import msgspec
import numpy as np

from llm_engine.backends.base import Model
from llm_engine.config import EngineConfig
from llm_engine.core.loader import load_model, quantize_model
from llm_engine.disk_cache import cached_value
from llm_engine.parallel.cores import CoreShare
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning.machine import Gpu
from llm_engine.sampling.sampler import SamplerState, SampleTask, ScoreTask
from llm_engine.spec.batch import PROBE_TOKENS, Batch
from llm_engine.spec.errors import StartError
from llm_engine.spec.sampling import TokenMask

_TIMEOUT_S = 1800
# The driver tells only what all processes take together. What another takes during the trial would be counted as ours,
# and then kept in the disk cache, so no more than this is believed.
_MAX_OUTSIDE_TORCH_BYTES = 2 << 30


def measure_worker_bytes(config: EngineConfig, gpus: list[Gpu], progress: Callable[[str], None]) -> list[int]:
    """Return the most that a rank takes on each of these GPUs, with its weights and without its pool."""
    quantize_model(config, progress)
    progress("Measuring a step's GPU memory")
    # The checks at start need these blocks. Every token of the measured steps shares one.
    blocks = config.layout.blocks_for(PROBE_TOKENS) * len(config.layout.groups)
    small = replace(config, num_blocks=blocks, share_weights=False, notes=())
    small = replace(small, store_bytes=None, planned_bytes=0, gpu_blocks={})  # They would spoil the cache's key.
    given = msgspec.json.encode(shard_config(small, 0, min(config.prefill_tp, config.decode_tp))).decode()
    # The emptiest GPU of each kind stands for the others.
    kinds = {gpu.name: index for index, gpu in sorted(enumerate(gpus), key=lambda item: item[1].free_bytes)}
    releases = [each.version for each in distributions(name="clusterctl")]
    measured = {
        name: cached_value("gpu-memory", [given, name, releases], int, partial(_measure_elsewhere, given, index))
        for name, index in kinds.items()
    }
    return [measured[gpu.name] for gpu in gpus]


def run_largest_steps(model: Model, config: EngineConfig) -> None:
    """Score a whole token budget at the end of the longest prompt, then sample a full batch in the costliest way."""
    from llm_engine.sampling.device_check import EVERY_FEATURE

    layout, longest = config.layout, config.max_model_len
    tables = np.ones((config.max_num_seqs, len(layout.groups), layout.blocks_for(longest)), np.int32)

    def batch(spans: list[range]) -> Batch:
        positions = np.concatenate(spans, dtype=np.int32)
        starts = np.cumsum([0, *map(len, spans)], dtype=np.int32)
        rows = np.arange(len(spans), dtype=np.int32)
        tokens = np.arange(len(positions), dtype=np.int32)
        return Batch(tokens % config.vocab_size, positions, starts, rows, tables, tokens)

    prompt = range(max(0, longest - config.token_budget), longest)
    if config.pooling:
        model.forward(batch([prompt]))
        return
    model.step(batch([prompt]), [ScoreTask(row, 0, EVERY_FEATURE.logprobs or 0) for row in range(len(prompt))])
    mask, rows = b"\xff" * config.vocab_size, range(config.max_num_seqs)
    costliest = replace(EVERY_FEATURE, top_k=config.vocab_size - 1)
    draws = [SampleTask(row, SamplerState.after(costliest, 0, [0], 1), TokenMask(mask)) for row in rows]
    model.step(batch([range(1)] * len(rows)), draws)


def _measure_elsewhere(config_json: str, gpu_index: int) -> int:
    command = [sys.executable, "-P", "-m", "llm_engine.core.gpu_memory", str(gpu_index)]
    try:
        answer = subprocess.run(command, input=config_json, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired as error:
        raise StartError(f"a trial step on the GPU did not end in {_TIMEOUT_S} s; check nvidia-smi") from error
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2] or f"it ended with status {answer.returncode}"
        raise StartError(f"a trial step on the GPU failed: {cause}")
    return int(answer.stdout.split()[-1])


def _measure(config: EngineConfig, gpu_index: int) -> int:
    import torch
    from torch import cuda

    cuda.set_device(gpu_index)
    free_before, _ = cuda.mem_get_info()
    with closing(load_model(config, CoreShare())) as model:
        try:
            run_largest_steps(model, config)
        except torch.OutOfMemoryError:
            sys.exit("it ran out of memory; lower --token-budget or --max-num-seqs, or use --quantization")
        # The driver also sees what torch does not: loaded kernels, CUDA graphs and the libraries' own memory.
        outside_torch = free_before - cuda.mem_get_info()[0] - cuda.memory_reserved()
    outside_torch = min(max(0, outside_torch), _MAX_OUTSIDE_TORCH_BYTES)
    return cuda.max_memory_reserved() + outside_torch - config.num_blocks * config.layout.block_bytes


if __name__ == "__main__":
    print(_measure(msgspec.json.decode(sys.stdin.read(), type=EngineConfig), int(sys.argv[1])))
