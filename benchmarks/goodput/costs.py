"""Time steps of many shapes on this machine, and fit the costs from which a simulated worker's steps are timed."""

import timeit
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from operator import mul

import numpy as np

from llm_engine.config import EngineOptions

DECODES = [(1, 192), (4, 192), (16, 192), (32, 192), (64, 192), (2, 1560), (8, 1560)]  # sequences, and their context
PREFILLS = [(start, start + tokens) for start in (0, 1280) for tokens in (16, 32, 64, 128, 256)]


def features(spans: Iterable[tuple[int, int]]) -> list[int]:
    """Describe a step by what costs time. Each span is the positions that one sequence computes."""
    counts = [1, 0, 0, 0, 0]  # the weights; decoding rows and their context; prompt tokens and theirs
    for start, end in spans:
        place = 1 if end - start == 1 else 3
        counts[place] += end - start
        counts[place + 1] += (end - start) * (start + end) // 2
    return counts


@dataclass(frozen=True)
class Costs:
    """These are a worker's times, in seconds."""

    feature_s: list[float]  # for one of each of `features`
    copy_byte_s: float  # into the pool or out of it
    worst_error: float  # the share by which the fit misses a measured step, at most

    def step_s(self, spans: Iterable[tuple[int, int]]) -> float:
        return sum(map(mul, self.feature_s, features(spans)))


ZEN_5 = Costs([6.70044e-3, 3.00791e-4, 9.08175e-7, 2.11716e-4, 1.07119e-7], 1.64738e-10, 0.134)
"""SmolLM2-135M in bf16, as measured on two cores of an AMD EPYC (Zen 5)."""


def measure(model_name: str) -> Costs:
    """Measure one worker that has all of this machine's cores."""
    from benchmarks.step import make_batch
    from llm_engine.backends.cpu.decoder import CompiledDecoder
    from llm_engine.parallel.cores import CoreShare
    from llm_engine.planning.plan import plan_engine

    config = plan_engine(EngineOptions(model_name, device="cpu", num_blocks=1024, max_model_len=2048))
    model = CompiledDecoder(config, CoreShare())
    shapes = [(rows, context - 1, context) for rows, context in DECODES] + [(1, *span) for span in PREFILLS]

    def median_s(work: partial[object]) -> float:
        return float(np.median(timeit.repeat(work, number=1, repeat=7)))

    slots, heads = np.arange(16, 16 * 1024, dtype=np.int32), range(config.layout.kv_heads)
    data = memoryview(bytearray(len(slots) * config.layout.token_bytes))
    copy_s = median_s(partial(model.kv.write, 0, slots, heads, data))  # This also gives the pool real pages.
    times = np.array([median_s(partial(model.forward, make_batch(config, *shape))) for shape in shapes])
    model.close()
    relative = np.array([features([(start, end)] * rows) for rows, start, end in shapes]) / times[:, None]
    fit = np.linalg.lstsq(relative, np.ones(len(times)))[0]
    return Costs(fit.tolist(), copy_s / len(data), float(np.abs(relative @ fit - 1).max()))
