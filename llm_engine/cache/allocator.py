"""The hybrid allocator: a block table for each layer group, over one pool."""

from dataclasses import dataclass, field

from llm_engine.cache.pool import BlockPool
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.layout import NULL_BLOCK, KVLayout, Roi

Place = tuple[int, int]  # a group, and an index into its table


@dataclass(eq=False)
class Tables:
    """The blocks of one sequence. A place that its window has left holds the null block."""

    chain: TokenChain
    blocks: list[list[int]]  # [groups][places]
    computed: int  # tokens whose KV is there, but for `unfilled`
    unfilled: set[Place] = field(default_factory=set)  # reserved places that wait for their KV

    @property
    def held(self) -> int:
        return sum(len(table) - table.count(NULL_BLOCK) for table in self.blocks)


class Allocator:
    """Callers check `pool.free` before a call that takes blocks."""

    def __init__(self, layout: KVLayout, num_blocks: int, prefix_cache: bool) -> None:
        self.layout, self.pool = layout, BlockPool(num_blocks)
        self._prefix_cache = prefix_cache
        self._groups = range(len(layout.groups))
        self._window_groups = [g for g in self._groups if layout.groups[g].window is not None]

    def longest_hit(self, chain: TokenChain, at_most: int) -> int:
        """The longest prefix, in tokens, for which every group has all the blocks that it needs."""
        size = self.layout.block_size
        length = at_most // size * size
        while True:
            gap = next((i for g, i in self._places(length) if not self._cached(chain, g, i)), None)
            if gap is None:
                return length
            length = gap * size  # every length in between needs that block too

    def shared_blocks(self, chain: TokenChain, length: int) -> int:
        """How many of the blocks that `take` would hold are held already, and so cost nothing."""
        whole = length // self.layout.block_size
        return sum(self.pool.is_held(self._cached(chain, g, i)) for g, i in self._places(length) if i < whole)

    def take(self, chain: TokenChain, length: int) -> Tables:
        """Tables for `length` tokens: cached blocks where there are some, and fresh ones to fill elsewhere."""
        tables = Tables(chain, [[NULL_BLOCK] * self.layout.blocks_for(length) for _ in self._groups], length)
        whole, places = length // self.layout.block_size, self._places(length)
        for g, i in places:
            tables.blocks[g][i] = self._cached(chain, g, i) if i < whole else NULL_BLOCK
        for table in tables.blocks:
            self.pool.hold(table)  # before any allocation can evict them
        for g, i in places:
            if not tables.blocks[g][i]:
                tables.blocks[g][i] = self.pool.allocate()
                tables.unfilled.add((g, i))
        return tables

    def fill(self, tables: Tables, places: set[Place]) -> None:
        """Record that reserved places now hold their KV."""
        tables.unfilled -= places
        for g, i in places:
            if i < tables.computed // self.layout.block_size:
                self._index(tables, g, i)

    def fork(self, tables: Tables, chain: TokenChain) -> tuple[Tables, list[tuple[int, int]]]:
        """Share the full blocks. A part-filled last block is replaced: the (source, target) pairs must be copied."""
        whole = tables.computed // self.layout.block_size
        fork, copies = Tables(chain, [table[:whole] for table in tables.blocks], tables.computed), []
        for table, forked in zip(tables.blocks, fork.blocks, strict=True):
            self.pool.hold(forked)
            if tables.computed % self.layout.block_size:
                forked.append(self.pool.allocate())
                copies.append((table[whole], forked[-1]))
        return fork, copies

    def growth(self, tables: Tables, length: int) -> int:
        """The blocks that `grow` would take."""
        return max(0, self.layout.blocks_for(length) - len(tables.blocks[0])) * len(tables.blocks)

    def grow(self, tables: Tables, length: int) -> None:
        for table in tables.blocks:
            table.extend(self.pool.allocate() for _ in range(self.layout.blocks_for(length) - len(table)))

    def advance(self, tables: Tables, length: int) -> None:
        """Record that KV is computed up to `length`."""
        size = self.layout.block_size
        for i in range(tables.computed // size, length // size):
            for g in self._groups:
                self._index(tables, g, i)
        tables.computed = length

    def trim(self, tables: Tables) -> None:
        """Release the blocks that the windows have left behind."""
        for g in self._window_groups:
            table = tables.blocks[g]
            i = self.layout.needed_blocks(g, tables.computed).start - 1
            while i >= 0 and table[i]:
                self.pool.release([table[i]])
                table[i] = NULL_BLOCK
                i -= 1

    def release(self, tables: Tables) -> None:
        """Tails go first, so that they are evicted before the heads that other requests may share."""
        for blocks in reversed(list(zip(*tables.blocks, strict=True))):
            self.pool.release(blocks)
        tables.blocks, tables.computed = [[] for _ in self._groups], 0

    def locate(self, chain: TokenChain, tables: Tables | None, roi: Roi) -> list[int] | None:
        """The blocks that hold `roi`, from the sequence's own tables or else the index; None if any is gone."""
        own = tables.blocks[roi.group] if tables and not tables.unfilled and tables.computed >= roi.end else []
        whole = chain.length // self.layout.block_size
        blocks = [
            (i < len(own) and own[i]) or (self._cached(chain, roi.group, i) if i < whole else NULL_BLOCK)
            for i in range(roi.start // self.layout.block_size, self.layout.blocks_for(roi.end))
        ]
        return blocks if all(blocks) else None

    def _places(self, length: int) -> list[Place]:
        return [(g, i) for g in self._groups for i in self.layout.needed_blocks(g, length)]

    def _cached(self, chain: TokenChain, group: int, i: int) -> int:
        if not self._prefix_cache:
            return NULL_BLOCK
        return self.pool.find((chain.digest((i + 1) * self.layout.block_size), group))

    def _index(self, tables: Tables, group: int, i: int) -> None:
        if self._prefix_cache:
            self.pool.index(tables.blocks[group][i], (tables.chain.digest((i + 1) * self.layout.block_size), group))
