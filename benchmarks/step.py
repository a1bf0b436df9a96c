"""Time the tuned CPU path alone: decode steps, a long prefill, and the copies of a hand-off.

    python benchmarks/step.py [--model ID] [--threads N] [--instructions avx2] [--kv-cache-dtype int8]

Prints the best and the median of several runs, in milliseconds.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from llm_engine.backends.cpu.decoder import CompiledDecoder
from llm_engine.backends.cpu.host import VARIANTS
from llm_engine.config import DEFAULT_MODEL, EngineConfig, EngineOptions
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.batch import Batch

DECODE_CONTEXT, MOST_ROWS, PROMPT_TOKENS = 192, 32, 1560


def make_batch(config: EngineConfig, sequences: int, start: int, end: int, logits: bool = True) -> Batch:
    """Batch the positions from `start` up to `end` of each sequence, on blocks of its own."""
    shape = (sequences, len(config.layout.groups), config.layout.blocks_for(end))
    tables = np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape[::-1]).T.copy()
    starts = np.arange(sequences + 1, dtype=np.int32) * (end - start)
    return Batch(
        token_ids=np.random.default_rng(start).integers(config.vocab_size, size=starts[-1], dtype=np.int32),
        positions=np.tile(np.arange(start, end, dtype=np.int32), sequences),
        query_starts=starts,
        table_rows=np.arange(sequences, dtype=np.int32),
        block_tables=tables,
        logit_rows=starts[1:] - 1 if logits else starts[:0],
    )


def workloads(config: EngineConfig, model: CompiledDecoder) -> dict[str, tuple[Callable[[], object], int]]:
    """Return each workload by name, with how often to run it."""
    for start in range(0, DECODE_CONTEXT, 8):
        model.forward(make_batch(config, MOST_ROWS, start, start + 8, logits=False))
    work: dict[str, tuple[Callable[[], object], int]] = {}
    for rows in (1, 8, MOST_ROWS):
        batch = make_batch(config, rows, DECODE_CONTEXT - 1, DECODE_CONTEXT)
        work[f"decode, {rows} rows"] = partial(model.forward, batch), 40

    cuts = [*range(0, PROMPT_TOKENS, config.token_budget), PROMPT_TOKENS]
    steps = [make_batch(config, 1, start, end, end == PROMPT_TOKENS) for start, end in pairwise(cuts)]
    work[f"prefill, {PROMPT_TOKENS} tokens"] = lambda: [model.forward(step) for step in steps], 5

    layout, heads = config.layout, range(config.layout.kv_heads)
    rois = layout.whole_rois(0, PROMPT_TOKENS)
    chunks = [
        (roi.group, np.arange(roi.start, roi.end), heads, memoryview(bytearray(layout.roi_bytes(roi, len(heads)))))
        for roi in rois
    ]
    work["KV read, its whole chunks"] = lambda: [model.kv.read(*chunk) for chunk in chunks], 10
    work["KV write, its whole chunks"] = lambda: [model.kv.write(*chunk) for chunk in chunks], 10
    return work


def main() -> None:
    variants = {variant.name: variant.arithmetic for variant in VARIANTS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--instructions", choices=variants)
    parser.add_argument("--kv-cache-dtype", choices=["auto", "int8"], default="auto")
    arguments = parser.parse_args()
    config = plan_engine(EngineOptions(arguments.model, device="cpu", kv_cache_dtype=arguments.kv_cache_dtype))
    config = replace(config, arithmetic=variants.get(arguments.instructions, config.arithmetic))
    cores = CoreShare(arguments.threads)
    print(f"{config.model}, {config.arithmetic}, {cores.threads} threads")
    for name, (work, runs) in workloads(config, CompiledDecoder(config, cores)).items():
        times_ms = [1e3 * seconds for seconds in timeit.repeat(work, number=1, repeat=runs)]
        print(f"{name:28}{min(times_ms):9.2f}{statistics.median(times_ms):9.2f}")


if __name__ == "__main__":
    main()
