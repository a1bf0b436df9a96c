"""Prefaulting: the system provides the pages of a worker's KV memory a little before they are needed.

The first touch of a page can cost more than computing the KV that fills it, above all in a virtual machine. So the
pool and the store are touched a fixed distance ahead of use, whenever no worker of the host has anything else to do.
"""

import mmap
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from math import inf

import numpy as np

from kv_store.connector import StoreError
from llm_engine.backends.cpu.memory import madvise
from llm_engine.cache.pool import BlockPool
from llm_engine.parallel.cores import CoreShare

AHEAD_TOKENS = 8192
MAX_AHEAD_BYTES = 512 << 20
PIECE_BYTES = 2 << 20
HEAD_START_S = 4.0
CHECK_EVERY_S = 0.5
MADV_POPULATE_WRITE = 23  # of Linux 5.14. It changes no byte, so it may run beside a step.


@dataclass
class Region:
    """Memory that is contiguous and page-aligned, and fills from its start."""

    memory: Callable[[], np.ndarray]  # It is asked for each time, since a reference would outlive a store's end.
    used_bytes: Callable[[], int]
    end_bytes: Callable[[], float] = lambda: inf  # What lies beyond may have been given back.
    touched_bytes: int = 0


def regions_of(kv: object, blocks: BlockPool, connectors: Iterable[object]) -> list[Region]:
    """List the regions of the KV pool, whose blocks are handed out in order, and of the stores that expose any."""
    regions = []
    if hasattr(kv, "memory"):
        block_bytes = kv.memory().nbytes // (blocks.capacity + 1)
        used, end = (lambda: blocks.filled * block_bytes), (lambda: blocks.first_unused * block_bytes)
        regions.append(Region(kv.memory, used, end))
    for connector in connectors:
        if hasattr(connector, "memory") and hasattr(connector, "used_bytes"):
            regions.append(Region(connector.memory, connector.used_bytes))
    return regions


class Prefaulter:
    """A thread that touches the regions ahead of their use. It pauses while any worker of the host is busy."""

    def __init__(self, regions: list[Region], token_bytes: int, cores: CoreShare, progress: Callable[[], int]) -> None:
        """`progress` returns a count that changes with each of the worker's steps."""
        self._regions, self._cores, self._progress = regions, cores, progress
        self._ahead_bytes = min(AHEAD_TOKENS * token_bytes, MAX_AHEAD_BYTES)
        self._caught_up = threading.Event()
        self._closed = threading.Event()

    def start(self, head_start: bool = True) -> None:
        """Start the thread, and wait for its head start unless other workers are serving.

        Without one, it first leaves the cores to the request that waits for this worker.
        """
        delay_s = 0.0 if head_start else CHECK_EVERY_S
        threading.Thread(target=self._run, args=(delay_s,), name="prefault", daemon=True).start()
        deadline = time.monotonic() + HEAD_START_S
        while head_start and not (self._caught_up.wait(0.02) or self._cores.any_busy) and time.monotonic() < deadline:
            pass

    def close(self) -> None:
        self._closed.set()

    def _run(self, delay_s: float) -> None:
        self._closed.wait(delay_s)
        done_at = None  # the progress at which all regions were far enough ahead
        while self._regions and not self._closed.is_set():
            if (progress := self._progress()) != done_at and not self._cores.any_busy:
                for region in self._regions:
                    with suppress(StoreError):
                        self._advance(region)
                done_at = None if self._cores.any_busy else progress
                self._caught_up.set()
            self._closed.wait(CHECK_EVERY_S)
        self._caught_up.set()

    def _advance(self, region: Region) -> None:
        """Touch the region until it is far enough ahead of its use, or a worker becomes busy."""
        memory = region.memory()
        size_bytes = memory.nbytes // mmap.PAGESIZE * mmap.PAGESIZE
        goal_bytes = min(size_bytes, region.used_bytes() + self._ahead_bytes)
        while region.touched_bytes < min(goal_bytes, region.end_bytes()) and not self._cores.any_busy:
            piece_bytes = min(PIECE_BYTES, size_bytes - region.touched_bytes)
            if madvise(memory.ctypes.data + region.touched_bytes, piece_bytes, MADV_POPULATE_WRITE):
                return  # The pages then come on first use.
            region.touched_bytes += piece_bytes
