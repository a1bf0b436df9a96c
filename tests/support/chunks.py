"""Numbered chunks with known payloads, for tests of a store without a model."""

import random
from hashlib import sha256

from kv_store.keys import Chunk
from llm_engine.cache.layout import Roi


def make_chunks(numbers, payload_bytes=1000):
    return [Chunk(sha256(b"%d" % n).digest(), Roi(0, 0, 64), (0, 1), payload_bytes) for n in numbers]


def payload(chunk):
    return (random.Random(chunk.key).randbytes(251) * (chunk.payload_bytes // 251 + 1))[: chunk.payload_bytes]


def fill(chunk, view):
    view[:] = payload(chunk)
    return True


def kinds(failures):
    return [failure and failure.kind for failure in failures]


def put(buffer, chunks):
    """The kind of each chunk's failure, or None."""
    return kinds(buffer.put(chunks, fill))


def get(buffer, chunks):
    """As `put`. Whatever loads must be the chunk's own payload."""
    seen = {}
    failures = buffer.get(chunks, lambda chunk, view: seen.update({chunk: bytes(view)}))
    for chunk, failure in zip(chunks, failures, strict=True):
        assert failure or seen[chunk] == payload(chunk)
    return kinds(failures)
