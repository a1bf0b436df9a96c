"""Finds blobs by key in vineyardd's metadata, with operations that are each atomic and do not slow with its size.

Its names will not do (it copies the whole table for each look-up), nor its labels (one that races a delete
leaves a stub that breaks every listing). But an object that is created as a member of another keeps the id
that it is given, unless that id exists: a put-if-absent. So there are three kinds of object:

- A *record* has an id hashed from its key, an expiry, and the blob as its member.
- A *renewal* has a second such id, and overrules the record's expiry. It is replaced, never changed.
- A *draft* holds blobs while they are filled, or objects while they are created, and names its writer.
  Deleting it frees what nothing else holds, whether the writer does so or, after its death, a sweep.

A record is what makes a blob visible, so blobs are never sealed. Sealed ones enter the server's table of
candidates for spilling, which can grow to a gigabyte for 50,000 of them.
"""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

import psutil

from kv_store.connectors.batching import by_count
from kv_store.connectors.vineyard_ipc import NOT_FOUND, Message, VineyardConnection, request

_ABANDONED_AFTER_S = 600.0
_DIGITS = "0123456789abcdef"  # a listing has no cursor, so objects are spread over types to keep each reply short


class Record(NamedTuple):
    key: bytes
    blob_id: int
    size_bytes: int
    expires_at: float


class Catalog:
    def __init__(self, server: VineyardConnection, namespace: str) -> None:
        self._server, self._prefix = server, f"clusterctl::v1::{namespace}::"

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Record]:
        """Expired records too."""
        (reply,) = self._server.call([request("get_data", id=self._ids(keys), sync_remote=False, wait=False)])
        return _records((reply["content"] or {}).values())

    def records(self) -> Iterable[Record]:
        for digit in _DIGITS:
            objects = self._list(f"{digit}::*")
            records = _records(objects)
            # A renewal that raced a delete has no record.
            orphans = [found for found in objects if bytes.fromhex(found["key"]) not in records]
            for batch in by_count(orphans):
                self._server.call([_delete([_id_of(found) for found in batch])], NOT_FOUND)
            yield from records.values()

    def hold(self, blob_ids: Iterable[int]) -> int:
        """Returns the draft that `publish` ends."""
        return self._server.call([self._draft(map(_blob, blob_ids))])[0]["id"]

    def publish(self, records: Sequence[Record], draft_id: int) -> None:
        objects = [
            self._keyed("Record", key, nbytes=size_bytes, expires=expires_at, blob=_blob(blob_id))
            for key, blob_id, size_bytes, expires_at in records
        ]
        (created,) = self._server.call([self._draft(objects)])
        self._server.call([_delete([created["id"]], deep=False), _delete([draft_id])], NOT_FOUND)

    def renew(self, records: Sequence[Record]) -> None:
        """Gives each stored record the expiry that it has here."""
        if records:
            objects = [self._keyed("Renewal", r.key, of=r.blob_id, expires=r.expires_at) for r in records]
            _, created = self._server.call([_delete(list(map(_id_of, objects))), self._draft(objects)])
            self._server.call([_delete([created["id"]], deep=False)], NOT_FOUND)

    def delete(self, keys: Sequence[bytes]) -> None:
        self._server.call([_delete(self._ids(keys))], NOT_FOUND)

    def sweep_drafts(self) -> None:
        """Frees what writers held when they died or lost their connection."""
        for draft in self._list("Draft"):
            dead = draft["pids"] == _pid_namespace() and not psutil.pid_exists(draft["pid"])
            if dead or time.time() - draft["made"] > _ABANDONED_AFTER_S:
                self._server.call([_delete([_id_of(draft)])], NOT_FOUND)

    def _list(self, pattern: str) -> Sequence[Message]:
        reply = self._server.call_slow(request("list_data", pattern=self._prefix + pattern, regex=False, limit=1 << 40))
        return list((reply["content"] or {}).values())

    def _ids(self, keys: Sequence[bytes]) -> Sequence[int]:
        return [self._id(kind, key) for key in keys for kind in ("Record", "Renewal")]

    def _id(self, kind: str, key: bytes) -> int:
        return int.from_bytes(sha256((self._prefix + kind).encode() + key).digest()[:8]) >> 1  # the top bit marks blobs

    def _keyed(self, kind: str, key: bytes, **fields: object) -> Message:
        number, typename = self._id(kind, key), f"{self._prefix}{key.hex()[0]}::{kind}"
        return _object(typename, id=f"o{number:016x}", signature=number, key=key.hex(), **fields)

    def _draft(self, members: Iterable[Message]) -> Message:
        named = {f"member{place}": member for place, member in enumerate(members)}
        draft = _object(self._prefix + "Draft", pid=os.getpid(), pids=_pid_namespace(), made=time.time(), **named)
        return request("create_data", content=draft)


def _records(objects: Iterable[Message]) -> dict[bytes, Record]:
    objects = list(objects)
    renewed: dict[int, float] = {found["of"]: found["expires"] for found in objects if "of" in found}
    records = [
        Record(bytes.fromhex(found["key"]), blob_id, found["nbytes"], renewed.get(blob_id) or found["expires"])
        for found in objects
        if "blob" in found and (blob_id := _id_of(found["blob"]))
    ]
    return {record.key: record for record in records}


def _object(typename: str, **fields: object) -> Message:
    return {"typename": typename, "instance_id": 0, "transient": True, **fields}


def _blob(blob_id: int) -> Message:
    return _object("vineyard::Blob", id=f"o{blob_id:016x}")


def _id_of(found: Message) -> int:
    return int(found["id"][1:], 16)


def _delete(ids: Sequence[int], deep: bool = True) -> Message:
    """A deep delete takes along the members that no other object has."""
    return request("del_data", id=ids, force=False, deep=deep, memory_trim=False, fastpath=False)


def _pid_namespace() -> str:
    """A process id says nothing about a writer in another container."""
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""
