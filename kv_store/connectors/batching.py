"""Batches of bounded size, and the memory that their values pass through."""

import math
import mmap
import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

from kv_store.connector import Item

T = TypeVar("T")

# A batch's requests must fit in a socket's buffer, or both ends could block while writing.
_BATCH_KEYS = 128


def by_count(values: Sequence[T]) -> Iterator[Sequence[T]]:
    return (values[first : first + _BATCH_KEYS] for first in range(0, len(values), _BATCH_KEYS))


def by_size(items: Sequence[Item], max_bytes: int) -> Iterator[dict[int, Item]]:
    """Yield batches that map indexes to items. An item of more than `max_bytes` has a batch to itself."""
    batch: dict[int, Item] = {}
    batch_bytes = 0
    for index, item in enumerate(items):
        if batch and (batch_bytes + item.size_bytes > max_bytes or len(batch) == _BATCH_KEYS):
            yield batch
            batch = {}
            batch_bytes = 0
        batch[index] = item
        batch_bytes += item.size_bytes
    if batch:
        yield batch


class ScratchBuffer(threading.local):
    """One reused buffer for each thread, because fresh memory costs more in page faults than the copy into it."""

    _memory = memoryview(b"")

    def views(self, batch: dict[int, Item]) -> dict[int, memoryview]:
        """Return a view for each item, aligned to 64 bytes and valid until this thread's next call."""
        starts = {}
        end = 0
        for index, item in batch.items():
            starts[index] = end
            end += math.ceil(item.size_bytes / 64) * 64
        if end > len(self._memory):
            self._memory = memoryview(mmap.mmap(-1, end, flags=mmap.MAP_PRIVATE))
        return {index: self._memory[start : start + batch[index].size_bytes] for index, start in starts.items()}
