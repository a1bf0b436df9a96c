"""The manager runs a worker's KV transfers beside its steps. Blocks are pinned for as long as a copy lasts."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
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
from node_runtime.kv_transfer.pacer import Pacer
from node_runtime.step_loop import StepLoop
from worker_link.messages import Transfer, TransferResult

T = TypeVar("T")

MAX_THREADS = 4
"""The copies compete with the model for cores, so further sequences share these threads."""
CORES_PER_FILL_THREAD = 4
"""On a CPU, fills get fewer threads. Streams that started together complete their chunks in the same step."""
BATCH_BYTES, FILL_BATCH_BYTES = 1 << 20, 8 << 20
"""On a CPU, small chunks share a call to the store. Fewer do so where a reader waits, so that it can start early."""

GONE = Failure("unreadable", "the worker no longer held that KV")


class ChunkCopy(NamedTuple):
    """A transfer, with the place of its tokens in the KV pool."""

    transfer: Transfer
    blocks: list[int]  # those that the chunk's tokens fall in; a null block is skipped
    slots: Ints


class TransferThreads:
    """Threads on which one owner's slow store call delays no other. Each owner's calls run in order on one of them."""

    def __init__(self, count: int) -> None:
        # An executor starts its thread on first use.
        self._pending: dict[ThreadPoolExecutor, Counter[Hashable]] = {
            ThreadPoolExecutor(1, "kv"): Counter() for _ in range(count)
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

    def __init__(self, copier: Copier, steps: StepLoop, cores: int) -> None:
        self._on_gpu = steps.config.device == "cuda"
        self._fill_threads = MAX_THREADS if self._on_gpu else min(MAX_THREADS, math.ceil(cores / CORES_PER_FILL_THREAD))
        self._steps, self._allocator, self._copier = steps, steps.scheduler.allocator, copier
        # Each tier and kind of traffic has its own threads, so that a slow disk delays no hand-off.
        self._threads: dict[tuple[int, Traffic], TransferThreads] = {}
        self._pacer = Pacer()

    def publish(
        self,
        transfers: list[Transfer],
        chain: TokenChain,
        tables: BlockTables | None,
        done: Callable[[list[TransferResult], float], None],
        over_s: float = 0.0,
    ) -> None:
        """Start to copy chunks to the stores. `done` hears of every transfer exactly once, and of its batch's time.

        On a CPU, the batches start at intervals over `over_s`, or else at the next call.
        """
        clock = asyncio.get_running_loop().time
        busy_until = 0.0

        def start(batch: list[ChunkCopy]) -> None:
            traffic: Traffic = "publish" if batch[0].transfer.urgent else "fill"
            self._start(chain, batch, traffic, partial(on_published, clock()))

        def on_published(started_at: float, batch: list[ChunkCopy], failures: list[Failure | None]) -> None:
            nonlocal busy_until
            done(_results(batch, failures), clock() - max(started_at, busy_until))
            busy_until = clock()

        copies, gone = [], []
        for transfer in transfers:
            if blocks := self._allocator.locate(chain, tables, transfer.chunk.roi):
                copies.append(self.plan_copy(transfer, blocks, transfer.chunk.roi.end))
            else:
                gone.append(TransferResult(transfer, GONE))
        if gone:
            done(gone, 0.0)
        starts = [partial(start, batch) for batch in self._pinned_batches(copies)]
        self._pacer.spread(starts, 0.0 if self._on_gpu else over_s)

    def load(
        self, copies: list[ChunkCopy], chain: TokenChain, done: Callable[[list[ChunkCopy], list[TransferResult]], None]
    ) -> list[asyncio.Future[list[Failure | None]]]:
        """Start to copy chunks into the pool. `done` hears of each batch, and each future stands for one."""
        return [
            self._start(chain, batch, "load", lambda batch, failures: done(batch, _results(batch, failures)))
            for batch in self._pinned_batches(copies)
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
        self._pacer.flush()
        for threads in self._threads.values():
            threads.close()

    def _pinned_batches(self, copies: list[ChunkCopy]) -> list[list[ChunkCopy]]:
        """Pin the copies' blocks, and return batches, urgent ones first. Each is for one tier, and for every rank."""
        queues: dict[tuple[bool, int], list[ChunkCopy]] = defaultdict(list)
        for copy in copies:
            self._allocator.pool.retain(copy.blocks)
            queues[not copy.transfer.urgent, copy.transfer.tier].append(copy)
        batches = []
        for (is_fill, _), queue in sorted(queues.items(), key=lambda item: item[0]):
            batch_bytes = STAGED_BATCH_BYTES if self._on_gpu else FILL_BATCH_BYTES if is_fill else BATCH_BYTES
            chunk = queue[0].transfer.chunk
            shards = self._allocator.layout.kv_heads // len(range(*chunk.heads))
            count = max(1, batch_bytes // (chunk.payload_bytes * shards)) * shards
            batches += [queue[first : first + count] for first in range(0, len(queue), count)]
        return batches

    def _start(
        self,
        chain: TokenChain,
        batch: list[ChunkCopy],
        traffic: Traffic,
        done: Callable[[list[ChunkCopy], list[Failure | None]], None],
    ) -> asyncio.Future[list[Failure | None]]:
        """Run one batch, and unpin it. Never cancel the future: the pins must outlast the thread's copy."""
        tier, blocks = batch[0].transfer.tier, [block for copy in batch for block in copy.blocks]
        if (tier, traffic) not in self._threads:
            self._threads[tier, traffic] = TransferThreads(self._fill_threads if traffic == "fill" else MAX_THREADS)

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
