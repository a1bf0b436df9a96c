"""A transfer plan works out which of a sequence's KV chunks the stores have and which must move, and leases them."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from kv_store.keys import Chunk, name_chunks
from llm_engine.cache.layout import Roi
from llm_engine.config import EngineConfig
from llm_engine.spec.chain import TokenChain
from router.dispatch.kv.tier import Tier
from router.dispatch.placement.forecast import StoredPrefix
from worker_link.messages import Transfer


class StoreUser(Protocol):
    """A worker, of which a plan knows only the tiers that it cannot reach."""

    unreachable: frozenset[int]


class ChunkNames:
    """The names of the chunks of one growing sequence, each hashed only once."""

    def __init__(self, config: EngineConfig, shards: int, chain: TokenChain) -> None:
        self.layout, self.chain = config.layout, chain
        self.are_cached = config.prefix_cache  # in each tier that is a cache
        self._config, self._shards = config, shards
        self._chunks: dict[Roi, list[Chunk]] = {}

    def fork(self, token_ids: list[int]) -> "ChunkNames":
        """Return the names for `token_ids`, which begin with this sequence's tokens."""
        fork = ChunkNames(self._config, self._shards, self.chain.fork(token_ids))
        fork._chunks = self._chunks.copy()
        return fork

    def of(self, rois: Iterable[Roi]) -> list[Chunk]:
        """Return the chunks of these regions: one for each region and shard of KV heads."""
        chunks = []
        for roi in rois:
            if roi not in self._chunks:
                self._chunks[roi] = name_chunks(self._config.fingerprint, self.layout, self.chain, roi, self._shards)
            chunks += self._chunks[roi]
        return chunks


