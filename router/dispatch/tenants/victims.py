"""The choice of the streams that give way to a request for which there is no room.

1. A tenant takes from the one that holds most for its weight, while that is more than it would hold itself.
2. It then takes from its own requests of a lower priority.
3. Within a priority, a fairness id takes from the tenant's other ids, as in 1.

Rules 1 and 3 only take back what was idle: a stream that was admitted while the claimant's share waited has won its
room in turn, and keeps it until its own share is far ahead in work. So two shares that both flood do not thrash.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from router.dispatch.tenants.shares import Claim, Share

FAR_AHEAD_TOKENS = 8192
MAX_PREEMPTED = 1024
"""A tenant with this many preempted streams waiting preempts no more of its own."""


class Room(NamedTuple):
    """Batch slots and KV blocks."""

    slots: int
    blocks: int


@dataclass(eq=False)
class Holding:
    """The room that one stream has on one worker, or that a request without streams has."""

    claim: Claim
    worker: Hashable
    room: Room
    since_s: float
    can_yield: bool


H = TypeVar("H", bound=Holding)
_Rank = tuple[int, float, int, float]  # The victim with the highest goes first.


def choose_victims(claim: Claim, need: Room, holdings: Sequence[H], total: Room) -> list[list[H]]:
    """List, for each worker that has some, all the holdings that may give way, in order. The best worker is first."""
    held = _Held(holdings, total)
    by_worker: defaultdict[Hashable, list[H]] = defaultdict(list)
    for holding in sorted(holdings, key=lambda each: (each.claim.priority, each.claim.arrived_at_s)):
        if holding.can_yield:
            by_worker[holding.worker].append(holding)
    choices = [list(_victims_among(candidates, claim, need, held)) for candidates in by_worker.values()]
    ranked = sorted(filter(None, choices), key=lambda choice: choice[0][0], reverse=True)
    return [[holding for _, holding in choice] for choice in ranked]


class _Held:
    """What each tenant and each fairness id holds in the whole cluster."""

    def __init__(self, holdings: Sequence[Holding], total: Room) -> None:
        self._total = total
        self._slots: Counter[Share] = Counter()
        self._blocks: Counter[Share] = Counter()
        for holding in holdings:
            for _, share in holding.claim.levels:
                self._slots[share] += holding.room.slots
                self._blocks[share] += holding.room.blocks

    def size(self, share: Share, more: Room) -> float:
        """Return the larger of its parts of the slots and of the blocks, over its weight, if it held `more`."""
        slots = (self._slots[share] + more.slots) / self._total.slots
        blocks = (self._blocks[share] + more.blocks) / self._total.blocks
        return round(max(slots, blocks) / share.weight, 12)


def _victims_among(candidates: list[H], claim: Claim, need: Room, held: _Held) -> Iterator[tuple[_Rank, H]]:
    """Apply the three rules to one worker's holdings, which are sorted so that the first to give way is last."""

    def ranked(rule: int, size: float, holding: H) -> tuple[_Rank, H]:
        return (-rule, size, holding.claim.priority, holding.claim.arrived_at_s), holding

    for size, holding in _over_their_share(candidates, lambda each: each.tenant, claim, need, held):
        yield ranked(1, size, holding)
    if claim.tenant.num_waiting - claim.tenant.queued.total() >= MAX_PREEMPTED:
        return
    own = [holding for holding in candidates if holding.claim.tenant is claim.tenant]
    for holding in reversed(own):
        # One that was admitted while the claimant waited was overdue.
        if holding.claim.priority > claim.priority and holding.since_s <= claim.waiting_since_s:
            yield ranked(2, 0.0, holding)
    equals = [holding for holding in own if holding.claim.priority == claim.priority]
    for size, holding in _over_their_share(equals, lambda each: each.part, claim, need, held):
        yield ranked(3, size, holding)


def _over_their_share(
    candidates: list[H], share_of: Callable[[Claim], Share], claim: Claim, need: Room, held: _Held
) -> Iterator[tuple[float, H]]:
    """Take holdings from whichever share is then the largest, and give each with that share's size."""
    claimant = share_of(claim)
    by_share: defaultdict[Share, list[H]] = defaultdict(list)
    for holding in candidates:
        share = share_of(holding.claim)
        is_far_ahead = (share.work - claimant.work) * share.weight > FAR_AHEAD_TOKENS
        if share is not claimant and (holding.since_s <= claimant.waiting_since_s or is_far_ahead):
            by_share[share].append(holding)
    wanted = held.size(claimant, need)
    change = dict.fromkeys(by_share, Room(0, 0))
    sizes = {share: held.size(share, change[share]) for share in by_share}
    while sizes and sizes[share := max(sizes, key=sizes.__getitem__)] > wanted:
        holding = by_share[share].pop()
        yield sizes.pop(share), holding
        if by_share[share]:
            change[share] = Room(change[share].slots - holding.room.slots, change[share].blocks - holding.room.blocks)
            sizes[share] = held.size(share, change[share])
