"""vineyard:///path.sock: values are blobs in vineyardd's shared memory, written and read in place."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import numpy as np

from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored
from kv_store.connectors.batching import MISSING, UNREADABLE, by_count, by_size, wrong_size
from kv_store.connectors.pool import Pool
from kv_store.connectors.vineyard_catalog import Catalog, Record
from kv_store.connectors.vineyard_ipc import NOT_FOUND, OUT_OF_MEMORY, Message, VineyardConnection, request
from kv_store.spec import StoreSpec

_BATCH_BYTES = 64 << 20
_WARM_CHUNKS = 8
_SWEEP_EVERY_S = 5.0
_EXPIRY_GRAIN_S = 60.0  # a renewal costs the server as much as a put, so a smaller change is skipped
_FULL = Failure("refused", "store full: vineyardd has reached its --size")


class VineyardConnector(Connector):
    def __init__(self, spec: StoreSpec) -> None:
        super().__init__(spec)
        spec.options()
        url = urlsplit(spec.url)
        if url.netloc or not url.path.startswith("/"):
            raise ValueError("Vineyard is reached by its socket on this host: write vineyard:///path/to.sock")
        self._pool = Pool(spec, lambda: VineyardConnection(unquote(url.path), spec.timeout_s))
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
                draft_id, records = catalog.hold(blob["object_id"] for blob in blobs.values()), []
                for index, blob in blobs.items():
                    if fill(index, server.view(blob)):
                        records.append(
                            Record(items[index].key, blob["object_id"], blob["data_size"], time.time() + ttl_s)
                        )
                    else:
                        failures[index] = UNREADABLE
                catalog.publish(records, draft_id)
                last = max(blobs.values(), key=lambda blob: blob["data_offset"])
                server.warm_after(last, min(_WARM_CHUNKS * last["data_size"], _BATCH_BYTES))
        return failures

    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = [MISSING] * len(items)
        with self._borrow() as (server, catalog):
            for batch in by_size(items, _BATCH_BYTES):
                records = _live(catalog.find([item.key for item in batch.values()]).values())
                blobs, seen = _open_blobs(server, records), {}
                for index, item in batch.items():
                    if (blob := blobs.get(item.key)) and blob["data_size"] != item.size_bytes:
                        failures[index] = wrong_size(blob["data_size"], item)
                    elif blob:
                        consume(index, server.view(blob).toreadonly())
                        seen[index] = blob["object_id"]
                # A delete does not wait for readers, and the memory is reused at once. Blob ids are not.
                checks = [request("exists", id=blob_id) for blob_id in seen.values()]
                releases = [request("release", object_id=record.blob_id) for record in records]
                for index, reply in zip(seen, server.call(checks + releases, NOT_FOUND), strict=False):
                    failures[index] = None if reply.get("exists") else MISSING
                catalog.renew(_renewed(records, ttl_s))
        return failures

    def touch(self, keys: Sequence[bytes], ttl_s: float) -> list[bool]:
        present: set[bytes] = set()
        with self._borrow() as (_, catalog):
            for batch in by_count(keys[::-1]):
                found = catalog.find(batch)
                records = _live(found[key] for key in batch if key in found)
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
        live = _live(records)
        self.delete([record.key for record in set(records) - set(live)])
        return [Stored(record.key, record.size_bytes, record.expires_at - self.spec.ttl_s) for record in live]

    def ping(self) -> None:
        with self._pool.borrow() as server:
            server.call([request("instance_status")])

    def close(self) -> None:
        self._pool.close()

    @contextmanager
    def _borrow(self) -> Iterator[tuple[VineyardConnection, Catalog]]:
        with self._pool.borrow() as server:
            yield server, Catalog(server, self.spec.namespace)

    def memory(self) -> np.ndarray:
        """The part that chunks will come to fill."""
        with self._borrow() as (server, _):
            return server.memory()[: self.spec.capacity_bytes * 9 // 8]

    def _allocate(self, server: VineyardConnection, catalog: Catalog, items: dict[int, Item]) -> dict[int, Message]:
        """Blobs for as many items as fit."""
        requests = [request("create_buffer", size=item.size_bytes) for item in items.values()]
        replies = server.call(requests, OUT_OF_MEMORY)
        blobs = {index: reply["created"] for index, reply in zip(items, replies, strict=True) if "created" in reply}
        if len(blobs) < len(items) and time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_EVERY_S
            catalog.sweep_drafts()
            blobs |= self._allocate(server, catalog, {index: items[index] for index in items if index not in blobs})
        return blobs


def _live(records: Iterable[Record]) -> list[Record]:
    now = time.time()
    return [record for record in records if record.expires_at > now]


def _renewed(records: Iterable[Record], ttl_s: float) -> list[Record]:
    expires_at, grain_s = time.time() + ttl_s, min(_EXPIRY_GRAIN_S, ttl_s / 100)
    return [
        record._replace(expires_at=expires_at + place * 1e-6)
        for place, record in enumerate(records)
        if abs(record.expires_at - expires_at) > grain_s
    ]


def _open_blobs(server: VineyardConnection, records: Sequence[Record]) -> dict[bytes, Message]:
    if not records:
        return {}
    numbered = {str(place): record.blob_id for place, record in enumerate(records)}
    (reply,) = server.call([request("get_buffers", num=len(records), unsafe=True, **numbered)])
    keys = {record.blob_id: record.key for record in records}
    return {keys[blob["object_id"]]: blob for blob in reply["payloads"]}
