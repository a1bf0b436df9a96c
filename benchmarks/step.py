"""Time the tuned CPU path alone: decode steps, a long prefill, and the copies of a hand-off.

    python benchmarks/step.py [--model ID] [--threads N ...] [--instructions avx2] [--kv-cache-dtype int8]
                              [--prompt-tokens N] [--seconds S]

Prints the best and the median of several runs, in milliseconds.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable
from contextlib import closing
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


def fill_pool(config: EngineConfig, model: CompiledDecoder) -> None:
    """Compute the context of one decoding sequence, and copy it to the blocks of the others."""
    batch = make_batch(config, MOST_ROWS, 0, DECODE_CONTEXT)
    first, *others = batch.block_tables
    model.forward(replace(make_batch(config, 1, 0, DECODE_CONTEXT, logits=False), block_tables=first[None]))
    for table in others:
        for source, target in zip(first.ravel().tolist(), table.ravel().tolist(), strict=True):
            model.kv.copy_block(source, target)


def workloads(
    config: EngineConfig, model: CompiledDecoder, prompt_tokens: int
) -> dict[str, tuple[Callable[[], object], int]]:
    """Return each workload by name, with the most times to run it."""
    fill_pool(config, model)
    work: dict[str, tuple[Callable[[], object], int]] = {}
    for rows in (1, 8, MOST_ROWS):
        batch = make_batch(config, rows, DECODE_CONTEXT - 1, DECODE_CONTEXT)
        work[f"decode, {rows} rows"] = partial(model.forward, batch), 40

    cuts = [*range(0, prompt_tokens, config.token_budget), prompt_tokens]
    steps = [make_batch(config, 1, start, end, end == prompt_tokens) for start, end in pairwise(cuts)]
    work[f"prefill, {prompt_tokens} tokens"] = lambda: [model.forward(step) for step in steps], 5

    layout, heads = config.layout, range(config.layout.kv_heads)
    rois = layout.whole_rois(0, prompt_tokens)
    chunks = [
        (roi.group, np.arange(roi.start, roi.end), heads, memoryview(bytearray(layout.roi_bytes(roi, len(heads)))))
        for roi in rois
    ]
    work["KV read, its whole chunks"] = lambda: [model.kv.read(*chunk) for chunk in chunks], 10
    work["KV write, its whole chunks"] = lambda: [model.kv.write(*chunk) for chunk in chunks], 10
    return work


def time_ms(work: Callable[[], object], max_runs: int, limit_s: float) -> list[float]:
    """Time `work` twice, and then again until `max_runs` or `limit_s` is reached."""
    times_s = timeit.repeat(work, number=1, repeat=2)
    while len(times_s) < max_runs and sum(times_s) < limit_s:
        times_s.append(timeit.timeit(work, number=1))
    return [1e3 * seconds for seconds in times_s]


def main() -> None:
    variants = {variant.name: variant.arithmetic for variant in VARIANTS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int, nargs="+", default=[None])
    parser.add_argument("--instructions", choices=variants)
    parser.add_argument("--kv-cache-dtype", choices=["auto", "int8"], default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--seconds", type=float, default=10, help="Stop repeating a workload after this long.")
    arguments = parser.parse_args()
    config = plan_engine(EngineOptions(arguments.model, device="cpu", kv_cache_dtype=arguments.kv_cache_dtype))
    config = replace(config, arithmetic=variants.get(arguments.instructions, config.arithmetic))
    for cores in map(CoreShare, arguments.threads):
        print(f"{config.model}, {config.arithmetic}, {cores.threads} threads")
        with closing(CompiledDecoder(config, cores)) as model:
            for name, (work, max_runs) in workloads(config, model, arguments.prompt_tokens).items():
                times_ms = time_ms(work, max_runs, arguments.seconds)
                print(f"{name:28}{min(times_ms):9.2f}{statistics.median(times_ms):9.2f}")


if __name__ == "__main__":
    main()
