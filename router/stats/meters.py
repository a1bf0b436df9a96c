"""The measurements of one process, as totals since the start. One thread has them, so nothing locks."""

import operator
from bisect import bisect_left
from collections import Counter
from dataclasses import astuple, dataclass, field
from itertools import pairwise
from math import ceil, inf
from statistics import fmean

from router.settings import Role

BOUNDS_S = (*(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)), 1000.0)
"""The upper bounds of the buckets that Prometheus is given."""
BINS_PER_BUCKET = 10
_BIN_BOUNDS_S = tuple(
    high - (high - low) * bins_above / BINS_PER_BUCKET
    for low, high in pairwise((0.0, *BOUNDS_S))
    for bins_above in reversed(range(BINS_PER_BUCKET))
)


@dataclass
class Counters:
    """The counts that `status` shows, since the start of the cluster."""

    requests: int = 0
    refused: int = 0
    failed: int = 0
    cancelled: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    transferred_tokens: int = 0
    transferred_bytes: int = 0
    recomputed_tokens: int = 0
    preemptions: int = 0
    migrations: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    task_failures: int = 0  # of the router's background tasks, each of which was then started again

    def __add__(self, other: "Counters") -> "Counters":
        return Counters(*map(operator.add, astuple(self), astuple(other)))


@dataclass(slots=True)
class Durations:
    """A histogram of times, with bins that are fine enough for percentiles.

    A duration stands for the mean of its bin, which is at most 7% wide from 1 ms to 1,000 s. So no figure lies outside
    the durations that were measured.
    """

    bin_counts: dict[int, int] = field(default_factory=dict)
    bin_totals_s: dict[int, float] = field(default_factory=dict)

    @property
    def counts(self) -> list[int]:
        """Count the durations of each bucket, and then those beyond the last."""
        counts = [0] * (len(BOUNDS_S) + 1)
        for index, count in self.bin_counts.items():
            counts[index // BINS_PER_BUCKET] += count
        return counts

    @property
    def total_s(self) -> float:
        return sum(self.bin_totals_s.values())

    def add(self, seconds: float, count: int = 1) -> None:
        index = bisect_left(_BIN_BOUNDS_S, seconds)
        self.bin_counts[index] = self.bin_counts.get(index, 0) + count
        self.bin_totals_s[index] = self.bin_totals_s.get(index, 0.0) + count * seconds

    def merge(self, other: "Durations") -> None:
        for index, count in other.bin_counts.items():
            self.bin_counts[index] = self.bin_counts.get(index, 0) + count
            self.bin_totals_s[index] = self.bin_totals_s.get(index, 0.0) + other.bin_totals_s[index]

    def since(self, earlier: "Durations") -> "Durations":
        """Return the durations that were added after `earlier` was copied."""
        added = Durations()
        for index, count in self.bin_counts.items():
            if more := count - earlier.bin_counts.get(index, 0):
                added.bin_counts[index] = more
                added.bin_totals_s[index] = self.bin_totals_s[index] - earlier.bin_totals_s.get(index, 0.0)
        return added

    def copy(self) -> "Durations":
        return Durations(self.bin_counts.copy(), self.bin_totals_s.copy())

    def mean_s(self) -> float | None:
        return self.total_s / count if (count := sum(self.bin_counts.values())) else None

    def p90_s(self) -> float | None:
        """Return the shortest duration that nine tenths do not exceed."""
        slowest = self._slowest(sum(self.bin_counts.values()) // 10 + 1)
        return min(slowest, default=None)

    def slowest_tenth_mean_s(self) -> float | None:
        slowest = self._slowest(ceil(sum(self.bin_counts.values()) / 10))
        return fmean(slowest, slowest.values()) if slowest else None

    def _slowest(self, wanted: int) -> dict[float, int]:
        """Return this many of the longest durations, as the number taken from each bin by that bin's mean."""
        taken = {}
        for index, count in sorted(self.bin_counts.items(), reverse=True):
            if wanted > 0:
                taken[self.bin_totals_s[index] / count] = min(count, wanted)
            wanted -= count
        return taken


@dataclass(slots=True)
class Steps:
    """The steps of all the workers that were in one pool at the time."""

    count: int = 0
    total_s: float = 0.0
    prompts_s: float = 0.0  # This and the next are what prompts and streams added to the steps' fixed cost.
    streams_s: float = 0.0


def no_verdicts() -> Counter[str]:
    return Counter(met=0, missed=0)


@dataclass(slots=True)
class Meters:
    """The latency histograms, the counts that have a label, and the steps of each pool."""

    first_token: Durations = field(default_factory=Durations)
    token_gap: Durations = field(default_factory=Durations)
    per_output_token: Durations = field(default_factory=Durations)
    queue: Durations = field(default_factory=Durations)
    prefill: Durations = field(default_factory=Durations)
    handoff: Durations = field(default_factory=Durations)
    whole: Durations = field(default_factory=Durations)
    finish_reasons: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0))
    rejections: Counter[str] = field(default_factory=Counter)  # calls that were never submitted, by error code
    verdicts: Counter[str] = field(default_factory=no_verdicts)  # requests that met, or missed, their objectives
    hit_tokens: Counter[int] = field(default_factory=Counter)  # by tier
    steps: dict[Role, Steps] = field(default_factory=lambda: {"prefill": Steps(), "decode": Steps()})
    fastest_step_s: float = inf  # stands for what any step costs, however few tokens it has
    shed: int = 0  # requests that were refused because the cluster had no room
    lost_processes: Counter[str] = field(default_factory=Counter)  # by kind: "worker", "frontend" or "router"
    images_encoded: int = 0
    image_encode_s: float = 0.0

    def merge(self, other: "Meters") -> None:
        """Add the measurements of another process."""
        self.first_token.merge(other.first_token)
        self.token_gap.merge(other.token_gap)
        self.per_output_token.merge(other.per_output_token)
        self.queue.merge(other.queue)
        self.prefill.merge(other.prefill)
        self.handoff.merge(other.handoff)
        self.whole.merge(other.whole)
        self.finish_reasons.update(other.finish_reasons)
        self.rejections.update(other.rejections)
        self.verdicts.update(other.verdicts)
        self.hit_tokens.update(other.hit_tokens)
        self.shed += other.shed
        self.lost_processes.update(other.lost_processes)
        self.images_encoded += other.images_encoded
        self.image_encode_s += other.image_encode_s
        for role, steps in other.steps.items():
            self.steps[role].count += steps.count
            self.steps[role].total_s += steps.total_s
            self.steps[role].prompts_s += steps.prompts_s
            self.steps[role].streams_s += steps.streams_s
        self.fastest_step_s = min(self.fastest_step_s, other.fastest_step_s)

    def stepped(self, role: Role, seconds: float, prompts_s: float = 0.0, streams_s: float = 0.0) -> None:
        steps = self.steps[role]
        steps.count += 1
        steps.total_s += seconds
        steps.prompts_s += prompts_s
        steps.streams_s += streams_s
        self.fastest_step_s = min(self.fastest_step_s, seconds)
