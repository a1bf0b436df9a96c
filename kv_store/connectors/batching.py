"""This module splits a call into batches of bounded size, and keeps the memory that they pass through."""

import mmap
import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

from kv_store.connector import Item

T = TypeVar("T")

# A batch's requests must fit in a socket's buffer, or both ends could block while writing.
BATCH_KEYS = 128


def by_count(values: Sequence[T]) -> Iterator[Sequence[T]]:
    return (values[first : first + BATCH_KEYS] for first in range(0, len(values), BATCH_KEYS))


def by_size(items: Sequence[Item], max_bytes: int) -> Iterator[dict[int, Item]]:
    """Yield batches that map indexes to items. An item of more than `max_bytes` has a batch to itself."""
    batch: dict[int, Item] = {}
    total = 0
    for index, item in enumerate(items):
        if batch and (total + item.size_bytes > max_bytes or len(batch) == BATCH_KEYS):
            yield batch
            batch, total = {}, 0
        batch[index] = item
        total += item.size_bytes
    if batch:
        yield batch


class ScratchBuffer(threading.local):
    """Each thread reuses one buffer, because fresh memory costs more in page faults than the copy into it."""

    _memory = memoryview(b"")

    def views(self, batch: dict[int, Item]) -> dict[int, memoryview]:
        """Return a view for each item, aligned to 64 bytes and valid until this thread's next call."""
        starts, end = {}, 0
        for index, item in batch.items():
            starts[index] = end
            end += -(-item.size_bytes // 64) * 64
        if end > len(self._memory):
            self._memory = memoryview(mmap.mmap(-1, end, flags=mmap.MAP_PRIVATE))
        return {index: self._memory[start : start + batch[index].size_bytes] for index, start in starts.items()}
