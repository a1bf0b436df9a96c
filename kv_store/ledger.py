"""Who needs each chunk of one store. The ledger decides every eviction and delete, and does no I/O."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kv_store.connector import Stored


class Claim(NamedTuple):
    key: bytes
    size_bytes: int
    keep: bool  # whether the chunk is cached after its last lease


@dataclass(slots=True)
class _HeldChunk:
    size_bytes: int
    keep: bool = False
    stored: bool = False
    leases: int = 0
    pinned: bool = False


@dataclass(slots=True)
class _Lease:
    expires_at: float
    claimed: dict[bytes, None] = field(default_factory=dict)  # all its keys so far, in token order
    held: set[bytes] = field(default_factory=set)


class Ledger:
    """A chunk is held (leased or pinned, with its room reserved), cached (stored and evictable), or unknown."""

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.leased_bytes = 0
        self.pinned_bytes = 0  # A chunk can be both leased and pinned.
        self.cached_bytes = 0  # of chunks that are neither leased nor pinned
        self._held_bytes = 0
        self._held: dict[bytes, _HeldChunk] = {}
        self._cached: OrderedDict[bytes, int] = OrderedDict()  # sizes by key, least recently used first
        self._leases: dict[Hashable, _Lease] = {}
        self._to_delete: dict[bytes, bool] = {}  # True marks a bad value, whose delete no lease may cancel.

    def has(self, key: bytes) -> bool:
        entry = self._held.get(key)
        return entry.stored if entry else key in self._cached

    def lease(self, owner: Hashable, claims: Sequence[Claim], expires_at: float) -> bool:
        """Lease all the chunks, given in token order, or none. An owner may call again, to add chunks or time."""
        if not self._fits(claims):
            return False
        lease = self._leases.setdefault(owner, _Lease(expires_at))
        lease.expires_at = max(lease.expires_at, expires_at)
        for claim in claims:
            entry = self._hold(claim)
            if claim.key not in lease.held:
                lease.held.add(claim.key)
                lease.claimed[claim.key] = None
                if not entry.leases:
                    self.leased_bytes += entry.size_bytes
                entry.leases += 1
        self._evict()
        return True

    def release(self, owner: Hashable, keys: Iterable[bytes] | None = None) -> None:
        lease = self._leases.get(owner)
        if lease is None:
            return
        for key in reversed(list(lease.claimed if keys is None else keys)):
            if key in lease.held:
                lease.held.remove(key)
                entry = self._held[key]
                entry.leases -= 1
                if not entry.leases:
                    self.leased_bytes -= entry.size_bytes
                self._drop_if_unheld(key)
        if not lease.held:
            del self._leases[owner]
            # Early chunks are loaded and released first, but must be evicted last: later ones depend on them.
            for key in reversed(lease.claimed):
                if key in self._cached:
                    self._cached.move_to_end(key)

    def expire(self, now: float) -> None:
        for owner in [owner for owner, lease in self._leases.items() if lease.expires_at <= now]:
            self.release(owner)

    def confirm(self, claim: Claim) -> None:
        """Record that a put succeeded, perhaps after its lease ended."""
        if self._to_delete.get(claim.key):
            return  # The put may have left the bad value in place, and its delete is still to come.
        if entry := self._held.get(claim.key):
            entry.stored = True
        elif claim.key not in self._cached:
            if claim.keep and self._fits([claim]):
                self._to_delete.pop(claim.key, None)
                self._cache(claim.key, claim.size_bytes)
                self._evict()
            else:
                self._to_delete[claim.key] = False

    def disown(self, key: bytes) -> None:
        """Record a put that nobody waits for. A delete may have overtaken it, so it cannot count as stored."""
        if key not in self._held and key not in self._cached:
            self._to_delete.setdefault(key, False)

    def forget(self, key: bytes) -> None:
        """Record that the chunk is missing or damaged. Its leases and its pin stay, so that it can be put again."""
        if entry := self._held.get(key):
            entry.stored = False
        self.cached_bytes -= self._cached.pop(key, 0)
        self._to_delete[key] = True

    def pin(self, claims: Sequence[Claim]) -> bool:
        """Pin all the chunks until `unpin`, or none. Half of the store is always left to hand-offs."""
        new = {key: size for key, size, _ in claims if not (key in self._held and self._held[key].pinned)}
        if self.pinned_bytes + sum(new.values()) > self.capacity_bytes // 2 or not self._fits(claims):
            return False
        for claim in claims:
            entry = self._hold(claim)
            if not entry.pinned:
                self.pinned_bytes += entry.size_bytes
            entry.pinned = True
        self._evict()
        return True

    def pinned(self) -> list[Claim]:
        """Return the pinned chunks, whether or not the store has them."""
        return [Claim(key, entry.size_bytes, entry.keep) for key, entry in self._held.items() if entry.pinned]

    def unpin(self, keys: Iterable[bytes]) -> None:
        for key in reversed(list(keys)):
            entry = self._held.get(key)
            if entry and entry.pinned:
                entry.pinned = False
                self.pinned_bytes -= entry.size_bytes
                self._drop_if_unheld(key)

    def adopt(self, stored: Sequence[Stored]) -> None:
        """Replace what is known to be stored by a scan's result. Chunks that were known count as used last."""
        scanned = {
            chunk.key: chunk.size_bytes
            for chunk in sorted(stored, key=lambda chunk: chunk.last_use)
            if chunk.key not in self._to_delete
        }
        for key, entry in self._held.items():
            entry.stored = scanned.pop(key, None) is not None
        known = self._cached
        self._cached = OrderedDict(scanned)
        self.cached_bytes = sum(scanned.values())
        for key in known:
            if key in scanned:
                self._cached.move_to_end(key)
        self._evict()

    def shed(self, size_bytes: int) -> None:
        """Evict this much of the oldest cache, or all of it, from a store that is fuller than it should be."""
        self._shrink_cache(max(0, self.cached_bytes - size_bytes))

    def clear(self) -> None:
        """Drop the cache and the pins. A leased chunk is deleted when its leases end."""
        for entry in self._held.values():
            entry.keep = False
        self.unpin(self._held)
        self._to_delete.update(dict.fromkeys(self._cached, False))
        self._cached.clear()
        self.cached_bytes = 0

    def take_deletes(self) -> list[bytes]:
        """Return the keys that the caller must now delete, and forget them."""
        keys = list(self._to_delete)
        self._to_delete.clear()
        return keys

    def _fits(self, claims: Sequence[Claim]) -> bool:
        new = {key: size for key, size, _ in claims if key not in self._held}
        return self._held_bytes + sum(new.values()) <= self.capacity_bytes

    def _hold(self, claim: Claim) -> _HeldChunk:
        key, size_bytes, keep = claim
        if key not in self._held:
            if self._cached.get(key, size_bytes) != size_bytes:
                self.forget(key)  # A scan found a value of another size under this key.
            cached = key in self._cached
            self.cached_bytes -= self._cached.pop(key, 0)
            self._held[key] = _HeldChunk(size_bytes, keep=cached, stored=cached)
            self._held_bytes += size_bytes
            if self._to_delete.get(key) is False:
                del self._to_delete[key]
        entry = self._held[key]
        entry.keep |= keep
        return entry

    def _drop_if_unheld(self, key: bytes) -> None:
        entry = self._held[key]
        if entry.leases or entry.pinned:
            return
        del self._held[key]
        self._held_bytes -= entry.size_bytes
        if entry.keep and entry.stored:
            self._cache(key, entry.size_bytes)
        else:
            # An unconfirmed chunk is deleted too: its writer may have died between the put and its report.
            self._to_delete.setdefault(key, False)

    def _cache(self, key: bytes, size_bytes: int) -> None:
        self._cached[key] = size_bytes
        self.cached_bytes += size_bytes

    def _evict(self) -> None:
        self._shrink_cache(self.capacity_bytes - self._held_bytes)

    def _shrink_cache(self, max_bytes: int) -> None:
        while self.cached_bytes > max_bytes:
            key, size_bytes = self._cached.popitem(last=False)
            self.cached_bytes -= size_bytes
            self._to_delete[key] = False
