"""A receiver brings a request's KV into a worker: it reserves blocks, and fills them as chunks land in the store."""

import asyncio
from collections import Counter
from functools import partial
from typing import Any

from kv_store.keys import Chunk, chunk_key
from llm_engine.cache.allocator import Place
from llm_engine.cache.layout import NULL_BLOCK, Roi
from llm_engine.core.sequence import KVReservation
from llm_engine.spec.chain import TokenChain
from node_runtime.kv_transfer.manager import ChunkCopy, KVTransferManager
from node_runtime.step_loop import StepLoop
from worker_link.messages import Transfer, TransferResult

RESERVATION_S = 60.0


class KVReceiver:
    """The receiver of the KV of a sequence's first `length` tokens. A reservation that is not used expires."""

    def __init__(
        self, steps: StepLoop, kv_transfer: KVTransferManager, chain: TokenChain, length: int, fingerprint: str
    ) -> None:
        self._fingerprint = fingerprint
        self.results: list[TransferResult] = []
        self.seconds = 0.0  # during which some load was under way
        self._busy_until = 0.0
        self._clock = asyncio.get_running_loop().time
        self._steps, self._kv_transfer, self._chain, self._length = steps, kv_transfer, chain, length
        self._layout = steps.scheduler.allocator.layout
        self._offered: dict[bytes, Transfer] = {}
        self._loads: list[asyncio.Future[Any]] = []
        self._arrived: Counter[Place] = Counter()  # tokens times heads; for recurrent state, heads
        self._tokens: list[Counter[int]] = [Counter() for _ in self._layout.groups]  # by group, then tier
        self._reservation = steps.try_reserve(chain, length) or KVReservation(None)
        self._cached_tokens = min((roi.start for roi in self.lacks()), default=length)
        self._expiry = asyncio.get_running_loop().call_later(RESERVATION_S, self.close)

    @property
    def tokens_by_tier(self) -> dict[int, int]:
        """Return how many tokens were loaded from each tier, for the layer group that loaded most."""
        return dict(max(self._tokens, key=lambda by_tier: by_tier.total()))

    @property
    def granted(self) -> bool:
        """Tell whether the reservation has its blocks."""
        return self._reservation.tables is not None

    @property
    def unoffered_tokens(self) -> int:
        """Count the tokens after the last that it has, or has been offered."""
        return self._length - max([self._cached_tokens, *(each.chunk.roi.end for each in self._offered.values())])

    def lacks(self) -> list[Roi]:
        """List the parts of the KV that the worker's own prefix cache does not have."""
        tables, needed = self._reservation.tables, self._layout.needed_rois(self._length)
        return [roi for roi in needed if not tables or not tables.unfilled.isdisjoint(self._places(roi))]

    def offer(self, transfers: list[Transfer]) -> None:
        """Load those of the chunks whose keys the request's own tokens give, so that no foreign KV can get in."""
        new = {t.chunk.key: t for t in transfers if t.chunk.key not in self._offered and self._is_own(t.chunk)}
        self._offered |= new
        self._load(list(new.values()))

    async def complete(self, waits_for_blocks: bool) -> KVReservation | None:
        """Load whatever was offered, and return the reservation if it is whole. A part goes to the prefix cache."""
        self._expiry.cancel()
        if self._offered and not self._reservation.tables and waits_for_blocks:
            self._reservation = await self._steps.reserve(self._chain, self._length)
            self._arrived.clear()
            self._load(list(self._offered.values()))
        self._reservation.imminent = True
        if self._loads:
            await asyncio.wait(self._loads)
        if self._reservation.tables and self._reservation.tables.unfilled:
            self.close()
        return self._reservation if self._reservation.tables else None

    def close(self) -> None:
        self._expiry.cancel()
        self._steps.drop(self._reservation)

    def _is_own(self, chunk: Chunk) -> bool:
        key, roi, heads, _ = chunk
        return roi.end <= self._chain.length and key == chunk_key(
            self._fingerprint, self._chain.digest(roi.end), roi, heads
        )

    def _places(self, roi: Roi) -> list[Place]:
        if roi.group == self._layout.state_group:
            return [(roi.group, 0)] if roi.end == self._length else []
        return [(roi.group, i) for i in range(roi.start // self._layout.block_size, self._layout.blocks_for(roi.end))]

    def _load(self, transfers: list[Transfer]) -> None:
        if not (tables := self._reservation.tables):
            return
        copies = []
        for transfer in transfers:
            # Blocks that came from the prefix cache are shared, and must not be written.
            places = self._places(transfer.chunk.roi)
            if transfer.chunk.roi.group == self._layout.state_group:
                blocks = [] if tables.unfilled.isdisjoint(places) else tables.state.copy()
            else:
                blocks = [tables.blocks[g][i] if (g, i) in tables.unfilled else NULL_BLOCK for g, i in places]
            if any(blocks):
                copies.append(self._kv_transfer.plan_copy(transfer, blocks, self._length))
        self._loads += self._kv_transfer.load(
            copies, self._chain, partial(self._on_loaded, self._reservation, self._clock())
        )

    def _on_loaded(
        self, reservation: KVReservation, asked_at: float, copies: list[ChunkCopy], results: list[TransferResult]
    ) -> None:
        """Mark a block as filled once all its tokens have arrived for all KV heads."""
        self.results += results
        self.seconds += self._clock() - max(asked_at, self._busy_until)
        self._busy_until = self._clock()
        if not reservation.tables:
            return  # it yielded meanwhile
        size, filled = self._layout.block_size, set()
        for copy, (transfer, failure) in zip(copies, results, strict=True):
            roi, heads = transfer.chunk.roi, range(*transfer.chunk.heads)
            if roi.group == self._layout.state_group:
                self._arrived[roi.group, 0] += 0 if failure else len(heads)
                if self._arrived[roi.group, 0] == self._layout.kv_heads:
                    filled.add((roi.group, 0))
                continue
            for (g, i), block in zip(self._places(roi), copy.blocks, strict=True):
                if block and not failure:
                    block_end = min((i + 1) * size, self._length)
                    tokens = min(block_end, roi.end) - max(i * size, roi.start)
                    self._arrived[g, i] += tokens * len(heads)
                    self._tokens[g][transfer.tier] += tokens if heads.start == 0 else 0
                    if self._arrived[g, i] == (block_end - i * size) * self._layout.kv_heads:
                        filled.add((g, i))
        self._steps.scheduler.allocator.fill(reservation.tables, filled)
