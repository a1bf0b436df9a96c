"""These functions find the top of a row without sorting it. Of equal values the lowest index wins, as in argmax."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indexes = NDArray[np.intp]


def largest(values: Floats, count: int) -> Indexes:
    """Return the indexes of the `count` largest values, in ascending order."""
    if count >= len(values):
        return np.arange(len(values))
    return _down_to(values, np.partition(values, -count)[-count], count)


def nucleus(weights: Floats, share: float) -> Indexes:
    """Return the ascending indexes of the fewest weights that make up `share` of the total. There is at least one."""
    total = float(weights.sum(dtype=np.float64))
    needed = share * total
    # Weights under this floor do not add up to what may be left out. It usually leaves few.
    places = np.flatnonzero(weights >= min((total - needed) / len(weights), weights.max()))
    weights = weights[places]

    # Positive floats order as their bits do, so the high bits make buckets, and only one needs sorting.
    bits = weights.view(np.int32) >> 19
    buckets = bits.max() - bits
    mass = np.cumsum(np.bincount(buckets, weights))
    last = min(int(np.searchsorted(mass, needed)), len(mass) - 1)
    edge = np.sort(weights[buckets == last])[::-1]
    rest = needed - (mass[last - 1] if last else 0.0)
    taken = min(int(np.searchsorted(np.cumsum(edge, dtype=np.float64), rest)) + 1, len(edge))
    return places[_down_to(weights, edge[taken - 1], int(np.count_nonzero(buckets < last)) + taken)]


def _down_to(values: Floats, least: float, count: int) -> Indexes:
    """Return the indexes of `count` values that are at least `least`, dropping the last of those that tie."""
    places = np.flatnonzero(values >= least)
    if extra := len(places) - count:
        return np.delete(places, np.flatnonzero(values[places] == least)[-extra:])
    return places
