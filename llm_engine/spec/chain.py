"""A chain of hashes names every prefix of a sequence, both for the prefix cache and for the keys of a store."""

import struct
from collections.abc import Sequence
from hashlib import sha256

from llm_engine.spec.images import PromptImage

LINK_TOKENS = 16
"""One link covers this many tokens. Every block size and the chunk size are multiples of it."""


class TokenChain:
    """A chain gives the digest of any prefix of `token_ids`, to which its owner may go on appending.

    A `tenant` has digests of its own after the first `shared_tokens`, which are whole links. All images have the same
    tokens, so the digest of each enters the chain with its first one.
    """

    def __init__(
        self,
        token_ids: Sequence[int],
        salt: str = "",
        adapter: str = "",
        tenant: str = "",
        shared_tokens: int = 0,
        images: Sequence[PromptImage] = (),
    ) -> None:
        self._token_ids, self._tenant, self._shared_tokens = token_ids, tenant, shared_tokens
        self._images = images
        # The two seeds begin differently, so that no salt can make the base model's KV pass for an adapter's.
        seed = f"clusterctl adapter chain 1:{adapter}:{salt}" if adapter else f"clusterctl chain 1:{salt}"
        self._links = [sha256(seed.encode()).digest()]

    @property
    def length(self) -> int:
        return len(self._token_ids)

    @property
    def scope(self) -> bytes:
        """The digest of the cache salt, the adapter and the tenant, whatever the tokens are."""
        return self._with_tenant(self._links[0])

    def fork(self, token_ids: Sequence[int]) -> "TokenChain":
        """Return the chain of a sequence that begins with this one's tokens, reusing the digests so far."""
        fork = TokenChain(token_ids, tenant=self._tenant, shared_tokens=self._shared_tokens, images=self._images)
        fork._links = self._links.copy()
        return fork

    def digest(self, end: int) -> bytes:
        """Return the digest of the cache salt, the adapter, the first `end` tokens and their images, and any tenant."""
        links, rest = divmod(end, LINK_TOKENS)
        while len(self._links) <= links:
            self._links.append(self._extend(len(self._links) - 1, LINK_TOKENS))
        return self._extend(links, rest) if rest else self._links[links]

    def _extend(self, link: int, count: int) -> bytes:
        """Hash the next `count` tokens onto the digest of `link` whole links."""
        start = link * LINK_TOKENS
        before = self._with_tenant(self._links[link]) if start == self._shared_tokens else self._links[link]
        for image in self._images:
            if start <= image.start < start + count:
                before = sha256(
                    b"clusterctl image 1:" + before + struct.pack("<I", image.start) + image.digest
                ).digest()
        return sha256(before + struct.pack(f"<{count}I", *self._token_ids[start : start + count])).digest()

    def _with_tenant(self, digest: bytes) -> bytes:
        # This begins unlike a seed or a link, so that no salt and no tokens can pass for a tenant.
        return sha256(b"clusterctl tenant 1:" + digest + self._tenant.encode()).digest() if self._tenant else digest


def short_digest(digest: bytes) -> int:
    """Shorten a digest to what routing needs, where a collision costs only time."""
    return int.from_bytes(digest[:7], "little")
