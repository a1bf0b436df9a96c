"""A stager moves many chunks between a pool on a GPU and pinned host memory, with one kernel and one copy."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate, pairwise
from queue import LifoQueue

import numpy as np
import torch
from torch import Tensor

from llm_engine.cache.layout import KVLayout
from llm_engine.cache.spec import CHUNK_TOKENS
from llm_engine.spec.batch import STAGING_BUFFER_BYTES, STAGING_BYTES, ChunkSlots, KVPool

logger = logging.getLogger("clusterctl.worker")


class Stager:
    """Any thread may use a stager. Its work runs on a stream of its own, so that it does not queue behind a step."""

    def __init__(self, layout: KVLayout, slots: Tensor) -> None:
        """`slots` is the pool, [layers of a group, planes, slots, kv_heads, row_size]."""
        from llm_engine.backends.torch import kv_copy

        self.layout, self._pool, self._copy_chunks = layout, slots.view(torch.int16), kv_copy.copy_chunks
        layers, planes, _, heads, self.row_words = self._pool.shape
        words = max(STAGING_BUFFER_BYTES // 2, layers * planes * heads * CHUNK_TOKENS * self.row_words)
        self.buffer_count = STAGING_BYTES // (2 * words)
        if not self.buffer_count:
            raise ValueError(f"a chunk takes {2 * words:,} bytes, which is more than is pinned")
        pinned = torch.empty(STAGING_BYTES // 2, dtype=torch.int16, pin_memory=slots.is_cuda)
        self.free_buffers: LifoQueue[Tensor] = LifoQueue()
        for buffer in pinned.split(words)[: self.buffer_count]:
            self.free_buffers.put(buffer)
        self._device_buffer = self._pool.new_empty(words)  # All threads share it, in the order of the stream.
        self._stream = torch.cuda.Stream(priority=-1) if slots.is_cuda else None
        self._lock = threading.Lock()

    def stage(self, chunks: Sequence[ChunkSlots]) -> "PinnedChunks":
        return PinnedChunks(self, chunks)

    def gather(self, host: Tensor, chunks: Sequence[ChunkSlots], first_rows: Sequence[int]) -> list[bool]:
        """Fill `host` with the chunks, and say of each whether it is finite."""
        buffer = self._device_buffer[: len(host)]
        with self._own_stream():
            not_finite = buffer.new_zeros(len(chunks))
            self._launch(buffer, chunks, first_rows, not_finite)
            host.copy_(buffer, non_blocking=True)
            not_finite = not_finite.to("cpu", non_blocking=True)
        return [not flag for flag in not_finite.tolist()]

    def scatter(self, host: Tensor, chunks: Sequence[ChunkSlots], first_rows: Sequence[int]) -> None:
        """Write the chunks, which start at these rows of `host`, into the pool."""
        buffer = self._device_buffer[: len(host)]
        with self._own_stream():
            self._launch(buffer.copy_(host, non_blocking=True), chunks, first_rows, None)

    def _launch(
        self, buffer: Tensor, chunks: Sequence[ChunkSlots], first_rows: Sequence[int], not_finite: Tensor | None
    ) -> None:
        counts = [len(chunk.slots) for chunk in chunks]
        table = np.array(
            [
                (row, first_slot, len(slots), len(self.layout.groups[group].layers), heads.start, len(heads))
                for (group, slots, heads), row, first_slot in zip(
                    chunks, first_rows, accumulate([0, *counts]), strict=False
                )
            ]
        )
        indexes = torch.from_numpy(np.concatenate([table.ravel(), *(chunk.slots for chunk in chunks)], dtype=np.int64))
        indexes = indexes.to(self._pool.device, non_blocking=True)
        described, slots = indexes[: table.size].view(table.shape), indexes[table.size :]
        self._copy_chunks(self._pool, buffer, described, slots, max(counts), not_finite, self.layout.kv_dtype)

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Queue work on the stager's stream, and wait for it on leaving."""
        if self._stream is None:
            with self._lock:
                yield
            return
        done = torch.cuda.Event(blocking=True)
        try:
            with self._lock, torch.cuda.stream(self._stream):
                try:
                    yield
                finally:
                    done.record()
        finally:
            done.synchronize()  # Even after a failure, no copy may outlast the use of its buffer.


class PinnedChunks:
    """A `StagedChunks` in one of a stager's buffers."""

    def __init__(self, stager: Stager, chunks: Sequence[ChunkSlots]) -> None:
        self._stager, self._chunks = stager, chunks
        groups, planes, words = stager.layout.groups, stager.layout.page.planes, stager.row_words
        rows = [planes * len(groups[group].layers) * len(heads) * len(slots) for group, slots, heads in chunks]
        self._first_rows = [0, *accumulate(rows)]
        self._buffer = stager.free_buffers.get()
        if sum(rows) * words > len(self._buffer):
            self.close()
            raise ValueError("the chunks do not fit in a staging buffer")
        self._host = self._buffer[: sum(rows) * words]
        data = self._host.numpy().view(np.uint8).data
        self.payloads = [data[2 * words * start : 2 * words * end] for start, end in pairwise(self._first_rows)]

    def gather(self) -> list[bool]:
        return self._stager.gather(self._host, self._chunks, self._first_rows)

    def scatter(self, chosen: Sequence[int]) -> None:
        if chosen:
            self._stager.scatter(self._host, [self._chunks[i] for i in chosen], [self._first_rows[i] for i in chosen])

    def close(self) -> None:
        self._stager.free_buffers.put(self._buffer)


def open_staging(layout: KVLayout, slots: Tensor, plain: KVPool) -> Stager | None:
    """Return a stager for the pool's tensor, or None with a warning if it does not move the bytes that `plain` does."""
    try:
        stager = Stager(layout, slots)
        _check(stager, plain)
    except Exception as error:
        logger.warning("KV is copied chunk by chunk, which is slow, since the copy kernel failed its check: %r", error)
        return None
    return stager


def _check(stager: Stager, plain: KVPool) -> None:
    """Send random bytes through the null block, which no sequence uses, and leave it zeroed."""
    layout, random = stager.layout, np.random.default_rng(0)
    slots = random.permutation(layout.block_size).astype(np.int32)
    chunks = [ChunkSlots(0, part, range(layout.kv_heads)) for part in np.split(slots, [5])]
    sent: dict[int, bytes] = {}
    try:
        with closing(stager.stage(chunks)) as staged:
            for index, payload in enumerate(staged.payloads):
                payload[:] = sent[index] = random.integers(0x70, size=len(payload), dtype=np.uint8).tobytes()  # finite
            staged.scatter(list(sent))
        # In the other order, the bytes that the buffers still hold cannot pass for the gathered ones.
        with closing(stager.stage(chunks[::-1])) as staged:
            for index, gathered, finite in zip(reversed(sent), staged.payloads, staged.gather(), strict=True):
                plain.read(*chunks[index], memoryview(read := bytearray(len(gathered))))
                if not (finite and read == sent[index] == bytes(gathered)):
                    raise ValueError("its bytes differ from those of the plain copy")
    finally:
        for index, data in sent.items():
            plain.write(*chunks[index], memoryview(bytes(len(data))))
