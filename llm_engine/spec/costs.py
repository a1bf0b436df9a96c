"""What a step costs on a worker, as that worker has measured it. The scheduler and the router both plan with it."""

from collections.abc import Iterable
from math import inf, log, sqrt
from typing import NamedTuple


class StepShape(NamedTuple):
    """The size of a step, in the units that cost time."""

    steps: int = 1
    rows: int = 0  # tokens that are decoded
    row_context: int = 0  # the tokens that those attend to, together
    tokens: int = 0  # prompt tokens
    token_context: int = 0

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]]) -> "StepShape":
        """Describe a step from the positions that each of its sequences computes."""
        rows = row_context = tokens = token_context = 0
        for start, end in spans:
            if end - start == 1:
                rows += 1
                row_context += start
            else:
                tokens += end - start
                token_context += (end - start) * (start + end) // 2
        return cls(1, rows, row_context, tokens, token_context)


class Calibration(NamedTuple):
    """The steps that a worker has timed before it serves."""

    times_s: dict[StepShape, float]
    threads: int


class StepCosts(NamedTuple):
    """The seconds for one of each unit of `StepShape`. The defaults only have to be in proportion."""

    step_s: float = 1e-2  # mostly for reading the weights
    row_s: float = 5e-4
    row_context_s: float = 1e-6
    token_s: float = 5e-4
    token_context_s: float = 1e-7

    def seconds(self, shape: StepShape) -> float:
        return sum([cost * count for cost, count in zip(self, shape, strict=True)])

    def decode_s(self, rows: int, context: int) -> float:
        """Return the time of a step that decodes `rows` streams, which have `context` tokens together."""
        return self.step_s + rows * self.row_s + context * self.row_context_s

    def prompt_s(self, start: int, end: int) -> float:
        """Return the time that these positions of a prompt add to the steps that compute them."""
        return (end - start) * (self.token_s + self.token_context_s * (start + end) / 2)

    def tokens_within(self, start: int, seconds: float) -> float:
        """Return how many prompt tokens from `start` on take `seconds`. This is the inverse of `prompt_s`."""
        if seconds == inf:
            return inf
        first_s, seconds = self.token_s + self.token_context_s * start, max(0.0, seconds)
        return 2 * seconds / (first_s + sqrt(first_s**2 + 2 * self.token_context_s * seconds))

    def scaled(self, thread_ratio: float) -> "StepCosts":
        """Guess the costs with this many times the threads. Reading the weights gains less than computing does."""
        return StepCosts(self.step_s / sqrt(thread_ratio), *(cost / thread_ratio for cost in self[1:]))


class WorkerCosts(NamedTuple):
    """A worker's costs for each number of threads that it has had, since the busy workers of a host share its cores."""

    by_threads: dict[int, StepCosts]
    max_threads: int = 1
    host_cores: int = 1
    slowdown: float = 1.0  # how many times as long as predicted the slowest of its recent steps have taken

    def with_threads(self, threads: int) -> StepCosts:
        if costs := self.by_threads.get(threads):
            return costs
        nearest = min(self.by_threads, key=lambda measured: abs(log(measured / threads)))
        return self.by_threads[nearest].scaled(threads / nearest)

    def beside(self, busy_neighbours: int) -> StepCosts:
        """Return the costs while this many other workers of its host are busy."""
        return self.with_threads(max(1, min(self.max_threads, self.host_cores // (1 + busy_neighbours))))
