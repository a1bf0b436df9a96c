"""Search for the goodput: the highest rate that the server sustains with enough requests within the objectives."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace

from clusterctl.bench.results import Goodput, Run

GOOD_SHARE = 0.9
SUSTAINED_SHARE = 0.9  # of the rate at which requests were sent, that at which they must have been completed
RUN_LENGTH = 60  # in latencies of a lone request, so that the wait for the last replies is a small part of a run
MIN_REQUESTS = 20  # fewer cannot show whether nine in ten meet the objectives
PRECISION = 1.1  # the search ends when a rate that missed is within this factor of one that met
MAX_DOUBLINGS = 8
MAX_HALVINGS = 3  # each doubles the time that a run takes
NEAR_FACTOR = 1.2  # the first step away from an estimate; each next one is the square, up to 2


@dataclass(frozen=True)
class Estimate:
    """What is known of a goodput before its search."""

    rate: float
    lowest_rate: float = 0.0  # Below this, it does not matter how low it is.


async def find_goodput(
    run_at: Callable[[float, int], Awaitable[Run]], own_rate: float, estimate: Estimate | None = None
) -> Goodput:
    """Try rates until the goodput is known, or the runs prove too short to find it.

    `run_at` gets a rate and the number of requests that a run at that rate needs. It may have fewer to send.
    """
    met_shares: dict[float, float] = {}
    first_rate, factor, lowest_rate = own_rate, 2.0, own_rate / 2**MAX_HALVINGS
    if estimate:
        # Slow runs take long, so a low estimate is not trusted.
        first_rate, factor = max(estimate.rate, estimate.lowest_rate, own_rate / 2), NEAR_FACTOR
        lowest_rate = max(lowest_rate, estimate.lowest_rate)
    while rate := next_rate(met_shares, first_rate, factor, lowest_rate):
        needed = round(RUN_LENGTH * max(1.0, rate / own_rate))
        run = await run_at(rate, needed)
        share = (run.met_share or 0.0) if sustains(run, rate) else 0.0
        if share < GOOD_SHARE <= (run.met_share or 0.0) and run.requests < needed:
            # A short burst meets the objectives but not its rate, whether or not the server could keep that up.
            return replace(goodput(met_shares), too_short=True)
        met_shares[rate] = share
    return replace(goodput(met_shares), too_short=run.requests < MIN_REQUESTS)


def sustains(run: Run, rate: float) -> bool:
    """Tell whether the server kept up with the rate at which the run's requests were sent."""
    return run.requests_per_s >= SUSTAINED_SHARE * rate


def goodput(met_shares: Mapping[float, float]) -> Goodput:
    """Return what the rates tried so far show. A rate that met above one that missed was luck, and does not count."""
    missed = min((rate for rate, share in met_shares.items() if share < GOOD_SHARE), default=None)
    return Goodput(max((rate for rate in met_shares if missed is None or rate < missed), default=0.0), missed)


def next_rate(met_shares: Mapping[float, float], first_rate: float, factor: float, lowest_rate: float) -> float | None:
    """Step up or down until the goodput lies between two rates, then bisect. Return None when the search is over."""
    if not met_shares:
        return first_rate
    found = goodput(met_shares)
    step = min(2.0, factor**2 ** min(len(met_shares) - 1, 3))
    if found.missed_rate is None:
        return found.rate * step if len(met_shares) <= MAX_DOUBLINGS else None
    if not found.rate:
        return max(lowest_rate, found.missed_rate / step) if found.missed_rate > lowest_rate else None
    return math.sqrt(found.rate * found.missed_rate) if found.missed_rate > found.rate * PRECISION else None
