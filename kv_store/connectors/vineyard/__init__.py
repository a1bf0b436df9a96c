"""The connector for Vineyard. Each value is a blob in vineyardd's shared memory, written and read in index."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import numpy as np

from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored
from kv_store.connectors.batching import by_count, by_size
from kv_store.connectors.failures import MISSING, UNREADABLE, unavailable, wrong_size
from kv_store.connectors.vineyard.catalog import Catalog, ChunkRecord
from kv_store.connectors.vineyard.ipc import (
    NOT_FOUND,
    OUT_OF_MEMORY,
    JSONObject,
    VineyardConnection,
    VineyardPool,
    request,
)
from kv_store.spec import StoreSpec

_BATCH_BYTES = 64 << 20
_PREFAULT_CHUNKS = 8
_SWEEP_INTERVAL_S = 5.0
_MIN_RENEWAL_S = 60.0  # A renewal costs the server as much as a put, so a smaller change is skipped.
# vineyardd's table of sealed blobs grows far faster than their number: 40,000 take 400 MB, and it stalls for seconds as
# it grows. Sealing serves only other clients, so a private server that can hold more chunks than this goes without.
_MAX_SEALED_CHUNKS = 10_000
_FULL = Failure("refused", "store full: vineyardd has reached its --size")


class VineyardConnector(Connector):
    def __init__(self, spec: StoreSpec) -> None:
        super().__init__(spec)
        options = spec.options("username")
        url = urlsplit(spec.url)
        if url.netloc.rpartition("@")[2] or not url.path.startswith("/"):
            raise ValueError("Vineyard is reached by its socket on this host: write vineyard:///path/to.sock")
        username = unquote(url.username or "") or options.get("username", "")
        password = (spec.password or "") if username else ""  # Without a user, the password is meant for another tier.
        self._pool = VineyardPool(lambda: VineyardConnection(unquote(url.path), spec.timeout_s, username, password))
        self._next_sweep = 0.0

    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = [None] * len(items)
        with self._borrow() as (server, catalog):
            for batch in by_size(items, _BATCH_BYTES):
                present = catalog.find([item.key for item in batch.values()])
                catalog.renew(_renewed(present.values(), ttl_s))
                absent = {index: item for index, item in batch.items() if item.key not in present}
                blobs = self._allocate(server, catalog, absent)
                for index in absent.keys() - blobs.keys():
                    failures[index] = _FULL
                if not blobs:
                    continue
                sealed = [blob["object_id"] for blob in blobs.values() if self._should_seal(blob["data_size"])]
                draft_id = catalog.hold([blob["object_id"] for blob in blobs.values()], sealed)
                records = []
                for index, blob in blobs.items():
                    if fill(index, server.view(blob)):
                        expires_at = time.time() + ttl_s
                        records.append(ChunkRecord(items[index].key, blob["object_id"], blob["data_size"], expires_at))
                    else:
                        failures[index] = UNREADABLE
                catalog.publish(records, draft_id, sealed)
                last = max(blobs.values(), key=lambda blob: blob["data_offset"])
                server.prefault_after(last, min(_PREFAULT_CHUNKS * last["data_size"], _BATCH_BYTES))
        return failures

    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = [MISSING] * len(items)
        with self._borrow() as (server, catalog):
            for batch in by_size(items, _BATCH_BYTES):
                records = _unexpired(catalog.find([item.key for item in batch.values()]).values())
                blobs = _open_blobs(server, records)
                consumed = {}
                for index, item in batch.items():
                    if (blob := blobs.get(item.key)) and blob["data_size"] != item.size_bytes:
                        failures[index] = wrong_size(blob["data_size"], item)
                    elif blob:
                        consume(index, server.view(blob).toreadonly())
                        consumed[index] = blob["object_id"]
                # A delete does not wait for readers, and the memory is reused at once. Blob ids are not.
                checks = [request("exists", id=blob_id) for blob_id in consumed.values()]
                releases = [request("release", object_id=record.blob_id) for record in records]
                for index, reply in zip(consumed, server.call(checks + releases, NOT_FOUND), strict=False):
                    failures[index] = None if reply.get("exists") else MISSING
                catalog.renew(_renewed(records, ttl_s))
        return failures

    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        present: set[bytes] = set()
        with self._borrow() as (_, catalog):
            for batch in by_count(keys[::-1]):
                found = catalog.find(batch)
                records = _unexpired(found[key] for key in batch if key in found)
                catalog.renew(_renewed(records, ttl_s))
                present.update(record.key for record in records)
        return [key in present for key in keys]

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._borrow() as (_, catalog):
            for batch in by_count(keys):
                catalog.delete(batch)

    def scan(self) -> list[Stored]:
        with self._borrow() as (_, catalog):
            catalog.sweep_drafts()
            records = list(catalog.records())
        live = _unexpired(records)
        self.delete([record.key for record in set(records) - set(live)])
        return [Stored(record.key, record.size_bytes, record.expires_at - self.spec.ttl_s) for record in live]

    def ping(self) -> None:
        self._status()

    def memory_limit_bytes(self) -> int:
        return self._status()["memory_limit"]

    def close(self) -> None:
        self._pool.close()

    def memory(self) -> np.ndarray:
        """Return the part of the shared memory that chunks will come to fill, so that it can be prefaulted."""
        with self._borrow() as (server, _):
            return server.memory()[: self.spec.capacity_bytes * 9 // 8]

    def used_bytes(self) -> int:
        return self._status()["memory_usage"]

    def _status(self) -> dict[str, int]:
        with self._borrow() as (server, _):
            return server.call([request("instance_status")])[0]["meta"]

    @contextmanager
    def _borrow(self) -> Iterator[tuple[VineyardConnection, Catalog]]:
        try:
            with self._pool.borrow() as server:
                yield server, Catalog(server, self.spec.namespace)
        except (OSError, ValueError) as error:
            raise unavailable(self.spec, error) from error

    def _should_seal(self, size_bytes: int) -> bool:
        return not self.spec.owned or self.spec.capacity_bytes <= _MAX_SEALED_CHUNKS * size_bytes

    def _allocate(self, server: VineyardConnection, catalog: Catalog, items: dict[int, Item]) -> dict[int, JSONObject]:
        """Create blobs for as many items as fit."""
        requests = [request("create_buffer", size=item.size_bytes) for item in items.values()]
        replies = server.call(requests, OUT_OF_MEMORY)
        blobs = {index: reply["created"] for index, reply in zip(items, replies, strict=True) if "created" in reply}
        if len(blobs) < len(items) and time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_INTERVAL_S
            catalog.sweep_drafts()
            blobs |= self._allocate(server, catalog, {index: items[index] for index in items if index not in blobs})
        return blobs


def _unexpired(records: Iterable[ChunkRecord]) -> list[ChunkRecord]:
    now = time.time()
    return [record for record in records if record.expires_at > now]


def _renewed(records: Iterable[ChunkRecord], ttl_s: float) -> list[ChunkRecord]:
    """Return the records that are worth renewing, with new expiries that keep their order."""
    expires_at = time.time() + ttl_s
    min_change_s = min(_MIN_RENEWAL_S, ttl_s / 100)
    return [
        record._replace(expires_at=expires_at + index * 1e-6)
        for index, record in enumerate(records)
        if abs(record.expires_at - expires_at) > min_change_s
    ]


def _open_blobs(server: VineyardConnection, records: Sequence[ChunkRecord]) -> dict[bytes, JSONObject]:
    if not records:
        return {}
    numbered = {str(index): record.blob_id for index, record in enumerate(records)}
    (reply,) = server.call([request("get_buffers", num=len(records), unsafe=True, **numbered)])
    keys = {record.blob_id: record.key for record in records}
    return {keys[blob["object_id"]]: blob for blob in reply["payloads"]}
