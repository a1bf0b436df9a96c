"""An allocator that adds recurrent state to the KV of each sequence, in blocks of the same pool.

A step writes a running state in place. Nothing else may read that state meanwhile, so a sequence moves on to a copy
whenever its blocks have another use: as a snapshot in the prefix cache, for another sample, or for a transfer.
"""

from llm_engine.cache.allocator import BlockAllocator, BlockTables, Place
from llm_engine.cache.layout import KVLayout, Roi
from llm_engine.cache.pool import BlockKey
from llm_engine.spec.chain import TokenChain


class RecurrentAllocator(BlockAllocator):
    """A state on the snapshot grid enters the prefix cache once its sequence lets go of it, and then never changes."""

    def __init__(self, layout: KVLayout, num_blocks: int, prefix_cache: bool) -> None:
        super().__init__(layout, num_blocks, prefix_cache)
        self._grid, self._place = layout.hit_tokens, (layout.state_group, 0)

    def longest_hit(self, chain: TokenChain, at_most: int) -> int:
        """Return the length of the longest prefix that has both its KV and a snapshot."""
        length = at_most // self._grid * self._grid
        while length:
            if (with_kv := super().longest_hit(chain, length)) == length and self._snapshot(chain, length):
                break
            length = min(with_kv, length - 1) // self._grid * self._grid
        return length

    def take(self, chain: TokenChain, length: int) -> BlockTables:
        snapshot = self._snapshot(chain, length)
        self.pool.retain(snapshot)  # before any allocation can evict it
        tables = super().take(chain, length)
        tables.state = snapshot or self._allocate_state()
        if snapshot:
            tables.state_at = length
        elif length:
            tables.unfilled.add(self._place)
        return tables

    def fill(self, tables: BlockTables, places: set[Place]) -> None:
        if self._place in places:
            tables.unfilled.discard(self._place)
            tables.state_at = tables.computed
        super().fill(tables, places - {self._place})

    def fork(self, tables: BlockTables, chain: TokenChain) -> tuple[BlockTables, list[tuple[int, int]]]:
        """Share the state as well, until `own_state` copies it."""
        fork, copies = super().fork(tables, chain)
        fork.state, fork.state_at = tables.state.copy(), tables.state_at
        self.pool.retain(fork.state)
        return fork, copies

    def step_tokens(self, tables: BlockTables, count: int) -> int:
        """End a step at the next point of the grid, since only the state after a step can become a snapshot."""
        return min(count, self._grid - tables.computed % self._grid) if self._prefix_cache else count

    def must_copy_state(self, tables: BlockTables) -> bool:
        """Tell whether the tables' state has another use, so that a step may not write it."""
        if any(map(self.pool.is_shared, tables.state)):
            return True
        return any(self.pool.find(key) == block for key, block in self._entries(tables))

    def own_state(self, tables: BlockTables, spare_blocks: int) -> list[tuple[int, int]] | None:
        """Make the state ready for a step to write, and return the (source, target) blocks that the caller copies.

        A snapshot is left behind only if there are `spare_blocks` for it. Return None if a copy is needed and there
        are none, which a transfer causes only while it lasts. The caller must release the sources after the step.
        """
        copies: list[tuple[int, int]] = []
        has_room = spare_blocks >= len(tables.state)
        is_new_snapshot = not all(self.pool.find(key) for key, _ in self._entries(tables))
        if self.must_copy_state(tables) or (is_new_snapshot and has_room):
            if not has_room:
                return None
            self._index_state(tables)
            copies = list(zip(tables.state, own := self._allocate_state(), strict=True))
            tables.state = own
        tables.state_at = None
        return copies

    def advance(self, tables: BlockTables, length: int) -> None:
        super().advance(tables, length)
        tables.state_at = length

    def release(self, tables: BlockTables) -> None:
        """Free the state before the KV, for a snapshot is of no use without the KV before it."""
        self._index_state(tables)
        self.pool.release(tables.state)
        tables.state, tables.state_at = [], None
        super().release(tables)

    def locate(self, chain: TokenChain, tables: BlockTables | None, roi: Roi) -> list[int] | None:
        if roi.group != self.layout.state_group:
            return super().locate(chain, tables, roi)
        if tables and tables.state_at == roi.end:
            return tables.state.copy()
        return self._snapshot(chain, roi.end) or None

    def _allocate_state(self) -> list[int]:
        return [self.pool.allocate() for _ in range(self.layout.state_blocks)]

    def _keys(self, chain: TokenChain, position: int) -> list[BlockKey]:
        """Return the key of each block of the snapshot at `position`, or none if no snapshot can lie there."""
        if not (self._prefix_cache and position and position % self._grid == 0 and position <= chain.length):
            return []
        digest = chain.digest(position)
        return [(digest, self.layout.state_group + i) for i in range(self.layout.state_blocks)]

    def _snapshot(self, chain: TokenChain, position: int) -> list[int]:
        """Return the blocks of the cached snapshot at `position`, or none if any is gone."""
        blocks = [self.pool.find(key) for key in self._keys(chain, position)]
        return blocks if all(blocks) else []

    def _entries(self, tables: BlockTables) -> list[tuple[BlockKey, int]]:
        """Pair each block of the tables' state with its key, if that state could be a snapshot."""
        return list(zip(self._keys(tables.chain, tables.state_at or 0), tables.state, strict=False))

    def _index_state(self, tables: BlockTables) -> None:
        for key, block in self._entries(tables):
            self.pool.index(block, key)
