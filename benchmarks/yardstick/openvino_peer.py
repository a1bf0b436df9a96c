"""Run OpenVINO GenAI on the workloads. This module runs in that peer's own environment.

Its continuous batching pipeline is stepped in process, with no HTTP and no detokenising, so its figures flatter it.
"""

import argparse
import itertools
import json
import random
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import openvino as ov
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

from benchmarks.yardstick import COLD_PROMPT_TOKENS, LONG_PROMPT_TOKENS, Figures

STEP_TOKENS = 512


@dataclass
class Stream:
    """One request, with the seconds after which each of its tokens arrived."""

    handle: GenerationHandle
    sent: float = field(default_factory=time.perf_counter)
    arrivals_s: list[float] = field(default_factory=list)

    def read(self) -> None:
        while self.handle.can_read():
            for output in self.handle.read().values():
                self.arrivals_s += [time.perf_counter() - self.sent] * len(output.generated_ids)

    @property
    def first_token_ms(self) -> float:
        return self.arrivals_s[0] * 1e3

    @property
    def token_ms(self) -> float:
        return (self.arrivals_s[-1] - self.arrivals_s[0]) / (len(self.arrivals_s) - 1) * 1e3


class Pipeline:
    def __init__(self, folder: Path, cache_gb: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = cache_gb
        scheduler.max_num_batched_tokens = STEP_TOKENS
        scheduler.enable_prefix_caching = False
        self.pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
        self.random, self.request_ids = random.Random(0), itertools.count()

    def complete(self, prompt_tokens: int, tokens: int, requests: int = 1, concurrency: int = 1) -> list[Stream]:
        """Run the requests, and send the next one whenever fewer than `concurrency` are running."""
        streams: list[Stream] = []
        running: list[Stream] = []
        while running or len(streams) < requests:
            while len(running) < concurrency and len(streams) < requests:
                streams.append(self._send(prompt_tokens, tokens))
                running.append(streams[-1])
            self.pipeline.step()
            for stream in running:
                stream.read()
            running = [stream for stream in running if stream.handle.get_status() == genai.GenerationStatus.RUNNING]
        for stream in streams:
            if len(stream.arrivals_s) != tokens:
                raise RuntimeError(f"asked for {tokens} tokens, got {len(stream.arrivals_s)}")
        return streams

    def _send(self, prompt_tokens: int, tokens: int) -> Stream:
        prompt = ov.Tensor(np.array([self.random.choices(range(1000, 30000), k=prompt_tokens)], np.int64))
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, do_sample=False)
        return Stream(self.pipeline.add_request(next(self.request_ids), prompt, config))


def single(pipeline: Pipeline) -> Figures:
    streams = pipeline.complete(128, 64, requests=3)
    return {
        "single.token_ms": statistics.median(stream.token_ms for stream in streams),
        "single.first_token_ms": statistics.median(stream.first_token_ms for stream in streams),
    }


def batch(pipeline: Pipeline) -> Figures:
    start = time.perf_counter()
    pipeline.complete(128, 128, requests=64, concurrency=32)
    return {"batch.output_tokens_per_s": 64 * 128 / (time.perf_counter() - start)}


def prefix(pipeline: Pipeline) -> Figures:
    [stream] = pipeline.complete(COLD_PROMPT_TOKENS, 4)
    return {"prefix.cold_first_token_ms": stream.first_token_ms}


def long(pipeline: Pipeline) -> Figures:
    [stream] = pipeline.complete(LONG_PROMPT_TOKENS, 64)
    return {"long.first_token_ms": stream.first_token_ms, "long.token_ms": stream.token_ms}


WORKLOADS = {"single": single, "batch": batch, "prefix": prefix, "long": long}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache-gb", type=int, required=True, help="Give the KV cache this size.")
    parser.add_argument("--workloads", nargs="*", default=[])
    args = parser.parse_args()
    pipeline = Pipeline(args.folder, args.cache_gb)
    print(json.dumps({"memory.weights_mb": (args.folder / "openvino_model.bin").stat().st_size / 1e6}), flush=True)
    pipeline.complete(64, 8, requests=4, concurrency=4)  # The servers get the same warm-up.
    for name in args.workloads:
        if name in WORKLOADS:
            print(json.dumps(WORKLOADS[name](pipeline)), flush=True)


if __name__ == "__main__":
    main()
