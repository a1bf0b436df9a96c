"""The block pool keeps the reference counts of a worker's KV blocks, the prefix cache's index, and its LRU order."""

from collections import OrderedDict
from collections.abc import Iterable

from llm_engine.cache.layout import NULL_BLOCK

BlockKey = tuple[bytes, int]  # the chain's digest at the block's end, and its group


class BlockPool:
    """A block is held (it has references), evictable (it has none, but is indexed), blank, or out of use.

    Every method ignores the null block.
    """

    def __init__(self, num_blocks: int) -> None:
        self.size = num_blocks  # the blocks in use, which may exceed `limit` until enough of them are released
        self.limit = self.capacity = num_blocks
        self.first_unused = num_blocks + 1  # Every block before it is in use.
        self._unused: list[int] = []
        self._references = [0] * (num_blocks + 1)
        self._blank = list(range(num_blocks, NULL_BLOCK, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._blocks: dict[BlockKey, int] = {}
        self._keys: dict[int, BlockKey] = {}
        self._changes: dict[BlockKey, bool] = {}

    @property
    def free(self) -> int:
        """Return how many blocks can be allocated, counting those that would be evicted."""
        return len(self._blank) + len(self._evictable)

    @property
    def held(self) -> int:
        return self.size - self.free

    @property
    def filled(self) -> int:
        """Return how many blocks are not blank. A block that was never used is taken only when no other is blank."""
        return self.size - len(self._blank)

    def is_held(self, block: int) -> bool:
        return self._references[block] > 0

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def find(self, key: BlockKey) -> int:
        """Return the block with this content, or the null block."""
        return self._blocks.get(key, NULL_BLOCK)

    def allocate(self) -> int:
        """Take a block. Blank ones go first, so that no prefix is evicted while there is another choice."""
        block = self._blank.pop() if self._blank else self._evict()
        self._references[block] = 1
        return block

    def retain(self, blocks: Iterable[int]) -> None:
        """Add a reference to each block, which protects it from eviction."""
        references = self._references
        for block in filter(None, blocks):
            if not references[block]:
                self._evictable.pop(block, None)
            references[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """Drop a reference to each block. Of those that this frees, the first given is the first evicted."""
        references = self._references
        for block in filter(None, blocks):
            references[block] -= 1
            if not references[block]:
                if block in self._keys:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)
        if self.size > self.limit:
            self._take_out_of_use()

    def resize(self, limit: int) -> None:
        """Use only `limit` blocks. Blank ones go first, then evictable ones, and held ones as they are released."""
        assert limit <= self.capacity
        self.limit = limit
        self._unused.sort()
        num_restored = max(0, limit - self.size)
        self._blank = sorted(self._blank + self._unused[:num_restored], reverse=True)
        del self._unused[:num_restored]
        self.size += num_restored
        self.first_unused = min(self._unused, default=self.capacity + 1)
        self._take_out_of_use()

    def unused_runs(self) -> list[range]:
        """List the runs of neighbouring blocks that are out of use, whose memory may be given back."""
        runs: list[range] = []
        for block in sorted(self._unused):
            start = runs.pop().start if runs and runs[-1].stop == block else block
            runs.append(range(start, block + 1))
        return runs

    def index(self, block: int, key: BlockKey) -> None:
        """Offer a full block for reuse. Of two blocks with one content, the first stays."""
        if key not in self._blocks:
            self._blocks[key], self._keys[block] = block, key
            self._note(key, indexed=True)

    def clear_index(self) -> None:
        """Empty the prefix cache. Held blocks stay with their holders."""
        for block in list(self._keys):
            self._unindex(block)
        self._blank.extend(self._evictable)
        self._evictable.clear()

    def take_changes(self) -> dict[BlockKey, bool]:
        """Return the keys that entered (True) or left (False) the index since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def report_whole_index(self) -> None:
        """Make the next changes the whole index, for a listener that knows none of it."""
        self._changes = dict.fromkeys(self._blocks, True)

    def _take_out_of_use(self) -> None:
        """Shrink towards the limit. The highest blank blocks go, since they are the likeliest never to be touched."""
        surplus = min(self.size - self.limit, self.free)
        leaving = self._blank[:surplus]
        del self._blank[:surplus]
        while len(leaving) < surplus:
            leaving.append(self._evict())
        self._unused += leaving
        self.size -= surplus
        self.first_unused = min([self.first_unused, *leaving])

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        self._unindex(block)
        return block

    def _unindex(self, block: int) -> None:
        key = self._keys.pop(block)
        del self._blocks[key]
        self._note(key, indexed=False)

    def _note(self, key: BlockKey, indexed: bool) -> None:
        # Opposite changes cancel, which bounds the record even if nobody takes it.
        if self._changes.pop(key, None) is None:
            self._changes[key] = indexed