class KVTransferPlan:
    """A plan for a sequence's first `length` tokens. It owns its leases, which `release` ends."""

    def __init__(self, tiers: Sequence[Tier], names: ChunkNames, length: int, expires_at: float) -> None:
        self.length = length
        self._tiers, self._names, self._layout = tiers, names, names.layout
        self._expires_at = expires_at
        self._handoff_tier: Tier | None = None
        self._evicted: list[bytes] = []  # Their deletes make the room that the hand-off has leased.

    def obstacle(self, *workers: StoreUser) -> str | None:
        """Say why no tier can take a hand-off between the workers, however long it waits; or return None."""
        obstacles = [self._obstacle_in(tier) for tier in self._reached_by(*workers)] or ["the pair shares no store"]
        return obstacles[0] if all(obstacles) else None

    def lease_handoff(self, source: StoreUser, target: StoreUser) -> bool:
        """Take room for all that `target` needs to go on, in the fastest tier that can ever have it."""
        tier = next((tier for tier in self._reached_by(source, target) if not self._obstacle_in(tier)), None)
        self._handoff_tier = tier
        if tier is None or not self._lease(tier, self._needed()):
            return False
        self._evicted = tier.start_deletes()
        return True

    async def look_up(self) -> None:
        """Learn what other clusters have added to, or taken from, the tiers that they share.

        This renews heads last, so after puts it also tells the store which chunks to evict first.
        """
        for tier in self._tiers:
            shared = self._names.are_cached and tier.caching and not tier.spec.owned and not tier.fault
            if shared and (chunks := self._names.of(self._layout.whole_rois(0, self.length))):
                await tier.look_up(chunks)

    def stored_length(self, *workers: StoreUser, ends: Iterable[int] = ()) -> int:
        """Return the longest stored prefix that a worker could go on from: one of `ends`, or one on the grid."""
        tiers = self._reached_by(*workers)
        found = [end for end in ends if self._first_gap(tiers, end) is None]
        return max([self._longest_on_grid(tiers, self.length), *found])

    def stored_prefixes(self, now_s: float) -> list[StoredPrefix]:
        """List the longest prefix in the first tier, in the first two, and so on, each with the time to load it."""
        prefixes: list[StoredPrefix] = []
        for count, tier in enumerate(self._tiers, 1):
            before = prefixes[-1] if prefixes else StoredPrefix(0, 0.0)
            if (tokens := self._longest_on_grid(list(self._tiers[:count]), self.length)) > before.tokens:
                more_bytes = max(0, self._needed_bytes(tokens) - self._needed_bytes(before.tokens))
                prefixes.append(StoredPrefix(tokens, before.load_s + more_bytes * tier.load_speed.byte_s(now_s)))
        return prefixes

    def handoff_token_s(self, now_s: float) -> tuple[float, float]:
        """Return the times to publish and to load one token's share of a hand-off, in the first tier that works."""
        if not (tier := next((tier for tier in self._tiers if not tier.fault), None)):
            return 0.0, 0.0
        token_bytes = self._needed_bytes(self.length) / self.length
        return token_bytes * tier.publish_speed.byte_s(now_s), token_bytes * tier.load_speed.byte_s(now_s)

    def prompt_hit(self, worker: StoreUser, at_most: int) -> int:
        """Return the longest stored prefix that a prefill could start from, although it must compute the last token.

        A chunk's last token can be left out, but recurrent state cannot be taken back by one.
        """
        at_most = min(at_most, self.length - 1 if self._layout.state else self.length)
        return self._longest_on_grid(self._reached_by(worker), at_most)

    def fetch(self, worker: StoreUser, length: int) -> list[Transfer]:
        """Lease the chunks of a stored prefix, for a worker to load."""
        return self._split(self._reached_by(worker), self._layout.needed_rois(length))[0]

    def split(self, worker: StoreUser, rois: Iterable[Roi]) -> tuple[list[Transfer], list[Transfer]]:
        """Split the chunks that a worker lacks into those that it can load now, and those to be published for it.

        A chunk that only a slower tier has is published too, which is quicker.
        """
        last = self._handoff_tier.index if self._handoff_tier else len(self._tiers)
        return self._split([tier for tier in self._reached_by(worker) if tier.index <= last], rois)

    def _split(self, tiers: list[Tier], rois: Iterable[Roi]) -> tuple[list[Transfer], list[Transfer]]:
        present, missing = [], []
        for chunk in self._names.of(rois):
            if tier := _find(tiers, chunk):
                present.append(Transfer(tier.index, chunk))
                self._lease(tier, [chunk])
            elif self._handoff_tier:
                missing.append(Transfer(self._handoff_tier.index, chunk))
        return present, missing

    def cache_fills(self, worker: StoreUser, start: int, besides: Iterable[Transfer] = ()) -> list[Transfer]:
        """Lease and return the whole chunks after `start` that each tier lacks, as far as it has room.

        Earlier chunks are leased too, so that they count as used more recently than the tail.
        """
        fills = []
        for tier in self._reached_by(worker):
            if self._names.are_cached and tier.caching and not tier.fault:
                taken = {transfer.chunk.key for transfer in besides if transfer.tier == tier.index} | tier.deleting
                for chunk in self._names.of(self._layout.whole_rois(0, self.length)):
                    wanted = chunk.roi.end > start and not tier.ledger.has(chunk.key) and chunk.key not in taken
                    if (wanted or tier.ledger.has(chunk.key)) and not self._lease(tier, [chunk]):
                        break
                    if wanted:
                        fills.append(Transfer(tier.index, chunk, urgent=False))
        return fills

    async def make_room(self) -> None:
        """Wait for the deletes that must come before this hand-off's puts."""
        if self._handoff_tier:
            await self._handoff_tier.wait_for_deletes(self._evicted + [chunk.key for chunk in self._needed()])

    def release(self) -> None:
        for tier in self._tiers:
            tier.ledger.release(self)
            tier.tidy_soon()

    def _needed(self) -> list[Chunk]:
        return self._names.of(self._layout.needed_rois(self.length))

    def _needed_bytes(self, length: int) -> int:
        rois = self._layout.needed_rois(length) if length else []
        return sum([self._layout.roi_bytes(roi, self._layout.kv_heads) for roi in rois])

    def _obstacle_in(self, tier: Tier) -> str | None:
        if tier.fault:
            return f"the {tier.spec.kind} store cannot be used: {tier.fault}"
        size = sum(tier.claim(chunk).size_bytes for chunk in self._needed())
        if size > (room := tier.ledger.capacity_bytes - tier.ledger.pinned_bytes):
            return f"its KV takes {size:,} bytes but the {tier.spec.kind} store holds {room:,}; raise --store-size"
        return None

    def _lease(self, tier: Tier, chunks: list[Chunk]) -> bool:
        tier.tidy_soon()
        claims = [tier.claim(chunk, self._names.are_cached) for chunk in chunks]
        return tier.ledger.lease(self, claims, self._expires_at)

    def _reached_by(self, *workers: StoreUser) -> list[Tier]:
        return [tier for tier in self._tiers if not any(tier.index in worker.unreachable for worker in workers)]

    def _longest_on_grid(self, tiers: list[Tier], at_most: int) -> int:
        grid = self._layout.hit_tokens
        length = at_most // grid * grid
        while (gap := self._first_gap(tiers, length)) is not None:
            length = min(gap, length - 1) // grid * grid  # every length in between needs that chunk too
        return length

    def _first_gap(self, tiers: list[Tier], length: int) -> int | None:
        """Return where the first chunk starts that is needed to go on from `length`, but is in none of the tiers."""
        chunks = (chunk for roi in self._layout.needed_rois(length) for chunk in self._names.of([roi]))
        return next((chunk.roi.start for chunk in chunks if not _find(tiers, chunk)), None)


def _find(tiers: list[Tier], chunk: Chunk) -> Tier | None:
    return next((tier for tier in tiers if not tier.fault and tier.ledger.has(chunk.key)), None)
