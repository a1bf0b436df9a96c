"""Top-k and top-p selection without a full sort. Of equal values the lowest index wins, as in argmax."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indexes = NDArray[np.intp]


def largest(values: Floats, count: int) -> Indexes:
    """Return the indices of the `count` largest values, in ascending order."""
    if count >= len(values):
        return np.arange(len(values))
    return _at_least(values, np.partition(values, -count)[-count], count)


def nucleus(weights: Floats, top_p: float) -> Indexes:
    """Return the ascending indices of the fewest weights that make up `top_p` of the total, at least one."""
    total = float(weights.sum(dtype=np.float64))
    needed = top_p * total
    # Weights under this floor do not add up to what may be left out. It usually leaves few.
    indices = np.flatnonzero(weights >= min((total - needed) / len(weights), weights.max()))
    weights = weights[indices]

    # Positive floats order as their bits do, so the high bits make buckets, and only one needs sorting.
    bits = weights.view(np.int32) >> 19
    buckets = bits.max() - bits
    mass = np.cumsum(np.bincount(buckets, weights))
    last = min(int(np.searchsorted(mass, needed)), len(mass) - 1)
    edge = np.sort(weights[buckets == last])[::-1]
    rest = needed - (mass[last - 1] if last else 0.0)
    taken = min(int(np.searchsorted(np.cumsum(edge, dtype=np.float64), rest)) + 1, len(edge))
    return indices[_at_least(weights, edge[taken - 1], int(np.count_nonzero(buckets < last)) + taken)]


def _at_least(values: Floats, threshold: float, count: int) -> Indexes:
    """Return the indices of `count` values that are at least `threshold`, dropping the last of those that tie."""
    indices = np.flatnonzero(values >= threshold)
    if extra := len(indices) - count:
        return np.delete(indices, np.flatnonzero(values[indices] == threshold)[-extra:])
    return indices
