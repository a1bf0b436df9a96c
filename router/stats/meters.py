"""A process's measurements are kept here, as totals since the start. One thread has them, so nothing locks."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from math import inf

from router.settings import Role

BOUNDS_S = (*(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7)), 1000.0)


@dataclass(slots=True)
class Durations:
    """This histogram is fed once for each token, which prometheus-client's own is several times too slow for."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))  # up to each bound, then beyond
    total_s: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.total_s += seconds

    def since(self, earlier: "Durations") -> "Durations":
        """Return the durations that were added after `earlier` was copied."""
        counts = [now - then for now, then in zip(self.counts, earlier.counts, strict=True)]
        return Durations(counts, self.total_s - earlier.total_s)

    def copy(self) -> "Durations":
        return Durations(self.counts.copy(), self.total_s)

    def mean_s(self) -> float | None:
        return self.total_s / count if (count := sum(self.counts)) else None

    def quantile_s(self, share: float) -> float | None:
        """Return a quantile, interpolated within its bucket as Prometheus does it."""
        rank = share * sum(self.counts)
        for low, high, count in zip((0.0, *BOUNDS_S), (*BOUNDS_S, BOUNDS_S[-1]), self.counts, strict=True):
            if count and rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return None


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
