"""Keep a long-lived process from holding memory that it has freed. Both calls are glibc's."""

import ctypes
import sys

M_ARENA_MAX = -8


def trim_heap() -> None:
    """Give the heap's free pages back to the system."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def use_one_arena() -> None:
    """Let all threads share one heap. Each of Ray's would otherwise keep its own, of a MiB or two."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)
