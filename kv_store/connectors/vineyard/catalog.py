"""Find blobs by key in vineyardd's metadata, with atomic operations that do not slow as it grows.

Vineyard's names will not do (it copies the whole table for each look-up), nor its labels (one that races a delete
leaves a stub that breaks every listing). But an object that is created as a member of another keeps the id
that it is given, unless that id exists: a put-if-absent. So there are three kinds of object:

- A *record* has an id hashed from its key, an expiry, and the blob as its member.
- A *renewal* has a second such id, and overrules the record's expiry. It is replaced, never changed.
- A *draft* holds blobs while they are filled, or objects while they are created, and names its writer.
  Deleting it frees what nothing else holds, whether the writer does so or, after its death, a sweep.

The official client cannot list a server in which any object has an unsealed blob. So a blob is sealed before its
draft exists, and filled afterwards: only its record makes it visible to readers. Readers take unsealed blobs too.
"""

import os
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

import psutil

from kv_store.connectors.batching import by_count
from kv_store.connectors.vineyard.ipc import NOT_FOUND, JSONObject, VineyardConnection, request

_ABANDONED_AFTER_S = 600.0
_DIGITS = "0123456789abcdef"  # A listing has no cursor, so objects are spread over types to keep replies short.


class ChunkRecord(NamedTuple):
    key: bytes
    blob_id: int
    size_bytes: int
    expires_at: float


class Catalog:
    def __init__(self, server: VineyardConnection, namespace: str) -> None:
        self._server = server
        self._prefix = f"clusterctl::v1::{namespace}::"

    def find(self, keys: Sequence[bytes]) -> dict[bytes, ChunkRecord]:
        """Return the records of the keys that have one, even if it has expired."""
        (reply,) = self._server.call([request("get_data", id=self._ids(keys), sync_remote=False, wait=False)])
        return _records((reply["content"] or {}).values())

    def records(self) -> Iterable[ChunkRecord]:
        for digit in _DIGITS:
            objects = self._list(f"{digit}::*")
            records = _records(objects)
            # A renewal that raced a delete has no record.
            orphans = [stored for stored in objects if bytes.fromhex(stored["key"]) not in records]
            for batch in by_count(orphans):
                self._server.call([_delete([_id_of(stored) for stored in batch])], NOT_FOUND)
            yield from records.values()

    def hold(self, blob_ids: Sequence[int], sealed: Sequence[int]) -> int:
        """Seal the blobs in `sealed`, put all the blobs in a draft, and return the draft's id for `publish`."""
        seals = [request("seal", object_id=blob_id) for blob_id in sealed]
        return self._server.call([*seals, self._draft(map(self._blob, blob_ids))])[-1]["id"]

    def publish(self, records: Sequence[ChunkRecord], draft_id: int, sealed: Sequence[int]) -> None:
        """Create the records, and delete the draft. That frees each blob which got no record."""
        objects = [
            self._keyed("Record", key, nbytes=size_bytes, expires=expires_at, blob=self._blob(blob_id))
            for key, blob_id, size_bytes, expires_at in records
        ]
        (created,) = self._server.call([self._draft(objects)])
        # Sealing made this connection a user of each blob, which kept the server from spilling it while it was filled.
        releases = [request("release", object_id=blob_id) for blob_id in sealed]
        self._server.call([*releases, _delete([created["id"]], deep=False), _delete([draft_id])], NOT_FOUND)

    def renew(self, records: Sequence[ChunkRecord]) -> None:
        """Give each stored record the expiry that it has here."""
        if records:
            objects = [self._keyed("Renewal", r.key, of=r.blob_id, expires=r.expires_at) for r in records]
            _, created = self._server.call([_delete(list(map(_id_of, objects))), self._draft(objects)])
            self._server.call([_delete([created["id"]], deep=False)], NOT_FOUND)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._server.call([_delete(self._ids(keys))], NOT_FOUND)

    def sweep_drafts(self) -> None:
        """Free what writers held when they died or lost their connection."""
        for draft in self._list("Draft"):
            dead = draft["pids"] == _pid_namespace() and not psutil.pid_exists(draft["pid"])
            if dead or time.time() - draft["made"] > _ABANDONED_AFTER_S:
                self._server.call([_delete([_id_of(draft)])], NOT_FOUND)

    def _list(self, pattern: str) -> Sequence[JSONObject]:
        reply = self._server.call_slow(request("list_data", pattern=self._prefix + pattern, regex=False, limit=1 << 40))
        return list((reply["content"] or {}).values())

    def _ids(self, keys: Sequence[bytes]) -> Sequence[int]:
        return [self._id(kind, key) for key in keys for kind in ("Record", "Renewal")]

    def _id(self, kind: str, key: bytes) -> int:
        digest = sha256((self._prefix + kind).encode() + key).digest()
        return int.from_bytes(digest[:8]) >> 1  # The top bit of an id marks a blob.

    def _keyed(self, kind: str, key: bytes, **fields: object) -> JSONObject:
        object_id = self._id(kind, key)
        typename = f"{self._prefix}{key.hex()[0]}::{kind}"
        return self._object(typename, id=f"o{object_id:016x}", signature=object_id, key=key.hex(), **fields)

    def _draft(self, members: Iterable[JSONObject]) -> JSONObject:
        named = {f"member{index}": member for index, member in enumerate(members)}
        draft = self._object(self._prefix + "Draft", pid=os.getpid(), pids=_pid_namespace(), made=time.time(), **named)
        return request("create_data", content=draft)

    def _blob(self, blob_id: int) -> JSONObject:
        return self._object("vineyard::Blob", id=f"o{blob_id:016x}")

    def _object(self, typename: str, **fields: object) -> JSONObject:
        return {"typename": typename, "instance_id": self._server.instance_id, "transient": True, **fields}


def _records(objects: Collection[JSONObject]) -> dict[bytes, ChunkRecord]:
    """Return the records among these objects by key, each with the expiry of its renewal if it has one."""
    renewals: dict[int, float] = {stored["of"]: stored["expires"] for stored in objects if "of" in stored}
    records = {}
    for stored in objects:
        if "blob" in stored and (blob_id := _id_of(stored["blob"])):
            key = bytes.fromhex(stored["key"])
            records[key] = ChunkRecord(key, blob_id, stored["nbytes"], renewals.get(blob_id) or stored["expires"])
    return records


def _id_of(stored: JSONObject) -> int:
    return int(stored["id"][1:], 16)


def _delete(ids: Sequence[int], deep: bool = True) -> JSONObject:
    """Return a delete request. A deep one also deletes the members that no other object has."""
    return request("del_data", id=ids, force=False, deep=deep, memory_trim=False, fastpath=False)


def _pid_namespace() -> str:
    """Return this process's PID namespace. A process id says nothing about a writer in another container."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""
