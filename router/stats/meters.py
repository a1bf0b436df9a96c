"""A process's measurements are kept here, as totals since the start. One thread has them, so nothing locks."""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from math import ceil, inf
from statistics import fmean

from router.settings import Role

BOUNDS_S = (*(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)), 1000.0)
"""These are the upper bounds of the buckets that Prometheus is given."""
BINS_PER_BUCKET = 10
_BIN_BOUNDS_S = tuple(
    high - (high - low) * bins_above / BINS_PER_BUCKET
    for low, high in pairwise((0.0, *BOUNDS_S))
    for bins_above in reversed(range(BINS_PER_BUCKET))
)


@dataclass(slots=True)
class Durations:
    """This histogram is fed once for each token, which prometheus-client's own is several times too slow for.

    A duration stands for the mean of its bin, which is at most 7% wide from 1 ms to 1,000 s. So no figure lies outside
    the durations that were measured.
    """

    bin_counts: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    bin_totals_s: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))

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
        self.bin_counts[index] += count
        self.bin_totals_s[index] += count * seconds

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
    """These totals cover the steps of all the workers that were in one pool at the time."""

    count: int = 0
    total_s: float = 0.0


class Meters:
    """This class holds the latency histograms, and the step totals of each pool."""

    def __init__(self) -> None:
        self.first_token, self.token_gap, self.per_output_token = Durations(), Durations(), Durations()
        self.queue, self.prefill, self.handoff, self.whole = Durations(), Durations(), Durations(), Durations()
        self.finish_reasons: Counter[str] = Counter(stop=0, length=0)
        self.rejections: Counter[str] = Counter()  # calls that ended before they were submitted, by their error's code
        self.key_requests: Counter[str] = Counter()  # These three are by the API key's name.
        self.key_prompt_tokens: Counter[str] = Counter()
        self.key_generated_tokens: Counter[str] = Counter()
        self.hit_tokens: Counter[int] = Counter()  # by tier
        self.steps: dict[Role, Steps] = {"prefill": Steps(), "decode": Steps()}
        self.fastest_step_s = inf  # stands for what any step costs, however few tokens it has

    def stepped(self, role: Role, seconds: float) -> None:
        steps = self.steps[role]
        steps.count += 1
        steps.total_s += seconds
        self.fastest_step_s = min(self.fastest_step_s, seconds)
