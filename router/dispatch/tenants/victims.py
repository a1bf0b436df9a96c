"""The choice of the streams that give way to a request for which there is no room.

1. A tenant takes from the one that holds most for its weight, while that is more than it would hold itself.
2. It then takes from its own requests of a lower priority.
3. Within a priority, a fairness id takes from the tenant's other ids, as in 1.

A stream that was admitted while the claimant waited has won its room in turn. It keeps that room, unless its share
gets far ahead in work. So two shares that both flood do not thrash.
"""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from router.dispatch.tenants.shares import Claim, Holding, Share, Tenants

MAX_PREEMPTED = 1024
"""A tenant with this many preempted streams waiting preempts no more of its own."""


class Room(NamedTuple):
    """Batch slots and KV blocks."""

    slots: int
    blocks: int


def victims(
    claim: Claim, blocks: int, tenants: Tenants, total: Room, can_yield: Callable[[Holding], bool]
) -> Iterator[Holding]:
    """Yield, in order, all the holdings that may give way to one stream that needs so many blocks."""
    tenant = claim.tenant
    yield from _over_their_share(tenant, tenants.active.values(), blocks, total, can_yield)
    if tenant.num_waiting - tenant.queued.total() >= MAX_PREEMPTED:
        return
    if max(tenant.open) > claim.priority:
        for holding in _last_first(tenant):
            if holding.claim.priority <= claim.priority:
                break
            if holding.since_s <= claim.waiting_since_s and can_yield(holding):
                yield holding

    def is_equal(holding: Holding) -> bool:
        return holding.claim.priority == claim.priority and can_yield(holding)

    yield from _over_their_share(claim.part, tenant.ids.active.values(), blocks, total, is_equal)


def _over_their_share(
    claimant: Share, peers: Iterable[Share], blocks: int, total: Room, can_yield: Callable[[Holding], bool]
) -> Iterator[Holding]:
    """Take holdings from whichever share is then the largest."""

    def size(share: Share, held: Room) -> float:
        """Return the larger of its parts of the slots and of the blocks, over its weight."""
        return round(max(held.slots / total.slots, held.blocks / (total.blocks or 1)) / share.weight, 12)

    def candidates(share: Share) -> Iterator[Holding]:
        if share.num_waiting and claimant.is_far_ahead_of(share):
            return
        is_far_ahead = share.is_far_ahead_of(claimant)
        for holding in _last_first(share):
            if (is_far_ahead or holding.since_s <= claimant.waiting_since_s) and can_yield(holding):
                yield holding

    wanted = size(claimant, Room(len(claimant.holdings) + 1, claimant.blocks + blocks))
    held = {share: Room(len(share.holdings), share.blocks) for share in peers if share is not claimant}
    remaining = {share: candidates(share) for share in held}
    while held:
        share = max(held, key=lambda each: size(each, held[each]))
        if size(share, held[share]) <= wanted:
            return
        if holding := next(remaining[share], None):
            held[share] = Room(held[share].slots - 1, held[share].blocks - holding.blocks)
            yield holding
        else:
            del held[share]


def _last_first(share: Share) -> Iterator[Holding]:
    """Order a share's holdings by the lowest priority, and then the newest request and its last sample."""
    return reversed(sorted(share.holdings, key=attrgetter("claim.priority", "claim.arrived_at_s")))  # noqa: C413
