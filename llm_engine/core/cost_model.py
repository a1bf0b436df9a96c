"""A worker fits its `StepCosts` to the times of its own steps. There is no I/O here, and no clock."""

from collections import deque
from heapq import nlargest
from math import ceil, log
from statistics import fmean

import numpy as np

from llm_engine.config import EngineConfig
from llm_engine.spec.costs import StepCosts, StepShape, WorkerCosts

# These are standard deviations of logarithms, so 0.01 is about 1%.
_PRIOR_ERROR = 0.7
_MIN_NOISE = 0.01
_HOST_DRIFT = 0.01  # of all the costs together, from one observation to the next
_OWN_DRIFT = 0.005  # of each against that of a step
_MAX_OWN_DRIFT = 0.1  # in all, so that a long run of like steps leaves the other costs in proportion

_MAX_DEPARTURE = log(10)
"""A cost that the steps say little about stays within this of its first ratio to a step, so that it can recover."""
_RECENT_STEPS, _SLOWEST_SHARE = 400, 1 / 20
"""With a margin for the slowest tenth alone, half of the requests would have a slowest tenth beyond it."""
_MAX_SLOWDOWN = 2.0  # A longer step was interrupted, and no margin would have helped.
_CALIBRATION_PASSES = 8


class _Fit:
    """A Kalman filter over the logarithms of the five costs, which keeps them positive and errors relative."""

    def __init__(self, prior: StepCosts) -> None:
        self.costs = prior
        self._logs = np.log(prior)
        self._prior_ratios = self._logs - self._logs[0]
        self._covariance = _PRIOR_ERROR**2 * np.eye(len(prior))
        self._noise = 0.1**2

    def observe(self, shape: StepShape, seconds: float) -> None:
        parts = np.multiply(self.costs, shape)
        predicted_s = parts.sum()
        shares = parts / predicted_s
        spread = self._covariance @ shares
        variance = shares @ spread + self._noise
        limit = 2 * variance**0.5  # A step that the system interrupted must not count for much.
        error = max(-limit, min(log(seconds / predicted_s), limit))
        self._noise = max(_MIN_NOISE**2, self._noise + 0.05 * (error**2 - self._noise))
        logs = self._logs + spread * (error / variance)
        expected = logs[0] + self._prior_ratios
        self._logs = np.minimum(np.maximum(logs, expected - _MAX_DEPARTURE), expected + _MAX_DEPARTURE)
        self._covariance += _HOST_DRIFT**2 - np.outer(spread, spread / variance)
        for term in range(1, len(shape)):
            if self._covariance[term, term] < _MAX_OWN_DRIFT**2:
                self._covariance[term, term] += _OWN_DRIFT**2
        self.costs = StepCosts(*np.exp(self._logs).tolist())


class CostModel:
    """One fit for each number of threads, and the record of how far the steps overrun it."""

    def __init__(self, config: EngineConfig, max_threads: int, host_cores: int) -> None:
        self._max_threads, self._host_cores = max_threads, host_cores
        self._fits = {max_threads: _Fit(_first_guess(config))}
        self._overruns: deque[float] = deque(maxlen=_RECENT_STEPS)

    def costs(self, threads: int) -> StepCosts:
        return self._fit(threads).costs

    def report(self) -> WorkerCosts:
        slowest = nlargest(ceil(_SLOWEST_SHARE * len(self._overruns)), self._overruns) or [1.0]
        by_threads = {threads: fit.costs for threads, fit in self._fits.items()}
        return WorkerCosts(by_threads, self._max_threads, self._host_cores, max(1.0, fmean(slowest)))

    def observe(self, shape: StepShape, seconds: float, threads: int, threads_after: int) -> None:
        """Take the time of a step. One during which a neighbour took or lent cores counts only as an overrun."""
        fit = self._fit(threads)
        self._overruns.append(min(seconds / fit.costs.seconds(shape), _MAX_SLOWDOWN))
        if threads == threads_after and seconds > 0:
            fit.observe(shape, seconds)

    def calibrate(self, times: dict[StepShape, float], threads: int) -> None:
        """Start anew from the times of a few steps, which may be orders of magnitude off the first guess."""
        times = {shape: seconds for shape, seconds in times.items() if seconds > 0}
        costs = self.costs(threads)
        scale = min((seconds / costs.seconds(shape) for shape, seconds in times.items()), default=1.0)
        costs = StepCosts(*(cost * scale for cost in costs))
        for _ in range(_CALIBRATION_PASSES):
            fit = _Fit(costs)
            for shape, seconds in times.items():
                fit.observe(shape, seconds)
            costs = fit.costs
        self._fits = {threads: _Fit(costs)}

    def _fit(self, threads: int) -> _Fit:
        if threads not in self._fits:
            self._fits[threads] = _Fit(self.report().with_threads(threads))
        return self._fits[threads]


def _first_guess(config: EngineConfig) -> StepCosts:
    """Guess the costs of context, which short steps do not show, from the bytes of KV beside those of the weights."""
    costs = StepCosts()
    if not config.weight_bytes or config.is_encoder:
        return costs
    kv_share = config.layout.stored_bytes(config.max_model_len) / config.max_model_len / config.weight_bytes
    return costs._replace(row_context_s=1.5 * kv_share * costs.step_s, token_context_s=5 * kv_share * costs.token_s)
