"""Judge a request by its objectives, with the same meaning as `clusterctl bench`."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from llm_engine.spec.objectives import Objectives


class Latencies(NamedTuple):
    """The times of one request. Of several samples, the slowest counts. A sample of one token has no gaps."""

    ttft_s: float | None
    tpot_s: float | None
    itl_s: float | None

    def meet(self, objectives: Objectives) -> bool:
        limits_s = objectives.ttft_s, objectives.tpot_s, objectives.itl_s
        pairs = zip(self, limits_s, strict=True)
        return all(time_s is None or limit_s is None or time_s <= limit_s for time_s, limit_s in pairs)


def latencies(ttft_s: float | None, samples_gaps_s: Sequence[Sequence[float]]) -> Latencies:
    """Return a request's times, from the gaps between the tokens of each of its samples."""
    timed = [sorted(gaps_s) for gaps_s in samples_gaps_s if gaps_s]
    slowest_tenths = [gaps_s[-max(1, len(gaps_s) // 10) :] for gaps_s in timed]
    return Latencies(ttft_s, max(map(fmean, timed), default=None), max(map(fmean, slowest_tenths), default=None))


def met_share(verdicts: Counter[str]) -> float | None:
    """Return the share of the judged requests that met their objectives, or None if none was judged."""
    return verdicts["met"] / total if (total := verdicts.total()) else None
