"""The connector for URLs of the form file:///folder, which keeps each value in a file.

A disk can hang, so its calls go through `run_with_timeout`. `fill` and `consume` stay on the caller's thread,
where they cannot run after the call has timed out.
"""

import errno
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored
from kv_store.connectors.batching import ScratchBuffer, by_count, by_size
from kv_store.connectors.failures import MISSING, UNREADABLE, unavailable, wrong_size
from kv_store.connectors.file.folder import Folder
from kv_store.connectors.timeout import TimeoutRunner
from kv_store.spec import StoreSpec

T = TypeVar("T")

_BATCH_BYTES = 2 << 20  # A batch stays in the processor's cache between the read, the check and the copy.
_TICK_S = 1e-6  # Each key of a call expires this much before the last, which keeps their order.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FileConnector(Connector):
    def __init__(self, spec: StoreSpec) -> None:
        super().__init__(spec)
        spec.options()
        url = urlsplit(spec.url)
        if url.netloc not in ("", "localhost") or not url.path.startswith("/"):
            raise ValueError("a folder needs its absolute path, after three slashes: file:///path/to/folder")
        self._root = Path(unquote(url.path), f"{spec.namespace}.v1")
        self._folder = Folder(self._root, spec.capacity_bytes, spec.ttl_s)
        self._runner = TimeoutRunner(spec.timeout_s)
        self._scratch = ScratchBuffer()

    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = [UNREADABLE] * len(items)

        def write(values: dict[int, memoryview]) -> Iterator[None]:
            for index, value in values.items():
                if len(value) > self.spec.capacity_bytes:
                    failures[index] = Failure("refused", f"store full: its size is {self.spec.capacity_bytes:,} bytes")
                    continue
                try:
                    yield from self._folder.write(items[index].key, value, time.time() + ttl_s)
                    failures[index] = None
                except OSError as error:
                    if error.errno not in _NO_ROOM:
                        raise
                    failures[index] = Failure("refused", f"disk full: {error.strerror} in {self._root}")

        for batch in by_size(items, _BATCH_BYTES):
            self._run(write({index: view for index, view in self._scratch.views(batch).items() if fill(index, view)}))
        return failures

    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = []
        expires_at = time.time() + ttl_s
        for batch in by_size(items, _BATCH_BYTES):
            views = self._scratch.views(batch)
            failures += self._run(self._read(items[i], view, expires_at - i * _TICK_S) for i, view in views.items())
            for index, view in views.items():
                if failures[index] is None:
                    consume(index, view)
        return failures

    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        expires_at = time.time() + ttl_s
        return self._run(self._folder.touch(key, expires_at - index * _TICK_S) for index, key in enumerate(keys))

    def delete(self, keys: Sequence[bytes]) -> None:
        self._run(map(self._folder.delete, by_count(keys)))

    def scan(self) -> list[Stored]:
        return [chunk for chunks in self._run(self._folder.scan()) for chunk in chunks]

    def ping(self) -> None:
        self._run(map(self._folder.delete, [[]]))  # This takes the lock, and writes the usage file.

    def close(self) -> None:
        self._scratch = ScratchBuffer()

    def _read(self, item: Item, view: memoryview, expires_at: float) -> Failure | None:
        try:
            with open(self._folder.path(item.key), "rb") as file:
                status = os.fstat(file.fileno())
                if self._folder.is_expired(status.st_mtime):
                    return MISSING
                if status.st_size != item.size_bytes or file.readinto(view) != item.size_bytes:
                    return wrong_size(status.st_size, item)
        except FileNotFoundError:
            return MISSING
        except OSError as error:
            return Failure("damaged", f"the chunk's file cannot be read: {error.strerror}")
        self._folder.renew(item.key, expires_at)
        return None

    def _run(self, steps: Iterable[T]) -> list[T]:
        def in_folder() -> Iterator[T]:
            self._folder.prepare()
            yield from steps

        try:
            return self._runner.run_with_timeout(in_folder())
        except OSError as error:
            self._scratch = ScratchBuffer()  # An abandoned thread may still use the old buffer.
            raise unavailable(self.spec, error) from error
