"""Search for goodput on one ladder of rates, so that a run which is kept can serve many searches.

A rung is a whole number, and its rate is 5% above that of the rung below.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")
RUNG_RATIO = 1.05


def rate_of(rung: int) -> float:
    return RUNG_RATIO**rung


def rung_of(rate: float) -> int:
    return round(math.log(rate, RUNG_RATIO))


def highest_rung(passes: Callable[[int], bool], first: int, lowest: int) -> int | None:
    """Return a rung that passes below one that does not, or None if even `lowest` fails.

    It moves away from `first` in strides that double, and then bisects.
    """
    passed = failed = None
    rung, stride = max(first, lowest), 1
    while True:
        if passes(rung):
            passed = rung
        else:
            failed = rung
        if passed is None:
            if rung == lowest:
                return None
            rung = max(lowest, rung - stride)
        elif failed is None:
            rung += stride
        elif failed - passed > 1:
            rung = (passed + failed) // 2
        else:
            return passed
        stride *= 2


def best_layout(
    passes: Callable[[T, int], bool],
    proposed: Iterable[tuple[T, int]],
    neighbours: Callable[[T], Iterable[T]],
    lowest: int,
) -> tuple[T, int] | None:
    """Return the best layout and its rung, such that neither it, its neighbours nor those proposed pass the next.

    `proposed` holds layouts with their likely rungs, the most promising first. A rival costs one run unless it wins.
    """
    best: tuple[T, int] | None = None
    rivals = []
    for layout, first in proposed:
        if best:
            rivals.append(layout)
        elif (rung := highest_rung(lambda rung, layout=layout: passes(layout, rung), first, lowest)) is not None:
            best = layout, rung
    while best:
        layout, rung = best
        winner = next((rival for rival in [*neighbours(layout), *rivals] if passes(rival, rung + 1)), None)
        if winner is None:
            break
        best = winner, highest_rung(lambda rung, layout=winner: passes(layout, rung), rung + 1, rung + 1)
    return best
