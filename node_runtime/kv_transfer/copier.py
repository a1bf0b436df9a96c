"""A copier moves chunks between a KV pool and the stores. It blocks, so it runs on a transfer thread."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Literal, Protocol

import numpy as np

from kv_store.buffer import KVBuffer
from kv_store.connector import Failure
from kv_store.keys import Chunk
from llm_engine.spec.batch import STAGING_BUFFER_BYTES, ChunkSlots, Ints, KVPool, StagedChunks, StagingKVPool

logger = logging.getLogger("clusterctl.worker")

# One core copies and checksums far more slowly than a GPU's link carries, so several stage side by side.
STORE_THREADS = 8
THREAD_BYTES = 4 << 20  # A thread is worth waking for this much.
STAGED_BATCH_BYTES = STORE_THREADS * STAGING_BUFFER_BYTES  # A call of this size fills a buffer for each of them.

Traffic = Literal["load", "publish", "fill"]  # a fill is a publish that no request waits for


class Copier(Protocol):
    """A copier serves a whole worker: it is a `KVCopier`, or the leader of a TP group, which has one on each rank."""

    def copy_chunks(self, tier: int, traffic: Traffic, slots: dict[Chunk, Ints]) -> list[Failure | None]:
        """Copy each chunk to or from its slots of the pool, and block until all have arrived or failed."""


class _StoreThreads(threading.local):
    """Each transfer thread has helpers of its own, so that a slow store holds up no other thread's copies."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(STORE_THREADS, "kv-store")


class KVCopier:
    """A copier of chunks to and from the KV pool of its own process."""

    def __init__(self, buffers: Sequence[KVBuffer], kv: KVPool, first_head: int = 0) -> None:
        """`first_head` is the number, in the whole model, of the pool's first KV head."""
        self._buffers, self._kv, self._first_head = buffers, kv, first_head
        self._staging = kv if isinstance(kv, StagingKVPool) and kv.staging_buffers else None
        # Each store may hold only its share of the pinned buffers, so a slow one leaves the others theirs.
        share = max(1, self._staging.staging_buffers // len(buffers)) if self._staging and buffers else 1
        self._shares = [threading.Semaphore(share) for _ in buffers]
        self._threads = _StoreThreads()

    def copy_chunks(self, tier: int, traffic: Traffic, slots: dict[Chunk, Ints]) -> list[Failure | None]:
        """Return each chunk's failure, or None where it has been copied."""
        first = self._first_head
        places = {
            c: ChunkSlots(c.roi.group, s, range(c.heads[0] - first, c.heads[1] - first)) for c, s in slots.items()
        }
        if not self._staging:
            return self._copy_singly(self._buffers[tier], traffic, places)
        items = list(places.items())
        chunk_bytes = max((chunk.payload_bytes for chunk in places), default=1)
        equal_share = max(-(-len(items) // STORE_THREADS), THREAD_BYTES // chunk_bytes)
        count = max(1, min(equal_share, STAGING_BUFFER_BYTES // chunk_bytes))
        batches = [dict(items[start : start + count]) for start in range(0, len(items), count)]
        spread = self._threads.executor.map if len(batches) > 1 else map
        copy = partial(self._copy_staged, self._staging, tier, traffic)
        return [failure for failures in spread(copy, batches) for failure in failures]

    def _copy_staged(
        self, kv: StagingKVPool, tier: int, traffic: Traffic, places: dict[Chunk, ChunkSlots]
    ) -> list[Failure | None]:
        """Copy chunks by way of one pinned buffer, if the pool can."""
        buffer = self._buffers[tier]
        try:
            with self._shares[tier]:
                if (staged := kv.stage(list(places.values()))) is None:
                    return self._copy_singly(buffer, traffic, places)
                with closing(staged):
                    return (_load if traffic == "load" else _publish)(buffer, list(places), staged)
        except Exception as error:
            logger.exception("could not copy KV between the GPU and the host")
            return [Failure("unreadable", f"the copy to or from the GPU raised {type(error).__name__}")] * len(places)

    def _copy_singly(self, buffer: KVBuffer, traffic: Traffic, places: dict[Chunk, ChunkSlots]) -> list[Failure | None]:
        """Copy each chunk straight between the pool and the store's memory."""
        if traffic == "load":
            return buffer.get(list(places), lambda chunk, data: self._kv.write(*places[chunk], data))
        return buffer.put(list(places), lambda chunk, out: self._kv.read(*places[chunk], out))


def _publish(buffer: KVBuffer, chunks: list[Chunk], staged: StagedChunks) -> list[Failure | None]:
    payloads = {c: data for c, data, finite in zip(chunks, staged.payloads, staged.gather(), strict=True) if finite}

    def fill(chunk: Chunk, out: memoryview) -> bool:
        if chunk in payloads:
            _copy(payloads[chunk], out)
        return chunk in payloads

    return buffer.put(chunks, fill)


def _load(buffer: KVBuffer, chunks: list[Chunk], staged: StagedChunks) -> list[Failure | None]:
    payloads = dict(zip(chunks, staged.payloads, strict=True))
    failures = buffer.get(chunks, lambda chunk, data: _copy(data, payloads[chunk]))
    staged.scatter([index for index, failure in enumerate(failures) if not failure])
    return failures


def _copy(source: memoryview, target: memoryview) -> None:
    np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)  # Unlike a memoryview, numpy frees the GIL.
