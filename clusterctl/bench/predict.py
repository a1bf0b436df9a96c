"""Estimate a layout's goodput from the costs of a worker's steps.

The estimates only choose what is worth running, and at which rate to begin. They are never reported as results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from clusterctl.bench.results import LatencySlos
from clusterctl.bench.search import GOOD_SHARE
from clusterctl.bench.workloads import BenchRequest, ceiling_tokens
from llm_engine.spec.costs import StepCosts

MAX_UTILIZATION = 0.95
BATCH_HEADROOM = 0.7  # the mean batch over the largest that meets the objective, since the number of streams varies


@dataclass(frozen=True)
class Work:
    """What a mean request of a workload asks of a worker. Times leave out `step_s`, which each step pays once."""

    step_s: float
    prompt_tokens: float  # those that no cache can hold
    prompt_s: float
    output_tokens: float
    output_s: float
    slowest_token_s: float  # of a prompt: the last of the longest

    @classmethod
    def of(cls, requests: Sequence[BenchRequest], costs: StepCosts) -> Self:
        lengths = [request.prompt_tokens for request in requests]
        cached_share = ceiling_tokens(requests) / sum(lengths)
        prompts = [(int(cached_share * length), length) for length in lengths]
        outputs = [(request.output_tokens, request.prompt_tokens + request.output_tokens // 2) for request in requests]
        return cls(
            step_s=costs.step_s,
            prompt_tokens=fmean(end - start for start, end in prompts),
            prompt_s=fmean(costs.prompt_s(start, end) for start, end in prompts),
            output_tokens=fmean(tokens for tokens, _ in outputs),
            output_s=fmean(tokens * (costs.decode_s(1, context) - costs.step_s) for tokens, context in outputs),
            slowest_token_s=costs.prompt_s(max(lengths), max(lengths) + 1),
        )

    @property
    def lone_latency_s(self) -> float:
        return self.prompt_s + self.output_s + (1 + self.output_tokens) * self.step_s

    def fitting_budget(self, objectives: LatencySlos) -> float:
        """Return the largest token budget whose full steps meet the objectives for gaps."""
        token_s = (self.prompt_s + self.output_s) / (self.prompt_tokens + self.output_tokens)
        return max(1.0, (_gap_s(objectives) - self.step_s) / max(token_s, self.slowest_token_s))

    def colocated_rate(self, workers: int, token_budget: int, objectives: LatencySlos) -> float:
        """Estimate the goodput of one pool."""
        steps = (self.prompt_tokens + self.output_tokens) / token_budget
        work_s = self.prompt_s + self.output_s + steps * self.step_s
        rate = self._queued_rate(workers, work_s, token_budget, objectives)
        if token_budget <= self.fitting_budget(objectives):
            return rate
        # Steps are too long beside a prompt, so only the streams that meet none are safe.
        return min(rate, workers * (1 - GOOD_SHARE) ** (1 / workers) / self.lone_latency_s)

    def disaggregated_rate(self, prefill: int, decode: int, token_budget: int, objectives: LatencySlos) -> float:
        """Estimate the goodput of two pools, each of which does only its own job."""
        prefill_s = self.prompt_s + self.prompt_tokens / token_budget * self.step_s
        fitting_rows = (_gap_s(objectives) - self.step_s) * self.output_tokens / self.output_s
        rows = max(1.0, BATCH_HEADROOM * min(fitting_rows, token_budget))
        decode_s = self.output_s + self.output_tokens / rows * self.step_s
        return min(self._queued_rate(prefill, prefill_s, token_budget, objectives), decode / decode_s)

    def _queued_rate(self, workers: int, work_s: float, token_budget: int, objectives: LatencySlos) -> float:
        """Return the rate at which enough requests wait for less than their TTFT allows, if waits are exponential."""
        lone_s = self.prompt_s + math.ceil(self.prompt_tokens / token_budget) * self.step_s
        slack_s = max((objectives.ttft_ms or math.inf) / 1e3 - lone_s, lone_s / 100)
        utilization = 1 / (1 - math.log(1 - GOOD_SHARE) * work_s / (workers * slack_s))
        return min(utilization, MAX_UTILIZATION) * workers / work_s


def _gap_s(objectives: LatencySlos) -> float:
    return min(objectives.itl_ms or math.inf, objectives.tpot_ms or math.inf) / 1e3
