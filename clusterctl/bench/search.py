"""Search for the goodput, which is the highest rate at which enough requests meet the objectives."""

import math
from collections.abc import Mapping

from clusterctl.bench.results import Goodput

GOOD_SHARE = 0.9
PRECISION = 1.1  # the search ends when a rate that missed is within this factor of one that met
MAX_DOUBLINGS = 8
MAX_HALVINGS = 3  # each doubles the time that a run takes


def goodput(met_shares: Mapping[float, float]) -> Goodput:
    """Return what the rates tried so far show. A rate that met above one that missed was luck, and does not count."""
    missed = min((rate for rate, share in met_shares.items() if share < GOOD_SHARE), default=None)
    return Goodput(max((rate for rate in met_shares if missed is None or rate < missed), default=0.0), missed)


def next_rate(met_shares: Mapping[float, float], first_rate: float) -> float | None:
    """Double or halve until the goodput lies between two rates, then bisect. Return None when the search is over."""
    if not met_shares:
        return first_rate
    found = goodput(met_shares)
    if found.missed_rate is None:
        return found.rate * 2 if len(met_shares) <= MAX_DOUBLINGS else None
    if not found.rate:
        return found.missed_rate / 2 if len(met_shares) <= MAX_HALVINGS else None
    return math.sqrt(found.rate * found.missed_rate) if found.missed_rate > found.rate * PRECISION else None
