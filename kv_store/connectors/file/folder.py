"""A folder of chunk files within a byte budget, which any number of processes can share.

Files lie in 256 subfolders. The file `usage` holds the bytes in each subfolder, and its lock covers every
rename and delete. So the total is exact, and a scan holds the lock for one subfolder at a time.
A file expires `ttl_s` after its modification time.
"""

import fcntl
import heapq
import os
import re
import secrets
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kv_store.connector import Stored

_USAGE = struct.Struct("<256q")
_CHUNK_NAME = re.compile(r"[0-9a-f]{64}\.kv")
_STALE_TEMP_S = 600.0


class Folder:
    def __init__(self, root: Path, budget_bytes: int, ttl_s: float) -> None:
        self._root = root
        self._temp = root / "tmp"
        self._budget_bytes = budget_bytes
        self._ttl_s = ttl_s
        self._eviction_candidates: list[Stored] = []  # from the last scan, with the oldest file last

    def path(self, key: bytes) -> str:
        return f"{self._root}/{key[0]:02x}/{key.hex()}.kv"

    def is_expired(self, modified: float) -> bool:
        return modified + self._ttl_s <= time.time()

    def renew(self, key: bytes, expires_at: float) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.path(key), (expires_at - self._ttl_s,) * 2)

    def touch(self, key: bytes, expires_at: float) -> bool:
        """Renew the file and return True, unless it is absent or has expired."""
        with suppress(FileNotFoundError):
            if not self.is_expired(os.stat(self.path(key)).st_mtime):
                self.renew(key, expires_at)
                return True
        return False

    def write(self, key: bytes, value: memoryview, expires_at: float) -> Iterator[None]:
        """Write the file, and evict others if there is no room. Yield after each step of progress."""
        temp = self._temp / secrets.token_hex(8)
        try:
            with open(temp, "wb") as file:
                file.write(value)
            while not self._commit(temp, key, len(value)):
                yield from self._find_candidates()
        except BaseException:
            temp.unlink(missing_ok=True)
            raise
        self.renew(key, expires_at)
        yield

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._usage() as usage:
            for key in keys:
                self._remove(key, usage)

    def scan(self) -> Iterator[list[Stored]]:
        """Yield each subfolder's live files. Remove those that have expired, and correct `usage`."""
        for temp in self._temp.iterdir():
            with suppress(FileNotFoundError):
                if time.time() - temp.stat().st_mtime > _STALE_TEMP_S:
                    temp.unlink()
        for subfolder in range(256):
            with self._usage() as usage:
                live = list(self._sweep(subfolder))
                usage[subfolder] = sum(chunk.size_bytes for chunk in live)
            yield live

    def prepare(self) -> None:
        """Make the folder, also if someone removed it meanwhile. KV reveals prompts, so it is private."""
        if not self._temp.is_dir():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._temp.mkdir(exist_ok=True)

    def _commit(self, temp: Path, key: bytes, size_bytes: int) -> bool:
        """Rename the file into place. Return False if there is no room, and no known file to evict."""
        with self._usage() as usage:
            self._evict(usage, key, size_bytes)
            growth = size_bytes - self._size(key)
            if sum(usage) + growth > self._budget_bytes:
                return False
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(self.path(key)))
            os.replace(temp, self.path(key))
            usage[key[0]] += growth
            return True

    def _evict(self, usage: list[int], key: bytes, size_bytes: int) -> None:
        while self._eviction_candidates and sum(usage) + size_bytes - self._size(key) > self._budget_bytes:
            victim = self._eviction_candidates.pop()
            with suppress(FileNotFoundError):
                if os.stat(self.path(victim.key)).st_mtime == victim.last_use:
                    self._remove(victim.key, usage)

    def _find_candidates(self) -> Iterator[None]:
        # A cluster's ledger keeps within the budget, so this is for clusters that share the folder.
        live: list[Stored] = []
        for chunks in self.scan():
            live += chunks
            yield
        # One scan serves many evictions, so that their cost does not grow with the folder.
        oldest = heapq.nsmallest(len(live) // 4 + 1, live, key=lambda chunk: chunk.last_use)
        self._eviction_candidates = oldest[::-1]

    def _sweep(self, subfolder: int) -> Iterator[Stored]:
        name = f"{subfolder:02x}"
        with suppress(FileNotFoundError), os.scandir(self._root / name) as entries:
            for entry in entries:
                if _CHUNK_NAME.fullmatch(entry.name) and entry.name.startswith(name) and entry.is_file():
                    status = entry.stat()
                    if self.is_expired(status.st_mtime):
                        os.unlink(entry)
                    else:
                        yield Stored(bytes.fromhex(entry.name[:64]), status.st_size, status.st_mtime)

    def _size(self, key: bytes) -> int:
        with suppress(FileNotFoundError):
            return os.stat(self.path(key)).st_size
        return 0

    def _remove(self, key: bytes, usage: list[int]) -> None:
        size_bytes = self._size(key)
        with suppress(FileNotFoundError):
            os.unlink(self.path(key))
            usage[key[0]] = max(0, usage[key[0]] - size_bytes)

    @contextmanager
    def _usage(self) -> Iterator[list[int]]:
        descriptor = os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            usage = list(_USAGE.unpack(os.pread(descriptor, _USAGE.size, 0).ljust(_USAGE.size, b"\0")))
            yield usage
            os.pwrite(descriptor, _USAGE.pack(*usage), 0)
        finally:
            os.close(descriptor)
