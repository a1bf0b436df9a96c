"""Which workers have which prefixes, as they last reported. A stale entry costs only time."""

from collections.abc import Iterable

from llm_engine.spec.chain import TokenChain, short_digest


class PrefixIndex:
    """Each worker is one bit. There is at most one entry for each block of the workers' pools."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._holders: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._holders)

    def update(self, bit: int, cached: Iterable[int], evicted: Iterable[int]) -> None:
        for digest in cached:
            self._holders[digest] = self._holders.get(digest, 0) | bit
        for digest in evicted:
            if others := self._holders.pop(digest, 0) & ~bit:
                self._holders[digest] = others

    def forget(self, bit: int) -> None:
        self.update(bit, (), [digest for digest, holders in self._holders.items() if holders & bit])

    def match(self, chain: TokenChain, length: int) -> dict[int, int]:
        """For the bit of each worker that has some prefix of the first `length` tokens: how long it is."""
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
    while bits:
        lowest = bits & -bits
        lengths[lowest] = length
        bits ^= lowest
