"""Time steps of many shapes on this machine, and fit the costs from which a simulated worker's steps are timed."""

import threading
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from llm_engine.config import EngineOptions
from llm_engine.spec.costs import StepCosts, StepShape

DECODES = [(1, 192), (4, 192), (16, 192), (32, 192), (64, 192), (2, 1560), (8, 1560)]  # sequences, and their context
PREFILLS = [(start, start + tokens) for start in (0, 1280) for tokens in (16, 32, 64, 128, 256)]
ROUNDS = 25


@dataclass(frozen=True)
class Costs:
    """The times of a worker that has its cores to itself."""

    step: StepCosts
    copy_byte_s: float  # into the pool or out of it
    worst_error: float  # the share by which the fit misses a measured step, at most
    spread: tuple[float, ...] = (1.0,)  # each measured time over the median of its shape, in order

    def step_s(self, spans: Iterable[tuple[int, int]]) -> float:
        """Return the time of a step. Each span is the positions that one sequence computes."""
        return self.step.seconds(StepShape.of(spans))


ZEN_5 = Costs(StepCosts(6.70044e-3, 3.00791e-4, 9.08175e-7, 2.11716e-4, 1.07119e-7), 1.64738e-10, 0.134)
"""SmolLM2-135M in bf16, as measured on two cores of an AMD EPYC (Zen 5)."""


@dataclass(frozen=True)
class SharedCosts:
    """The times on one host whose two cores run the workers, the router, the store and the client.

    The defaults are CPU times of a real cluster's threads on an AMD EPYC (Zen 5), with Vineyard.
    """

    alone: Costs  # with both cores
    beside: Costs  # with one, while another worker computes on the other
    worker_step_s: float = 5.5e-4  # a worker's Python, between two steps
    frame_s: float = 5.4e-4  # the router, the frontend and the client, for the tokens of one step
    token_s: float = 1e-4  # and for each of those tokens
    request_s: float = 6e-3
    copy_byte_s: float = 8e-10  # a transfer thread, to the store or from it
    copy_overhead_byte_s: float = 9e-10  # the store, and the bookkeeping of the worker and the router


ZEN_5_SHARED = SharedCosts(
    Costs(
        StepCosts(4.7749e-3, 1.9496e-4, 7.8515e-7, 1.9793e-4, 1.0456e-7),
        copy_byte_s=1.278e-10,
        worst_error=0.154,
        spread=(0.94, 0.969, 0.982, 0.99, 0.996, 1.0, 1.002, 1.011, 1.022, 1.049, 1.095, 1.521),
    ),
    Costs(
        StepCosts(6.3219e-3, 4.8502e-4, 1.1722e-6, 4.0902e-4, 2.0313e-7),
        copy_byte_s=1.310e-10,
        worst_error=0.190,
        spread=(0.914, 0.968, 0.989, 0.994, 0.997, 1.0, 1.001, 1.008, 1.018, 1.042, 1.083, 1.421),
    ),
)
"""The same model and processor, measured at another time. The spread is the mean of each twelfth of the steps."""


def measure(model_name: str, threads: int | None = None, busy_neighbour: bool = False) -> Costs:
    """Measure one worker, by default with all of this machine's cores."""
    from benchmarks.step import make_batch
    from llm_engine.backends.cpu.decoder import CompiledDecoder
    from llm_engine.parallel.cores import CoreShare
    from llm_engine.planning.plan import plan_engine

    config = plan_engine(EngineOptions(model_name, device="cpu", num_blocks=1024, max_model_len=2048))
    shapes = [(rows, context - 1, context) for rows, context in DECODES] + [(1, *span) for span in PREFILLS]
    slots, heads = np.arange(16, 16 * 1024, dtype=np.int32), range(config.layout.kv_heads)
    data = memoryview(bytearray(len(slots) * config.layout.token_bytes))
    batches = [make_batch(config, *shape) for shape in shapes]

    def time_steps() -> np.ndarray:
        """The shapes take turns, so that a slow moment of the host does not fall on one of them."""
        steps = [partial(model.forward, batch) for batch in batches]
        return np.array([[timeit.timeit(step, number=1) for step in steps] for _ in range(ROUNDS)])

    with closing(CompiledDecoder(config, CoreShare(threads))) as model:
        write = partial(model.kv.write, 0, slots, heads, data)
        copy_s = np.median(timeit.repeat(write, number=1, repeat=ROUNDS))  # This also gives the pool real pages.
        if busy_neighbour:
            neighbour = CompiledDecoder(config, CoreShare(threads))
            with closing(neighbour), _repeating(partial(neighbour.forward, make_batch(config, 1, 0, 64))):
                times = time_steps()
        else:
            times = time_steps()
    medians = np.median(times, axis=0)
    relative = np.array([StepShape.of([(start, end)] * rows) for rows, start, end in shapes]) / medians[:, None]
    fit = np.linalg.lstsq(relative, np.ones(len(shapes)))[0]
    worst_error = float(np.abs(relative @ fit - 1).max())
    spread = tuple((times / medians).round(3).ravel().tolist())
    return Costs(StepCosts(*fit.tolist()), float(copy_s) / len(data), worst_error, spread)


def measure_shared(model_name: str) -> SharedCosts:
    return SharedCosts(measure(model_name, 2), measure(model_name, 1, busy_neighbour=True))


@contextmanager
def _repeating(work: Callable[[], object]) -> Iterator[None]:
    """Repeat the work on another thread while the block runs."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
