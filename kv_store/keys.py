"""The key under which a chunk is stored."""

import struct
from hashlib import sha256
from typing import NamedTuple

from llm_engine.cache.layout import KVLayout, Roi
from llm_engine.spec.chain import TokenChain
from llm_engine.spec.images import PromptImage, Vision
from llm_engine.spec.request import EngineRequest


class Chunk(NamedTuple):
    """One value in a store: a region of one sequence's KV, for one rank's heads, or the embeddings of an image."""

    key: bytes
    roi: Roi
    heads: tuple[int, int]  # the rank's first KV head, and one past its last
    payload_bytes: int


def chunk_key(fingerprint: str, chain_digest: bytes, roi: Roi, heads: tuple[int, int]) -> bytes:
    """Return the key. `chain_digest` covers the cache salt, any adapter and tenant, and all tokens to `roi`'s end."""
    return sha256(struct.pack("<5I", *roi, *heads) + chain_digest + fingerprint.encode()).digest()


def name_chunks(fingerprint: str, layout: KVLayout, chain: TokenChain, roi: Roi, shards: int = 1) -> list[Chunk]:
    """Return the chunks that together hold `roi`, when the cluster splits its KV heads into `shards` ranks."""
    heads_per_rank = layout.kv_heads // shards
    payload_bytes = layout.roi_bytes(roi, heads_per_rank)
    digest = chain.digest(roi.end)
    head_ranges = [(first, first + heads_per_rank) for first in range(0, layout.kv_heads, heads_per_rank)]
    return [Chunk(chunk_key(fingerprint, digest, roi, heads), roi, heads, payload_bytes) for heads in head_ranges]


def image_chunk(vision: Vision, request: EngineRequest, image: PromptImage) -> Chunk:
    """Return the chunk of an image's embeddings. Like KV, it belongs to one tenant and one cache salt."""
    scope = TokenChain((), request.cache_salt, tenant=request.cache_tenant).scope
    key = sha256(b"clusterctl embeddings 1:" + scope + image.digest).digest()
    return Chunk(key, Roi(0, 0, 0), (0, 0), vision.embedding_bytes(image))
