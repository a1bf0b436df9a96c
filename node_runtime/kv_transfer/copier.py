"""A copier moves chunks between a KV pool and the stores. It blocks, so it runs on a transfer thread."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, Protocol

import numpy as np

from kv_store.buffer import KVBuffer
from kv_store.connector import Failure
from kv_store.keys import Chunk
from llm_engine.spec.batch import STAGING_BYTES, ChunkSlots, Ints, KVPool, StagedChunks, StagingKVPool

logger = logging.getLogger("clusterctl.worker")

# One core copies and checksums far more slowly than a GPU's link carries, so several share a staged batch.
STORE_THREADS = 8
THREAD_BYTES = 4 << 20  # A thread is worth waking for this much.

Traffic = Literal["load", "publish", "fill"]  # a fill is a publish that no request waits for


class Copier(Protocol):
    """A copier serves a whole worker: it is a `KVCopier`, or the leader of a TP group, which has one on each rank."""

    def copy_chunks(self, tier: int, traffic: Traffic, slots: dict[Chunk, Ints]) -> list[Failure | None]:
        """Copy each chunk to or from its slots of the pool, and block until all have arrived or failed."""


class _StoreThreads(threading.local):
    """Each transfer thread has helpers of its own, so that a slow store holds up no other thread's copies."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(STORE_THREADS, "kv-store")

    def spread(self, chunks: list[Chunk], call: Callable[[list[Chunk]], list[Failure | None]]) -> list[Failure | None]:
        """Divide the chunks among the threads, and return the results of `call` in the order of the chunks."""
        threads = min(STORE_THREADS, sum(chunk.payload_bytes for chunk in chunks) // THREAD_BYTES)
        if threads < 2:
            return call(chunks)
        count = -(-len(chunks) // threads)
        shares = [chunks[first : first + count] for first in range(0, len(chunks), count)]
        return [failure for failures in self._executor.map(call, shares) for failure in failures]


class KVCopier:
    """A copier of chunks to and from the KV pool of its own process."""

    def __init__(self, buffers: Sequence[KVBuffer], kv: KVPool, first_head: int = 0) -> None:
        """`first_head` is the number, in the whole model, of the pool's first KV head."""
        self._buffers, self._kv, self._first_head = buffers, kv, first_head
        self._stage = kv.stage if isinstance(kv, StagingKVPool) else None
        self._threads = _StoreThreads()

    def copy_chunks(self, tier: int, traffic: Traffic, slots: dict[Chunk, Ints]) -> list[Failure | None]:
        """Return each chunk's failure, or None where it has been copied."""
        buffer, first = self._buffers[tier], self._first_head
        places = {
            c: ChunkSlots(c.roi.group, s, range(c.heads[0] - first, c.heads[1] - first)) for c, s in slots.items()
        }
        if not self._stage:
            return self._copy_singly(buffer, traffic, places)
        chunks, failures = list(places), []
        count = max(1, STAGING_BYTES // max((chunk.payload_bytes for chunk in chunks), default=1))
        for start in range(0, len(chunks), count):
            batch = {chunk: places[chunk] for chunk in chunks[start : start + count]}
            try:
                if (staged := self._stage(list(batch.values()))) is None:
                    failures += self._copy_singly(buffer, traffic, batch)
                else:
                    failures += (self._load if traffic == "load" else self._publish)(buffer, list(batch), staged)
            except Exception as error:
                logger.exception("could not copy KV between the GPU and the host")
                cause = f"the copy to or from the GPU raised {type(error).__name__}"
                failures += [Failure("unreadable", cause)] * len(batch)
        return failures

    def _copy_singly(self, buffer: KVBuffer, traffic: Traffic, places: dict[Chunk, ChunkSlots]) -> list[Failure | None]:
        """Copy each chunk straight between the pool and the store's memory."""
        if traffic == "load":
            return buffer.get(list(places), lambda chunk, data: self._kv.write(*places[chunk], data))
        return buffer.put(list(places), lambda chunk, out: self._kv.read(*places[chunk], out))

    def _publish(self, buffer: KVBuffer, chunks: list[Chunk], staged: StagedChunks) -> list[Failure | None]:
        payloads = {c: data for c, data, finite in zip(chunks, staged.payloads, staged.gather(), strict=True) if finite}

        def fill(chunk: Chunk, out: memoryview) -> bool:
            if chunk in payloads:
                _copy(payloads[chunk], out)
            return chunk in payloads

        return self._threads.spread(chunks, lambda share: buffer.put(share, fill))

    def _load(self, buffer: KVBuffer, chunks: list[Chunk], staged: StagedChunks) -> list[Failure | None]:
        payloads = dict(zip(chunks, staged.payloads, strict=True))
        failures = self._threads.spread(
            chunks, lambda share: buffer.get(share, lambda chunk, data: _copy(data, payloads[chunk]))
        )
        staged.scatter([index for index, failure in enumerate(failures) if not failure])
        return failures


def _copy(source: memoryview, target: memoryview) -> None:
    np.frombuffer(target, np.uint8)[:] = np.frombuffer(source, np.uint8)  # Unlike a memoryview, numpy frees the GIL.
