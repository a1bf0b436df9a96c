"""A stager moves many chunks between a pool on a GPU and pinned host memory, with one kernel and one copy."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from llm_engine.cache.layout import KVLayout
from llm_engine.spec.batch import ChunkSlots, KVPool

logger = logging.getLogger("clusterctl.worker")


class Stager:
    """Any thread may use a stager. Its work runs on a stream of its own, so that it does not queue behind a step."""

    def __init__(self, layout: KVLayout, slots: Tensor) -> None:
        """`slots` is the pool, [layers of a group, planes, slots, kv_heads, row_size]."""
        from llm_engine.backends.torch import kv_copy

        self.layout, self._pool, self._copy_chunks = layout, slots.view(torch.int16), kv_copy.copy_chunks
        self.row_words, self.pinned = self._pool.shape[-1], slots.is_cuda
        self._stream = torch.cuda.Stream(priority=-1) if slots.is_cuda else None
        self._lock = threading.Lock()  # With it, the GPU holds one staging buffer however many threads copy.

    def stage(self, chunks: Sequence[ChunkSlots]) -> "PinnedChunks":
        return PinnedChunks(self, chunks)

    def gather(self, host: Tensor, chunks: Sequence[ChunkSlots], first_rows: Sequence[int]) -> None:
        """Fill `host` with the chunks, and its last words with a flag for each that is not finite."""
        with self._own_stream():
            buffer = torch.empty_like(host, device=self._pool.device)
            self._launch(buffer, chunks, first_rows, buffer[-len(chunks) :].zero_())
            host.copy_(buffer, non_blocking=True)
            del buffer

    def scatter(self, host: Tensor, chunks: Sequence[ChunkSlots], first_rows: Sequence[int]) -> None:
        """Write the chunks, which start at these rows of `host`, into the pool."""
        with self._own_stream():
            self._launch(host.to(self._pool.device, non_blocking=True), chunks, first_rows, None)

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
            yield
            return
        with self._lock, torch.cuda.stream(self._stream):
            yield
            done = self._stream.record_event(torch.cuda.Event(blocking=True))
        done.synchronize()


class PinnedChunks:
    """A `StagedChunks`. Torch keeps its pinned memory, once freed, for the next batch."""

    def __init__(self, stager: Stager, chunks: Sequence[ChunkSlots]) -> None:
        self._stager, self._chunks = stager, chunks
        groups, planes, words = stager.layout.groups, stager.layout.page.planes, stager.row_words
        rows = [planes * len(groups[group].layers) * len(heads) * len(slots) for group, slots, heads in chunks]
        self._first_rows = [0, *accumulate(rows)]
        self._host = torch.empty(sum(rows) * words + len(chunks), dtype=torch.int16, pin_memory=stager.pinned)
        data = self._host.numpy().view(np.uint8).data
        self.payloads = [data[2 * words * start : 2 * words * end] for start, end in pairwise(self._first_rows)]

    def gather(self) -> list[bool]:
        self._stager.gather(self._host, self._chunks, self._first_rows)
        return (self._host.numpy()[-len(self._chunks) :] == 0).tolist()

    def scatter(self, chosen: Sequence[int]) -> None:
        if chosen:
            self._stager.scatter(self._host, [self._chunks[i] for i in chosen], [self._first_rows[i] for i in chosen])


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
    sent, received = stager.stage(chunks), stager.stage(chunks)
    try:
        for payload in sent.payloads:
            payload[:] = random.integers(0x70, size=len(payload), dtype=np.uint8).data  # These are all finite.
        sent.scatter(range(len(chunks)))
        for chunk, payload, gathered, finite in zip(
            chunks, sent.payloads, received.payloads, received.gather(), strict=True
        ):
            plain.read(*chunk, memoryview(read := bytearray(len(payload))))
            if not (finite and read == bytes(payload) == bytes(gathered)):
                raise ValueError("its bytes differ from those of the plain copy")
    finally:
        for chunk, payload in zip(chunks, sent.payloads, strict=True):
            plain.write(*chunk, memoryview(bytes(len(payload))))
