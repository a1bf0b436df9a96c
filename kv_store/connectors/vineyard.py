"""vineyard:///path.sock: values are blobs in vineyardd's shared memory, written and read in place.

A blob has no name, and vineyardd copies its whole table of names for each look-up. So a key's
*record* is an object whose id is a hash of the key, with the blob as its member. The server keeps
the id of a member that is created inside another object, unless that id exists: a put-if-absent.

While a put fills its blobs, a *draft* object holds them and names the writer. Deleting the draft frees
the blobs that no record took, whether the writer does so or, after its death, a sweep.
"""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from urllib.parse import unquote, urlsplit

import msgspec
import psutil

from kv_store.connector import Connector, Consume, Failure, Fill, Item, Stored
from kv_store.connectors.batching import MISSING, UNREADABLE, by_count, by_size, wrong_size
from kv_store.connectors.pool import Pool
from kv_store.connectors.vineyard_ipc import NOT_FOUND, OUT_OF_MEMORY, Message, VineyardConnection, request
from kv_store.spec import StoreSpec

_BATCH_BYTES = 64 << 20
_ABANDONED_AFTER_S = 600.0
_SWEEP_EVERY_S = 5.0


class VineyardConnector(Connector):
    def __init__(self, spec: StoreSpec) -> None:
        super().__init__(spec)
        spec.options()
        url = urlsplit(spec.url)
        if url.netloc or not url.path.startswith("/"):
            raise ValueError("Vineyard is reached by its socket on this host: write vineyard:///path/to.sock")
        self._pool = Pool(spec, lambda: VineyardConnection(unquote(url.path), spec.timeout_s))
        self._prefix = f"clusterctl::v1::{spec.namespace}::"
        self._next_sweep = 0.0

    def put(self, items: Sequence[Item], fill: Fill, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = [None] * len(items)
        with self._pool.borrow() as server:
            for batch in by_size(items, _BATCH_BYTES):
                renewals = server.call(self._renew([item.key for item in batch.values()], ttl_s), NOT_FOUND)
                absent = {i: item for (i, item), reply in zip(batch.items(), renewals, strict=True) if "code" in reply}
                blobs = self._allocate(server, absent)
                for index in absent.keys() - blobs.keys():
                    failures[index] = Failure("refused", "store full: vineyardd has reached its --size")
                if not blobs:
                    continue
                draft = self._object("Draft", map(_blob_member, blobs.values()), pid=os.getpid(), made=time.time())
                (created,) = server.call([request("create_data", content=draft | {"pids": _pid_namespace()})])
                for index, blob in list(blobs.items()):
                    if not fill(index, server.view(blob)):
                        failures[index] = UNREADABLE
                        del blobs[index]
                self._publish(server, {items[index].key: blob for index, blob in blobs.items()}, created["id"], ttl_s)
        return failures

    def get(self, items: Sequence[Item], consume: Consume, ttl_s: float) -> list[Failure | None]:
        failures: list[Failure | None] = [MISSING] * len(items)
        with self._pool.borrow() as server:
            for batch in by_size(items, _BATCH_BYTES):
                ids = self._find_blobs(server, batch)
                if not ids:
                    continue
                blobs, seen = _open_blobs(server, set(ids.values())), []
                for index, blob_id in ids.items():
                    if (blob := blobs.get(blob_id)) and blob["data_size"] != items[index].size_bytes:
                        failures[index] = wrong_size(blob["data_size"], items[index])
                    elif blob:
                        consume(index, server.view(blob).toreadonly())
                        seen.append(index)
                # A delete does not wait for readers, and the memory is reused at once. Blob ids are not.
                after = [request("exists", id=ids[index]) for index in seen]
                after += [request("release", object_id=blob_id) for blob_id in set(ids.values())]
                after += self._renew([items[index].key for index in seen], ttl_s)
                for index, reply in zip(seen, server.call(after, NOT_FOUND), strict=False):
                    failures[index] = None if reply.get("exists") else MISSING
        return failures

    def touch(self, keys: Sequence[bytes], ttl_s: float) -> None:
        with self._pool.borrow() as server:
            for requests in by_count(self._renew(keys, ttl_s)):
                server.call(requests, NOT_FOUND)

    def delete(self, keys: Sequence[bytes]) -> None:
        with self._pool.borrow() as server:
            for batch in by_count(keys):
                server.call([_delete([self._record_id(key) for key in batch])], NOT_FOUND)

    def scan(self) -> list[Stored]:
        live, expired, now = [], [], time.time()
        with self._pool.borrow() as server:
            self._sweep_drafts(server)
            # Listing has no cursor, so records are spread over 16 types to keep each reply short.
            for digit in "0123456789abcdef":
                for record in self._list(server, f"Chunk{digit}"):
                    key, (used, expires) = bytes.fromhex(record["key"]), _times(record)
                    if expires > now:
                        live.append(Stored(key, record["nbytes"], used))
                    else:
                        expired.append(key)
        self.delete(expired)
        return live

    def ping(self) -> None:
        with self._pool.borrow() as server:
            server.call([request("instance_status")])

    def close(self) -> None:
        self._pool.close()

    def _allocate(self, server: VineyardConnection, items: dict[int, Item]) -> dict[int, Message]:
        """Blobs for as many items as fit."""
        replies = server.call(
            [request("create_buffer", size=item.size_bytes) for item in items.values()], OUT_OF_MEMORY
        )
        blobs = {index: reply["created"] for index, reply in zip(items, replies, strict=True) if "created" in reply}
        if len(blobs) < len(items) and time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_EVERY_S
            self._sweep_drafts(server)
            blobs |= self._allocate(server, {index: item for index, item in items.items() if index not in blobs})
        return blobs

    def _publish(self, server: VineyardConnection, blobs: dict[bytes, Message], draft_id: int, ttl_s: float) -> None:
        now = time.time()
        labels = msgspec.json.encode({"times": f"{now} {now + ttl_s}"}).decode()
        records = [
            self._object(f"Chunk{key.hex()[0]}", [_blob_member(blob)], key=key.hex(), nbytes=blob["data_size"])
            | {"id": f"o{self._record_id(key):016x}", "signature": self._record_id(key), "__labels": labels}
            for key, blob in blobs.items()
        ]
        ids = [blob["object_id"] for blob in blobs.values()]
        seals = [request("seal", object_id=blob_id) for blob_id in ids]
        *_, wrapper = server.call([*seals, request("create_data", content=self._object("Wrapper", records))])
        releases = [request("release", object_id=blob_id) for blob_id in ids]
        server.call([*releases, _delete([wrapper["id"]], deep=False), _delete([draft_id])], NOT_FOUND)

    def _find_blobs(self, server: VineyardConnection, items: dict[int, Item]) -> dict[int, int]:
        """The blob id of each item that has a live record."""
        ids = {index: self._record_id(item.key) for index, item in items.items()}
        (reply,) = server.call([request("get_data", id=list(ids.values()), sync_remote=False, wait=False)])
        records, now = reply["content"] or {}, time.time()
        return {
            index: int(record["member0"]["id"][1:], 16)
            for index, record_id in ids.items()
            if (record := records.get(f"o{record_id:016x}")) and _times(record)[1] > now
        }

    def _sweep_drafts(self, server: VineyardConnection) -> None:
        """Frees what writers held when they died or lost their connection."""
        for draft in self._list(server, "Draft"):
            dead = draft["pids"] == _pid_namespace() and not psutil.pid_exists(draft["pid"])
            if dead or time.time() - draft["made"] > _ABANDONED_AFTER_S:
                server.call([_delete([int(draft["id"][1:], 16)])], NOT_FOUND)

    def _list(self, server: VineyardConnection, kind: str) -> Iterable[Message]:
        (reply,) = server.call([request("list_data", pattern=self._prefix + kind, regex=False, limit=1 << 40)])
        return (reply["content"] or {}).values()

    def _renew(self, keys: Sequence[bytes], ttl_s: float) -> list[Message]:
        now = time.time()
        return [
            request("label", id=self._record_id(key), keys=["times"], values=[f"{now - place * 1e-6} {now + ttl_s}"])
            for place, key in enumerate(keys)
        ]

    def _object(self, kind: str, members: Iterable[Message], **fields: object) -> Message:
        named = {f"member{place}": member for place, member in enumerate(members)}
        return {"typename": self._prefix + kind, "instance_id": 0, "transient": True, **fields, **named}

    def _record_id(self, key: bytes) -> int:
        # The top bit would mark a blob.
        return int.from_bytes(sha256(self._prefix.encode() + key).digest()[:8]) >> 1


def _blob_member(blob: Message) -> Message:
    return {"id": f"o{blob['object_id']:016x}", "typename": "vineyard::Blob", "instance_id": 0, "transient": True}


def _open_blobs(server: VineyardConnection, ids: set[int]) -> dict[int, Message]:
    numbered = {str(place): blob_id for place, blob_id in enumerate(ids)}
    (reply,) = server.call([request("get_buffers", num=len(ids), unsafe=False, **numbered)])
    return {blob["object_id"]: blob for blob in reply["payloads"]}


def _delete(ids: list[int], deep: bool = True) -> Message:
    """A deep delete takes along the members that no other object has."""
    return request("del_data", id=ids, force=False, deep=deep, memory_trim=False, fastpath=False)


def _times(record: Message) -> tuple[float, float]:
    """When the record was last used, and when it expires."""
    used, expires = msgspec.json.decode(record["__labels"])["times"].split()
    return float(used), float(expires)


def _pid_namespace() -> str:
    """A process id says nothing about a writer in another container."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""
