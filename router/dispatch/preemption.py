"""A request with a right to more room than is free takes it from others, which wait in the queue and then resume."""

import asyncio
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TypeVar, cast

from router.dispatch.context import DispatchContext
from router.dispatch.seats import Seat
from router.dispatch.tenants.shares import Claim, Holding
from router.dispatch.tenants.victims import Room, victims
from router.dispatch.worker import AttachedWorker

T = TypeVar("T")
FIRST_VICTIMS = 16
MAX_WORKERS_TRIED = 4
"""The workers of the first few victims are tried in turn, since all the room must be on one."""
SEARCH_PAUSE_S = 0.05
PAUSE_PER_HOLDING_S = 2e-5
"""A tenant pauses after a search in vain, for longer if searches are dear, so that they take little of the router."""


def take_back(
    context: DispatchContext, claim: Claim, blocks: int, lacks_room: Callable[[], bool], place: Callable[[], T | None]
) -> T | None:
    """Place one stream of a request by preemption, if it may. `lacks_room` must change nothing.

    Nobody is preempted unless the request is then placed, and no more streams than that takes.
    """
    now_s, tenants, workers = asyncio.get_running_loop().time(), context.tenants, context.registry.workers.values()
    if now_s < claim.tenant.next_search_s or not (workers and claim.has_rivals):
        return None
    total = Room(len(workers) * context.config.max_num_seqs, sum(worker.total_blocks for worker in workers))

    def victims_on(worker: AttachedWorker | None) -> Iterator[Seat]:
        def can_yield(holding: Holding) -> bool:
            return isinstance(holding, Seat) and worker in (None, holding.remote.worker) and holding.can_yield

        return cast(Iterator[Seat], victims(claim, blocks, tenants, total, can_yield))

    likely = dict.fromkeys(seat.remote.worker for seat in islice(victims_on(None), FIRST_VICTIMS))
    if likely and lacks_room():
        for worker in islice(likely, MAX_WORKERS_TRIED):
            if seats := _fewest(victims_on(worker), lacks_room):
                with _vacated(seats):
                    placed = place()
                if placed:
                    for seat in seats:
                        seat.owner.preempt(seat, _cause(seat.claim, claim))
                    return placed
    num_holdings = sum(len(tenant.holdings) for tenant in tenants.active.values())
    claim.tenant.next_search_s = now_s + max(SEARCH_PAUSE_S, PAUSE_PER_HOLDING_S * num_holdings * len(tenants.waiting))
    return None


def _fewest(candidates: Iterator[Seat], lacks_room: Callable[[], bool]) -> list[Seat]:
    """Return the first few candidates whose room suffices, or none if that of all does not."""
    seats: list[Seat] = []

    def suffice(count: int) -> bool:
        with _vacated(seats[:count]):
            return not lacks_room()

    while more := list(islice(candidates, len(seats) + 1)):
        too_few = len(seats)
        seats += more
        if suffice(len(seats)):
            return seats[: bisect_left(range(len(seats)), True, lo=too_few + 1, key=suffice)]
    return []


@contextmanager
def _vacated(seats: Sequence[Seat]) -> Iterator[None]:
    """Make one worker's load look as if these seats were free.

    It reports their blocks as free only later. So a lack of blocks that it has already is taken to be on its way out.
    """
    worker = seats[0].remote.worker
    blocks = sum(seat.blocks for seat in seats) - min(0, worker.free_blocks)
    with ExitStack() as stack:
        for remote, count in Counter(seat.remote for seat in seats).items():
            stack.enter_context(remote.without_slots(count))
        worker.free_blocks += blocks
        try:
            yield
        finally:
            worker.free_blocks -= blocks


def _cause(victim: Claim, claimant: Claim) -> str:
    """Say why a stream is preempted. Its client reads this, so it names no other tenant."""
    if victim.tenant is not claimant.tenant:
        return "another tenant took back its share"
    if victim.priority > claimant.priority:
        return "a request of a higher priority took its place"
    return "another fairness id took back its share"
