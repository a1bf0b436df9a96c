"""The hash chain that names every prefix of a sequence, for the prefix index and the store alike."""

import struct
from collections.abc import Sequence
from hashlib import sha256

LINK_TOKENS = 16
"""Tokens in one link. Every block size and the chunk size are multiples of it."""


class TokenChain:
    """The digests of the prefixes of `token_ids`, which its owner may go on appending to."""

    def __init__(self, token_ids: Sequence[int], salt: str = "") -> None:
        self._token_ids = token_ids
        self._links = [sha256(b"clusterctl chain 1:" + salt.encode()).digest()]

    @property
    def length(self) -> int:
        return len(self._token_ids)

    def fork(self, token_ids: Sequence[int]) -> "TokenChain":
        """The chain of a sequence that goes on from this one's tokens."""
        fork = TokenChain(token_ids)
        fork._links = self._links.copy()
        return fork

    def digest(self, end: int) -> bytes:
        """Names the salt and the first `end` tokens."""
        links, rest = divmod(end, LINK_TOKENS)
        while len(self._links) <= links:
            self._links.append(self._extend(len(self._links) - 1, LINK_TOKENS))
        return self._extend(links, rest) if rest else self._links[links]

    def _extend(self, link: int, count: int) -> bytes:
        start = link * LINK_TOKENS
        return sha256(self._links[link] + struct.pack(f"<{count}I", *self._token_ids[start : start + count])).digest()


def short_digest(digest: bytes) -> int:
    """Enough of a digest for routing, where a collision costs only time."""
    return int.from_bytes(digest[:7], "little")
