"""The order in which waiting requests are tried, and the order in which a full queue sheds them.

The tenant with the least work done goes next. Within it, the highest priority goes first, then the fairness id with the
least work done, then what was preempted, then the earliest due time.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from router.dispatch.tenants.shares import Claim, Share, Tenant, count_out
from router.messages import Refusal

MAX_PASSED_S = 10.0
"""Lighter tenants may pass a request that does not fit for this long. Then the room that comes free is kept for it."""
OVERDUE_S = 60.0
"""An entry that has waited this long is offered free room before the others of its tenant, whatever their priority."""
_serials = count()
_ORDER = attrgetter("order")


@dataclass(eq=False)
class Entry:
    """A request that waits, or one stream of it."""

    claim: Claim
    is_new: bool  # It was never admitted. Only such an entry takes room in the queue, and may be shed.
    order: tuple[int, bool, float, int] = field(init=False)  # its priority, `is_new`, its due time, and a serial
    passed_at_s: float | None = field(init=False, default=None)

    def lets_pass(self, other: "Entry", now_s: float) -> bool:
        """Tell whether another tenant's entry may go first, while there is no room for this one."""
        is_patient = self.passed_at_s is None or now_s - self.passed_at_s < MAX_PASSED_S
        return is_patient and other.claim.tenant.is_lighter_than(self.claim.tenant)


E = TypeVar("E", bound=Entry)


class FairQueue(Generic[E]):
    """The entries of each tenant's fairness ids, each list in order."""

    def __init__(self) -> None:
        self.num_new = 0
        self._entries: dict[Tenant, dict[Share, list[E]]] = {}
        self._joined_at_s: dict[Tenant, OrderedDict[E, float]] = {}  # the same entries, oldest first

    def __contains__(self, entry: E) -> bool:
        return entry in self._joined_at_s.get(entry.claim.tenant, ())

    def __len__(self) -> int:
        return sum(tenant.num_waiting for tenant in self._entries)

    def push(self, entry: E, now_s: float) -> None:
        claim = entry.claim
        entry.order = claim.priority, entry.is_new, claim.due_s, next(_serials)
        claim.waiting_since_s = now_s
        self._joined_at_s.setdefault(claim.tenant, OrderedDict())[entry] = now_s
        insort(self._entries.setdefault(claim.tenant, {}).setdefault(claim.part, []), entry, key=_ORDER)
        for peers, share in claim.levels:
            peers.add_waiting(share, now_s)
        if entry.is_new:
            self.num_new += 1
            for _, share in claim.levels:
                share.queued[claim.priority] += 1

    def remove(self, entry: E) -> None:
        claim = entry.claim
        del self._joined_at_s[claim.tenant][entry]
        parts = self._entries[claim.tenant]
        del parts[claim.part][bisect_left(parts[claim.part], entry.order, key=_ORDER)]
        if not parts[claim.part]:
            del parts[claim.part]
        if not parts:
            del self._entries[claim.tenant], self._joined_at_s[claim.tenant]
        for peers, share in claim.levels:
            peers.remove_waiting(share)
        if entry.is_new:
            self.num_new -= 1
            for _, share in claim.levels:
                count_out(share.queued, claim.priority)

    def reorder(self, entry: E) -> bool:
        """Move an entry if its due time has changed, and return whether it has."""
        priority, is_new, due_s, serial = entry.order
        if due_s == entry.claim.due_s:
            return False
        entries = self._entries[entry.claim.tenant][entry.claim.part]
        entries.remove(entry)
        entry.order = priority, is_new, entry.claim.due_s, serial
        insort(entries, entry, key=_ORDER)
        return True

    def head(self, tenant: Tenant) -> E:
        """Return the next entry of a tenant that has some."""
        firsts = (entries[0] for entries in self._entries[tenant].values())
        return min(firsts, key=lambda e: (e.claim.priority, e.claim.part.expected_work, e.claim.part.load, e.order))

    def heads(self) -> list[E]:
        """List each tenant's next entry, in the order of their turns."""
        return [self.head(tenant) for tenant in sorted(self._entries, key=attrgetter("expected_work", "load"))]

    def overdue(self, tenant: Tenant, now_s: float) -> E | None:
        """Return the oldest entry of a tenant that has some, if that has waited too long."""
        entry, joined_at_s = next(iter(self._joined_at_s[tenant].items()))
        return entry if now_s - joined_at_s >= OVERDUE_S else None

    def to_shed(self, newcomer: E) -> E:
        """Choose the new entry that leaves a full queue, which `newcomer` has just joined. A tie goes against it.

        It is of the tenant with most queued for its weight, of its lowest priority, and of the id with most of those.
        """
        claim = newcomer.claim
        tenant = max(self._entries, key=lambda each: (each.queued.total() / each.weight, each is claim.tenant))
        priority = max(tenant.queued)
        part = max(self._entries[tenant], key=lambda each: (each.queued[priority], each is claim.part))
        if part is claim.part and priority == claim.priority:
            return newcomer
        return next(e for e in reversed(self._entries[tenant][part]) if e.is_new and e.claim.priority == priority)

    def refusals(self) -> dict[str, Refusal]:
        """Tell, by the tenant's name, which newcomers `to_shed` would choose. It may choose others too."""
        most = max((tenant.queued.total() / tenant.weight for tenant in self._entries), default=0.0)
        refusals = {}
        for tenant, parts in self._entries.items():
            if tenant.queued and (tenant.queued.total() + 1) / tenant.weight >= most:
                priority = max(tenant.queued)
                longest = max(part.queued[priority] for part in parts)
                ids = sorted(part.name for part in parts if part.queued[priority] + 1 >= longest)
                refusals[tenant.name] = Refusal(priority, ids if longest > 1 else None)
        return refusals
