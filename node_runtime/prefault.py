"""This module has the system provide a worker's KV memory before it is needed.

The first touch of a page can cost more than computing the KV that fills it, above all in a virtual machine. So the
pool and the store are touched ahead of use, whenever no worker of the host has anything else to do.
"""

import ctypes
import mmap
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Protocol, runtime_checkable

import numpy as np

from kv_store.connector import StoreError
from llm_engine.parallel.cores import CoreShare

PIECE_BYTES = 2 << 20
HEAD_START_S = 4.0
MADV_POPULATE_WRITE = 23  # of Linux 5.14. It changes no byte, so it may run beside a step.


@runtime_checkable
class HasMemory(Protocol):
    """A KV pool or a connector with this method has memory that can be prefaulted."""

    def memory(self) -> np.ndarray:
        """Return the memory, which is contiguous and page-aligned, and is used from its start."""


def prefault(owners: Iterable[object], cores: CoreShare) -> None:
    """Touch the owners' memory in the background. Wait for a head start, unless other workers are serving."""
    regions = []
    for owner in owners:
        with suppress(StoreError):
            regions += [owner.memory()] if isinstance(owner, HasMemory) else []
    thread = threading.Thread(target=_touch, args=(regions, cores), name="prefault", daemon=True)
    thread.start()
    deadline = time.monotonic() + HEAD_START_S
    while thread.is_alive() and not cores.any_busy and time.monotonic() < deadline:
        thread.join(0.02)


def _touch(regions: list[np.ndarray], cores: CoreShare) -> None:
    """Touch the regions in turns, a piece at a time, and pause while any worker of the host is busy."""
    madvise = ctypes.CDLL(None).madvise  # unlike mmap's own, it lets go of the GIL
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for piece in filter(None, chain.from_iterable(zip_longest(*map(_pieces, regions)))):
        while cores.any_busy:
            time.sleep(0.05)
        if madvise(*piece, MADV_POPULATE_WRITE):
            return  # the pages then come on first use


def _pieces(region: np.ndarray) -> list[tuple[int, int]]:
    """Cut a region's whole pages into pieces, each an address and a size."""
    size = region.nbytes // mmap.PAGESIZE * mmap.PAGESIZE
    return [(region.ctypes.data + at, min(PIECE_BYTES, size - at)) for at in range(0, size, PIECE_BYTES)]
