"""The allocator gives each sequence a block table for each layer group, over one pool, with prefix caching."""

from dataclasses import dataclass, field

from llm_engine.cache.layout import NULL_BLOCK, KVLayout, Roi
from llm_engine.cache.pool import BlockPool
from llm_engine.spec.chain import TokenChain

Place = tuple[int, int]  # a group, and an index into its table


@dataclass(eq=False)
class BlockTables:
    """One sequence's block tables. A place that its sliding window has left holds the null block."""

    chain: TokenChain
    blocks: list[list[int]]  # [groups][places]
    computed: int  # tokens whose KV is there, but for `unfilled`
    unfilled: set[Place] = field(default_factory=set)  # reserved places that wait for their KV
    state: list[int] = field(default_factory=list)  # the blocks of its recurrent state, if the model has any
    state_at: int | None = None  # how many tokens that state has taken in; None while it is being written

    @property
    def held(self) -> int:
        """Return how many blocks the tables refer to."""
        return sum(len(table) - table.count(NULL_BLOCK) for table in self.blocks) + len(self.state)


class BlockAllocator:
    """An allocator builds, grows and frees block tables. Check `pool.free` before a call that takes blocks."""

    def __init__(self, layout: KVLayout, num_blocks: int, prefix_cache: bool) -> None:
        self.layout, self.pool = layout, BlockPool(num_blocks)
        self._prefix_cache = prefix_cache
        self._groups = range(len(layout.groups))
        self._window_groups = [g for g in self._groups if layout.groups[g].window is not None]

    def longest_hit(self, chain: TokenChain, at_most: int) -> int:
        """Return the length of the longest prefix for which every group has all its needed blocks cached."""
        size = self.layout.block_size
        length = at_most // size * size
        while True:
            gap = next((i for g, i in self._places(length) if not self._cached(chain, g, i)), None)
            if gap is None:
                return length
            length = gap * size  # every length in between needs that block too

    def shared_blocks(self, chain: TokenChain, length: int) -> int:
        """Count the blocks that `take` would use and that are held already, and so cost nothing."""
        whole = length // self.layout.block_size
        return sum(self.pool.is_held(self._cached(chain, g, i)) for g, i in self._places(length) if i < whole)

    def take(self, chain: TokenChain, length: int) -> BlockTables:
        """Make tables for `length` tokens, from cached blocks where there are some and unfilled ones elsewhere."""
        tables = BlockTables(chain, [[NULL_BLOCK] * self.layout.blocks_for(length) for _ in self._groups], length)
        whole, places = length // self.layout.block_size, self._places(length)
        for g, i in places:
            tables.blocks[g][i] = self._cached(chain, g, i) if i < whole else NULL_BLOCK
        for table in tables.blocks:
            self.pool.retain(table)  # before any allocation can evict them
        for g, i in places:
            if not tables.blocks[g][i]:
                tables.blocks[g][i] = self.pool.allocate()
                tables.unfilled.add((g, i))
        return tables

    def fill(self, tables: BlockTables, places: set[Place]) -> None:
        """Record that reserved places now hold their KV."""
        tables.unfilled -= places
        for g, i in places:
            if i < tables.computed // self.layout.block_size:
                self._index(tables, g, i)

    def fork(self, tables: BlockTables, chain: TokenChain) -> tuple[BlockTables, list[tuple[int, int]]]:
        """Share the full blocks, and replace a part-filled last one. The caller copies each (source, target) pair."""
        whole = tables.computed // self.layout.block_size
        fork = BlockTables(chain, [table[:whole] for table in tables.blocks], tables.computed)
        copies = []
        for table, forked in zip(tables.blocks, fork.blocks, strict=True):
            self.pool.retain(forked)
            if tables.computed % self.layout.block_size:
                forked.append(self.pool.allocate())
                copies.append((table[whole], forked[-1]))
        return fork, copies

    def step_tokens(self, tables: BlockTables, count: int) -> int:
        """Return how many of the next `count` tokens one step may compute."""
        return count

    def must_copy_state(self, tables: BlockTables) -> bool:
        """Tell whether a step must first copy the recurrent state. Attention alone has none."""
        return False

    def own_state(self, tables: BlockTables, spare_blocks: int) -> list[tuple[int, int]] | None:
        """Return the copies that make the recurrent state ready for a step. Attention alone needs none."""
        return []

    def growth(self, tables: BlockTables, length: int) -> int:
        """Count the blocks that `grow` would take."""
        return max(0, self.layout.blocks_for(length) - len(tables.blocks[0])) * len(tables.blocks)

    def grow(self, tables: BlockTables, length: int) -> None:
        """Allocate blocks until every table has room for `length` tokens."""
        for table in tables.blocks:
            table.extend(self.pool.allocate() for _ in range(self.layout.blocks_for(length) - len(table)))

    def advance(self, tables: BlockTables, length: int) -> None:
        """Record that KV is computed up to `length`, and add the blocks that this fills to the prefix cache."""
        size = self.layout.block_size
        if (first := tables.computed // size) < (end := length // size):  # Most steps fill no block.
            for i in range(first, end):
                for g in self._groups:
                    self._index(tables, g, i)
        tables.computed = length

    def shrink(self, tables: BlockTables) -> None:
        """Release the blocks beyond the computed tokens, which only a rejected draft has used."""
        places = self.layout.blocks_for(tables.computed)
        for table in tables.blocks:
            self.pool.release(table[places:])
            del table[places:]

    def trim(self, tables: BlockTables) -> None:
        """Release the blocks that the windows have left behind."""
        for g in self._window_groups:
            table = tables.blocks[g]
            i = self.layout.needed_blocks(g, tables.computed).start - 1
            while i >= 0 and table[i]:
                self.pool.release([table[i]])
                table[i] = NULL_BLOCK
                i -= 1

    def release(self, tables: BlockTables) -> None:
        """Free all the blocks. The last go first, so that they are evicted before a prefix that others may share."""
        for blocks in reversed(list(zip(*tables.blocks, strict=True))):
            self.pool.release(blocks)
        tables.blocks, tables.computed = [[] for _ in self._groups], 0

    def locate(self, chain: TokenChain, tables: BlockTables | None, roi: Roi) -> list[int] | None:
        """Return the blocks of `roi` from the sequence's tables or the prefix cache, or None if any is gone."""
        own = tables.blocks[roi.group] if tables and not tables.unfilled and tables.computed >= roi.end else []
        whole = chain.length // self.layout.block_size
        blocks = [
            (i < len(own) and own[i]) or (self._cached(chain, roi.group, i) if i < whole else NULL_BLOCK)
            for i in range(roi.start // self.layout.block_size, self.layout.blocks_for(roi.end))
        ]
        return blocks if all(blocks) else None

    def _places(self, length: int) -> list[Place]:
        """List the places, in every group, that a sequence needs to go on from `length` tokens."""
        return [(g, i) for g in self._groups for i in self.layout.needed_blocks(g, length)]

    def _cached(self, chain: TokenChain, group: int, i: int) -> int:
        """Return the cached block for place `i` of a group's table, or the null block."""
        if not self._prefix_cache:
            return NULL_BLOCK
        return self.pool.find((chain.digest((i + 1) * self.layout.block_size), group))

    def _index(self, tables: BlockTables, group: int, i: int) -> None:
        if self._prefix_cache:
            self.pool.index(tables.blocks[group][i], (tables.chain.digest((i + 1) * self.layout.block_size), group))
