"""The manager runs a worker's KV transfers beside its steps. Blocks are pinned for as long as a copy lasts."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from kv_store.connector import Failure
from llm_engine.cache.allocator import BlockTables
from llm_engine.cache.layout import NULL_BLOCK
from llm_engine.spec.batch import Ints
from llm_engine.spec.chain import TokenChain
from node_runtime.kv_transfer.copier import STAGED_BATCH_BYTES, Copier, Traffic
from node_runtime.step_loop import StepLoop
from worker_link.messages import Transfer, TransferResult

T = TypeVar("T")

MAX_THREADS = 4
"""The copies compete with the model for cores, so further sequences share these threads."""
BATCH_BYTES = 1 << 20
"""On a CPU, small chunks share a call to the store. Large ones go singly, so that the reader can start early."""

GONE = Failure("unreadable", "the worker no longer held that KV")


class ChunkCopy(NamedTuple):
    """A transfer, with the place of its tokens in the KV pool."""

    transfer: Transfer
    blocks: list[int]  # those that the chunk's tokens fall in; a null block is skipped
    slots: Ints


class TransferThreads:
    """Threads on which one owner's slow store call delays no other. Each owner's calls run in order on one of them."""

    def __init__(self) -> None:
        # An executor starts its thread on first use.
        self._pending: dict[ThreadPoolExecutor, Counter[Hashable]] = {
            ThreadPoolExecutor(1, "kv"): Counter() for _ in range(MAX_THREADS)
        }

    def run(self, owner: Hashable, call: Callable[[], T]) -> asyncio.Future[T]:
        # The thread that the owner uses already, or else the least busy one.
        thread, pending = min(self._pending.items(), key=lambda item: (owner not in item[1], item[1].total()))
        pending[owner] += 1

        def finish(_: object) -> None:
            pending[owner] -= 1
            if not pending[owner]:
                del pending[owner]

        future = asyncio.get_running_loop().run_in_executor(thread, call)
        future.add_done_callback(finish)
        return future

    def close(self) -> None:
        for thread in self._pending:
            thread.shutdown(cancel_futures=True)


class KVTransferManager:
    """Publishes and loads, in batches on threads. Call it on the worker's event loop."""

    def __init__(self, copier: Copier, steps: StepLoop, on_gpu: bool = False) -> None:
        self._batch_bytes = STAGED_BATCH_BYTES if on_gpu else BATCH_BYTES
        self._steps, self._allocator, self._copier = steps, steps.scheduler.allocator, copier
        # Each tier and kind of traffic has its own threads, so that a slow disk delays no hand-off.
        self._threads: dict[tuple[int, Traffic], TransferThreads] = defaultdict(TransferThreads)

    def publish(
        self,
        transfers: list[Transfer],
        chain: TokenChain,
        tables: BlockTables | None,
        done: Callable[[list[TransferResult], float], None],
    ) -> None:
        """Start to copy chunks to the stores. `done` hears of every transfer exactly once, and of its batch's time."""
        clock = asyncio.get_running_loop().time
        busy_since = clock()

        def on_published(batch: list[ChunkCopy], failures: list[Failure | None]) -> None:
            nonlocal busy_since
            done(_results(batch, failures), clock() - busy_since)
            busy_since = clock()

        copies, gone = [], []
        for transfer in transfers:
            if blocks := self._allocator.locate(chain, tables, transfer.chunk.roi):
                copies.append(self.plan_copy(transfer, blocks, transfer.chunk.roi.end))
            else:
                gone.append(TransferResult(transfer, GONE))
        if gone:
            done(gone, 0.0)
        for batch in _batches(copies, self._allocator.layout.kv_heads, self._batch_bytes):
            traffic: Traffic = "publish" if batch[0].transfer.urgent else "fill"
            self._start(chain, batch, traffic, on_published)

    def load(
        self, copies: list[ChunkCopy], chain: TokenChain, done: Callable[[list[ChunkCopy], list[TransferResult]], None]
    ) -> list[asyncio.Future[list[Failure | None]]]:
        """Start to copy chunks into the pool. `done` hears of each batch, and each future stands for one."""
        return [
            self._start(chain, batch, "load", lambda batch, failures: done(batch, _results(batch, failures)))
            for batch in _batches(copies, self._allocator.layout.kv_heads, self._batch_bytes)
        ]

    def plan_copy(self, transfer: Transfer, blocks: list[int], end: int) -> ChunkCopy:
        """Map a chunk's tokens to slots of `blocks`. Tokens from `end` on, and those of null blocks, take no part."""
        size, roi = self._allocator.layout.block_size, transfer.chunk.roi
        if roi.group == self._allocator.layout.state_group:
            return ChunkCopy(transfer, blocks, np.array(blocks, np.int32))
        positions = np.arange(roi.start, roi.end, dtype=np.int32)
        homes = np.array(blocks, np.int32)[positions // size - roi.start // size]
        slots = np.where((homes != NULL_BLOCK) & (positions < end), homes * size + positions % size, np.int32(-1))
        return ChunkCopy(transfer, blocks, slots)

    def close(self) -> None:
        for threads in self._threads.values():
            threads.close()

    def _start(
        self,
        chain: TokenChain,
        batch: list[ChunkCopy],
        traffic: Traffic,
        done: Callable[[list[ChunkCopy], list[Failure | None]], None],
    ) -> asyncio.Future[list[Failure | None]]:
        """Run one batch. Never cancel the future: the pins must last as long as the thread touches the blocks."""
        tier, blocks = batch[0].transfer.tier, [block for copy in batch for block in copy.blocks]
        self._allocator.pool.retain(blocks)

        def finish(future: asyncio.Future[list[Failure | None]]) -> None:
            if not future.cancelled():
                done(batch, future.result())
            self._allocator.pool.release(reversed(blocks))
            self._steps.wake()

        slots = {copy.transfer.chunk: copy.slots for copy in batch}
        future = self._threads[tier, traffic].run(chain, partial(self._copier.copy_chunks, tier, traffic, slots))
        future.add_done_callback(finish)
        return future


def _results(batch: list[ChunkCopy], failures: list[Failure | None]) -> list[TransferResult]:
    return [TransferResult(copy.transfer, failure) for copy, failure in zip(batch, failures, strict=True)]


def _batches(copies: list[ChunkCopy], kv_heads: int, batch_bytes: int) -> Iterator[list[ChunkCopy]]:
    """Yield batches, urgent ones first. Each is for one tier, and is long enough to give every rank some work."""
    queues: dict[tuple[bool, int], list[ChunkCopy]] = defaultdict(list)
    for copy in copies:
        queues[not copy.transfer.urgent, copy.transfer.tier].append(copy)
    for _, queue in sorted(queues.items(), key=lambda item: item[0]):
        chunk = queue[0].transfer.chunk
        shards = kv_heads // len(range(*chunk.heads))
        count = max(1, batch_bytes // (chunk.payload_bytes * shards)) * shards
        for first in range(0, len(queue), count):
            yield queue[first : first + count]
