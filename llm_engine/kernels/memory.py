"""Arrays for the kernels to work in."""

import math
import mmap
from contextlib import suppress

import numpy as np

from llm_engine.kernels.codegen.arrays import LINE_BYTES

HUGE_PAGE_BYTES = 2 << 20


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def zeros(dtype: np.dtype | type, *shape: int) -> np.ndarray:
    """Page-aligned, and taking no memory until it is touched."""
    size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    grain = HUGE_PAGE_BYTES if size_bytes > HUGE_PAGE_BYTES // 4 else mmap.PAGESIZE
    mapping = mmap.mmap(-1, round_up(size_bytes, grain), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every build of it
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, dtype, mapping)


def matrix(dtype: np.dtype | type, rows: int, width: int) -> np.ndarray:
    """Its rows lie an odd number of cache lines apart, so that those of a tile never compete for one cache set."""
    per_line = LINE_BYTES // np.dtype(dtype).itemsize
    return zeros(dtype, rows, (round_up(width, per_line) // per_line | 1) * per_line)[:, :width]
