"""Allocate the arrays that the kernels work in."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from llm_engine.backends.cpu.codegen.arrays import LINE_BYTES
from llm_engine.backends.cpu.numa import interleave

HUGE_PAGE_BYTES = 2 << 20

madvise = ctypes.CDLL(None).madvise  # Unlike mmap's own, it lets go of the GIL.
madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad(array: np.ndarray, axis: int, multiple: int) -> np.ndarray:
    """Append zeros along an axis, until its length is a multiple of `multiple`."""
    extra = round_up(array.shape[axis], multiple) - array.shape[axis]
    return np.pad(array, [(0, extra * (each == axis)) for each in range(array.ndim)]) if extra else array


def zeros(dtype: np.dtype | type, *shape: int, huge_pages: bool = True) -> np.ndarray:
    """Return an array of zeros that is page-aligned, and takes no memory until it is touched."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    grain = HUGE_PAGE_BYTES if size_bytes > HUGE_PAGE_BYTES // 4 else mmap.PAGESIZE
    mapping = mmap.mmap(-1, round_up(size_bytes, grain), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build of it
        mapping.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    if size_bytes > HUGE_PAGE_BYTES:
        interleave(mapping)
    return np.ndarray(shape, dtype, mapping)


def discard_blocks(memory: np.ndarray, runs: Sequence[range]) -> None:
    """Give back the pages that lie wholly in these runs of blocks. `memory` is [planes, blocks, ...], from `zeros`."""
    if hasattr(mmap, "MADV_HUGEPAGE") and len(memory) == 1:
        # The kernel would fill the holes between scattered blocks again, to make huge pages of them.
        madvise(memory.ctypes.data, memory.nbytes, mmap.MADV_NOHUGEPAGE if len(runs) > 1 else mmap.MADV_HUGEPAGE)
    for plane in memory:
        address, block_bytes = plane.ctypes.data, plane.strides[0]
        for run in runs:
            start = round_up(address + run.start * block_bytes, mmap.PAGESIZE)
            size_bytes = (address + run.stop * block_bytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            if size_bytes > 0:
                # The first splits a huge page of which a part stays, and is all that macOS acts on.
                madvise(start, size_bytes, mmap.MADV_FREE)
                madvise(start, size_bytes, mmap.MADV_DONTNEED)


class Buffers:
    """Holds a step's activations. Layers share each buffer, which so stays in the processor's cache."""

    def __init__(self, rows: int, panel: int) -> None:
        self._rows, self._panel = rows, panel
        self._arrays: dict[tuple[str, np.dtype, int], np.ndarray] = {}
        self._taller: dict[int, Buffers] = {}

    def taller(self, factor: int) -> "Buffers":
        """Return a second set of buffers, with `factor` rows for each row of these."""
        return self._taller.setdefault(factor, Buffers(self._rows * factor, self._panel))

    def get(self, purpose: str, dtype: np.dtype | type, width: int) -> np.ndarray:
        """Return [rows, at least `width`], with room after each row for the rest of a panel that begins in it."""
        key = purpose, np.dtype(dtype), width
        if key not in self._arrays:
            per_line = LINE_BYTES // key[1].itemsize
            # Rows lie an odd number of cache lines apart, so that those of a tile never compete for one cache set.
            lines = -(-(width + self._panel) // per_line) | 1
            self._arrays[key] = zeros(dtype, self._rows, lines * per_line)
        return self._arrays[key]
