"""Where simulated workers run, and so how long their steps and their copies take."""

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from benchmarks.goodput.clock import Call, SimulatedLoop, settle
from benchmarks.goodput.costs import Costs, SharedCosts
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.costs import StepShape

NETWORK_BYTE_S = 8 / 10e9  # KV crosses a network of 10 Gbit/s, to the store and again from it.


class OwnHosts:
    """Each worker has a host to itself, and nothing else there takes time."""

    request_s = 0.0

    def __init__(self, loop: SimulatedLoop, costs: Costs, workers: int) -> None:
        self._loop, self._costs = loop, costs
        self.cores = [CoreShare(1, host_cores=1) for _ in range(workers)]
        self.names = [f"host-{worker}" for worker in range(workers)]

    def step(self, worker: int, shape: StepShape) -> None:
        self._loop.spent_s = self._costs.step.seconds(shape)

    def copy(self, size_bytes: int) -> None:
        self._loop.spent_s = size_bytes * (self._costs.copy_byte_s + NETWORK_BYTE_S)

    def interrupt(self, cpu_s: float) -> None:
        pass


class _WatchedShare(CoreShare):
    """A worker's share of two cores, which says when the worker starts or stops."""

    def __init__(self, board: Path, slot: int, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        super().__init__(board=board, slot=slot, host_cores=2)

    def set_busy(self, busy: bool) -> None:
        super().set_busy(busy)
        self._on_change()


@dataclass
class _Step:
    """A step that is under way."""

    cores: CoreShare
    whole_s: dict[int, float]  # by the number of threads
    threads: int
    ends_at: float
    ended: asyncio.Future[None]
    timer: Call | None = None


class SharedHost:
    """One or two workers on two cores. An idle worker lends its core, even in the middle of the other's step."""

    def __init__(self, loop: SimulatedLoop, costs: SharedCosts, workers: int) -> None:
        if workers > 2:
            raise ValueError("two cores are simulated with at most two workers")
        self._loop, self._costs = loop, costs
        # A host is slow for many steps in a row, so the noise keeps the order in which it was measured.
        self._noise = {1: cycle(costs.beside.spread), 2: cycle(costs.alone.spread)}
        self._steps: dict[int, _Step] = {}  # by worker
        self._taken_until = 0.0  # by work that began between two steps, as a copy of the KV of the first does
        with tempfile.TemporaryDirectory() as folder:  # The mappings outlive the file.
            CoreShare.create_board(board := Path(folder, "board"))
            self.cores = [_WatchedShare(board, slot, self._divide_cores) for slot in range(workers)]
        self.names = ["host"] * workers
        self.request_s = costs.request_s

    def step(self, worker: int, shape: StepShape) -> None:
        costs, cores = self._costs, self.cores[worker]
        whole_s = {
            threads: costs.worker_step_s + each.step.seconds(shape) * next(self._noise[threads])
            for threads, each in ((1, costs.beside), (2, costs.alone))
        }
        threads = cores.share()
        self._loop.ends_with = ended = self._loop.create_future()
        starts_at = max(self._loop.now, self._taken_until)
        self._steps[worker] = _Step(cores, whole_s, threads, starts_at + whole_s[threads], ended)
        # The tokens of the step before are on their way to the client during this one.
        self.interrupt(costs.frame_s + shape.rows * costs.token_s if shape.rows else 0.0)

    def copy(self, size_bytes: int) -> None:
        self._loop.spent_s = size_bytes * self._costs.copy_byte_s
        self.interrupt(self._loop.spent_s + size_bytes * self._costs.copy_overhead_byte_s)

    def interrupt(self, cpu_s: float) -> None:
        """Take this time from the steps that are under way. A step's threads wait for each other, so all stop."""
        if not self._steps:
            self._taken_until = max(self._loop.now, self._taken_until) + cpu_s
        for worker, step in self._steps.items():
            self._end_at(worker, step.ends_at + cpu_s / len(self._steps))

    def _divide_cores(self) -> None:
        now = self._loop.now
        for worker, step in self._steps.items():
            if (threads := step.cores.share()) != step.threads:
                left_s = (step.ends_at - now) * step.whole_s[threads] / step.whole_s[step.threads]
                step.threads = threads
                self._end_at(worker, now + left_s)

    def _end_at(self, worker: int, when: float) -> None:
        step = self._steps[worker]
        if step.timer:
            step.timer.cancel()
        step.ends_at = when
        step.timer = self._loop.call_at(when, lambda: settle(self._steps.pop(worker).ended, None))
