"""A chain of hashes names every prefix of a sequence, both for the prefix cache and for the keys of a store."""

import struct
from collections.abc import Sequence
from hashlib import sha256

LINK_TOKENS = 16
"""One link covers this many tokens. Every block size and the chunk size are multiples of it."""


class TokenChain:
    """A chain gives the digest of any prefix of `token_ids`, to which its owner may go on appending."""

    def __init__(self, token_ids: Sequence[int], salt: str = "", adapter: str = "") -> None:
        self._token_ids = token_ids
        # The two seeds begin differently, so that no salt can make the base model's KV pass for an adapter's.
        seed = f"clusterctl adapter chain 1:{adapter}:{salt}" if adapter else f"clusterctl chain 1:{salt}"
        self._links = [sha256(seed.encode()).digest()]

    @property
    def length(self) -> int:
        return len(self._token_ids)

    def fork(self, token_ids: Sequence[int]) -> "TokenChain":
        """Return the chain of a sequence that begins with this one's tokens, reusing the digests so far."""
        fork = TokenChain(token_ids)
        fork._links = self._links.copy()
        return fork

    def digest(self, end: int) -> bytes:
        """Return the digest of the cache salt, the adapter and the first `end` tokens."""
        links, rest = divmod(end, LINK_TOKENS)
        while len(self._links) <= links:
            self._links.append(self._extend(len(self._links) - 1, LINK_TOKENS))
        return self._extend(links, rest) if rest else self._links[links]

    def _extend(self, link: int, count: int) -> bytes:
        """Hash the next `count` tokens onto the digest of `link` whole links."""
        start = link * LINK_TOKENS
        return sha256(self._links[link] + struct.pack(f"<{count}I", *self._token_ids[start : start + count])).digest()


def short_digest(digest: bytes) -> int:
    """Shorten a digest to what routing needs, where a collision costs only time."""
    return int.from_bytes(digest[:7], "little")
