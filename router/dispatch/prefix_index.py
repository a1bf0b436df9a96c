"""The prefix index tells which workers cache which prefixes, as they last reported. A stale entry costs only time."""

from collections.abc import Iterable

from llm_engine.spec.chain import TokenChain, short_digest


class PrefixIndex:
    """A map from a block's digest to its holders, one bit for each worker. It has no entry for other blocks."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._holders: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def update(self, bit: int, cached: Iterable[int], evicted: Iterable[int]) -> None:
        """Apply a worker's report of the blocks that it has cached and evicted."""
        for digest in cached:
            self._holders[digest] = self._holders.get(digest, 0) | bit
        for digest in evicted:
            if others := self._holders.pop(digest, 0) & ~bit:
                self._holders[digest] = others

    def forget(self, bit: int) -> None:
        """Drop all the entries of a worker that is gone."""
        self.update(bit, (), [digest for digest, holders in self._holders.items() if holders & bit])

    def match(self, chain: TokenChain, length: int) -> dict[int, int]:
        """Return how many of the first `length` tokens each worker caches, by its bit, if it caches any."""
        lengths: dict[int, int] = {}
        holders, matched = 0, 0
        while matched + self._block_size <= length:
            found = self._holders.get(short_digest(chain.digest(matched + self._block_size)), 0)
            still = found & holders if matched else found
            if not still:
                break
            _assign(lengths, holders & ~still, matched)
            holders, matched = still, matched + self._block_size
        _assign(lengths, holders, matched)
        return lengths


def _assign(lengths: dict[int, int], bits: int, length: int) -> None:
    """Give `length` to each worker whose bit is set in `bits`."""
    while bits:
        lowest = bits & -bits
        lengths[lowest] = length
        bits ^= lowest
