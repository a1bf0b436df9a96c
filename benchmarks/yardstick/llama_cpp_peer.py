"""Run llama.cpp on the workloads, or let it quantise a file. This module runs in that peer's own environment.

llama.cpp is called in process, with no sampling and no HTTP, and gets the better of flash attention on and off, so its
figures flatter it.
"""

import argparse
import ctypes
import json
import os
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import llama_cpp as lc
import numpy as np

from benchmarks.yardstick import COLD_PROMPT_TOKENS, LONG_PROMPT_TOKENS, Figures
from benchmarks.yardstick.divergence import divergence

STEP_TOKENS = 2048
SILENCE = lc.llama_log_callback(lambda *_: None)


class Context:
    """A context holds llama.cpp's KV cache for `sequences` of `length` tokens each."""

    def __init__(self, model: int, flash: bool, sequences: int, length: int) -> None:
        params = lc.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.n_batch = sequences * length, sequences, STEP_TOKENS
        params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
        params.flash_attn_type = int(flash)
        self.context, self.batch = lc.llama_init_from_model(model, params), lc.llama_batch_init(STEP_TOKENS, 0, 1)
        self.vocab_size = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
        self.random = random.Random(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        lc.llama_batch_free(self.batch)
        lc.llama_free(self.context)

    def step(self, spans: list[tuple[int, int, int]], ids: list[int] | None = None) -> float:
        """Compute (sequence, first position, tokens) spans, and return the seconds. `ids` asks for all logits."""
        rows = [(s, p, p == first + count - 1) for s, first, count in spans for p in range(first, first + count)]
        batch = self.batch
        batch.n_tokens = len(rows)
        for i, (sequence, position, last) in enumerate(rows):
            batch.token[i] = ids[i] if ids else self.random.randrange(1000, 30000)
            batch.pos[i], batch.n_seq_id[i], batch.logits[i] = position, 1, last or bool(ids)
            batch.seq_id[i][0] = sequence
        start = time.perf_counter()
        if lc.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        lc.llama_synchronize(self.context)
        return time.perf_counter() - start

    def clear(self) -> None:
        lc.llama_memory_clear(lc.llama_get_memory(self.context), True)

    def logits(self, ids: list[int]) -> np.ndarray:
        self.clear()
        self.step([(0, 0, len(ids))], ids)
        return np.ctypeslib.as_array(lc.llama_get_logits(self.context), (len(ids), self.vocab_size))


def single(model: int, flash: bool) -> Figures:
    with Context(model, flash, 1, 256) as context:
        runs = []
        for _ in range(3):
            context.clear()
            context.step([(0, 0, 128)])
            runs.append(statistics.mean(context.step([(0, 128 + i, 1)]) for i in range(63)))
    return {"single.token_ms": statistics.median(runs) * 1e3}


def batch(model: int, flash: bool) -> Figures:
    """Run one wave of 32 requests in lockstep."""
    with Context(model, flash, 32, 256) as context:
        seconds = sum(context.step([(s, 0, 128) for s in half]) for half in (range(16), range(16, 32)))
        seconds += sum(context.step([(s, 128 + i, 1) for s in range(32)]) for i in range(127))
    return {"batch.output_tokens_per_s": 32 * 128 / seconds}


def prefix(model: int, flash: bool) -> Figures:
    with Context(model, flash, 1, 2048) as context:
        return {"prefix.cold_first_token_ms": context.step([(0, 0, COLD_PROMPT_TOKENS)]) * 1e3}


def long(model: int, flash: bool) -> Figures:
    with Context(model, flash, 1, 8192) as context:
        starts = range(0, LONG_PROMPT_TOKENS, STEP_TOKENS)
        prompt_s = sum(context.step([(0, start, min(STEP_TOKENS, LONG_PROMPT_TOKENS - start))]) for start in starts)
        token_s = statistics.mean(context.step([(0, LONG_PROMPT_TOKENS + i, 1)]) for i in range(63))
    return {"long.first_token_ms": prompt_s * 1e3, "long.token_ms": token_s * 1e3}


# Each workload comes with the function that picks the better of two of its figures.
WORKLOADS = {"single": (single, min), "batch": (batch, max), "prefix": (prefix, min), "long": (long, min)}


def measure(file: Path, workloads: list[str], reference: Path | None) -> Iterator[Figures]:
    """Yield the figures of each workload that can run in process, and the divergence if there is a reference."""
    model = lc.llama_model_load_from_file(bytes(file), lc.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {file}; delete it, and it is written again")
    yield {"memory.weights_mb": lc.llama_model_size(model) / 1e6}
    for run, best in (WORKLOADS[name] for name in workloads if name in WORKLOADS):
        plain, flash = run(model, False), run(model, True)
        yield {figure: best(plain[figure], flash[figure]) for figure in plain}
    if reference:
        with Context(model, False, 1, 512) as context:
            yield divergence(reference, context.logits)


def quantize(source: Path, weight_format: str, target: Path) -> None:
    params = lc.llama_model_quantize_default_params()
    params.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{weight_format}")
    if lc.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(params)):
        raise RuntimeError(f"llama.cpp could not write {target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--workloads", nargs="*", default=[])
    parser.add_argument("--reference", type=Path, help="Measure the divergence from the logprobs in this file.")
    parser.add_argument("--quantize", nargs=2, metavar=("FORMAT", "TARGET"), help="Write a copy, and measure nothing.")
    args = parser.parse_args()
    lc.llama_log_set(SILENCE, None)
    lc.llama_backend_init()
    if args.quantize:
        quantize(args.file, args.quantize[0], Path(args.quantize[1]))
    else:
        for figures in measure(args.file, args.workloads, args.reference):
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
