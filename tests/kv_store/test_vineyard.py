import gc
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path

import pytest

from kv_store import StoreError, StoreSpec
from kv_store.buffer import KVBuffer
from kv_store.chunk_format import stored_bytes
from kv_store.connectors.vineyard.catalog import Catalog
from kv_store.connectors.vineyard.ipc import VineyardConnection, request
from kv_store.factory import open_connector
from kv_store.ledger import Claim, Ledger
from llm_engine.spec.errors import StartError
from tests.support.chunks import fill, get, kinds, make_chunks, payload, put
from tests.support.clusters import wait_until
from tests.support.stores import eventually, planned_store, running_store, vineyard_used_bytes

DIE_IN_MID_PUT = """
import os, signal, sys
from kv_store import Item, StoreSpec
from kv_store.factory import open_connector
connector = open_connector(StoreSpec(sys.argv[1], 1, timeout_s=30))
connector.put([Item(bytes(32), 5 << 20)], lambda *_: os.kill(os.getpid(), signal.SIGKILL), 60)
"""
OFFICIAL_CLIENT = """
import hashlib, json, sys, vineyard
client = vineyard.connect(sys.argv[1])
for _ in sys.stdin:
    listed = [found.meta for found in client.list_objects("*", limit=1000)]
    records = [meta for meta in listed if meta.typename.endswith("::Record")]
    blobs = {meta["key"]: client.get_blob(meta["blob"].id) for meta in records}
    digests = {key: hashlib.sha256(memoryview(blob)[64:]).hexdigest() for key, blob in blobs.items()}
    print(json.dumps(digests), flush=True)
"""


@pytest.fixture
def store():
    with running_store("vineyard", 6 << 20, ["--size=9M"]) as store:
        yield store


def test_ten_times_the_capacity_passes_through_and_leaves_nothing(store):
    ledger = Ledger(store.spec.capacity_bytes)
    with store.connector() as connector:
        buffer = KVBuffer(connector, 60)
        for turn in range(70):
            chunks = make_chunks(range(4 * turn, 4 * turn + 3), 300_000) + make_chunks([-turn - 1], 4096 * turn + 1)
            claims = [Claim(chunk.key, stored_bytes(chunk.payload_bytes), chunk != chunks[-1]) for chunk in chunks]
            assert ledger.lease(turn, claims, 0.0)
            connector.delete(ledger.take_deletes())
            assert kinds(buffer.put(chunks[:1], lambda *_: False)) == ["unreadable"]
            assert put(buffer, chunks) == get(buffer, chunks) == [None] * 4
            for claim in claims if turn % 5 else ():  # a cancelled request confirms nothing
                ledger.confirm(claim)
            ledger.release(turn)
        ledger.clear()
        connector.delete(ledger.take_deletes())
    assert vineyard_used_bytes(store) == 0
    server = VineyardConnection(store.spec.url.removeprefix("vineyard://"), 30)
    assert server.call([request("list_data", pattern="*", regex=False, limit=9)])[0]["content"] is None
    server.close()


def test_the_loser_of_a_race_frees_its_blob(store):
    with store.connector() as connector:
        buffer, chunks = KVBuffer(connector, 60), make_chunks([1])
        assert buffer.put(chunks, lambda *both: put(buffer, chunks) and fill(*both)) == [None]
    assert vineyard_used_bytes(store) == stored_bytes(1000)


@pytest.mark.parametrize("found_by", ["scan", "a full store"])
def test_what_a_dead_writer_held_is_freed(store, found_by):
    assert subprocess.run([sys.executable, "-c", DIE_IN_MID_PUT, store.spec.url]).returncode == -signal.SIGKILL
    assert vineyard_used_bytes(store) == 5 << 20
    with store.connector() as connector:
        if found_by == "scan":
            assert connector.scan() == []
            assert vineyard_used_bytes(store) == 0
        else:
            assert put(KVBuffer(connector, 60), make_chunks([1], 5 << 20)) == [None]


def test_a_sweep_spares_a_live_writer(store):
    with store.connector() as connector:
        buffer, chunks = KVBuffer(connector, 60), make_chunks([1])
        assert buffer.put(chunks, lambda *both: connector.scan() or fill(*both)) == [None]
        assert get(buffer, chunks) == [None]


def test_a_chunk_whose_memory_is_reused_in_mid_read_fails(store):
    with store.connector() as connector:
        buffer, chunks, changed = KVBuffer(connector, 60), make_chunks([1]), []
        put(buffer, chunks)

        def overwrite(chunk, view):
            before = bytes(view)
            connector.delete([chunk.key])
            put(buffer, make_chunks([2]))
            changed.append(bytes(view) != before)

        assert kinds(buffer.get(chunks, overwrite)) == ["missing"]
        assert changed == [True]


def test_a_dead_servers_memory_is_unmapped(store):
    def mapped():
        gc.collect()
        return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "vineyard-bulk" in line}

    others = mapped()
    with store.connector() as connector:
        put(KVBuffer(connector, 60), make_chunks([1]))
        (old,) = mapped() - others
        store.start()
        connector.ping()
        wait_until(lambda: old not in mapped())


def test_the_official_client_lists_and_reads_our_chunks_while_we_write(store):
    arguments = [sys.executable, "-c", OFFICIAL_CLIENT, store.spec.url.removeprefix("vineyard://")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, **pipes) as official, store.connector() as connector:

        def read_all():
            print(file=official.stdin, flush=True)
            return json.loads(official.stdout.readline())

        def digests(chunks):
            return {chunk.key.hex(): sha256(payload(chunk)).hexdigest() for chunk in chunks}

        buffer, old, new, seen = KVBuffer(connector, 60), make_chunks(range(3)), make_chunks([7]), []
        put(buffer, old)
        connector.touch([old[0].key], 600)
        assert buffer.put(new, lambda *both: seen.append(read_all()) or fill(*both)) == [None]
        assert seen == [digests(old)]
        assert read_all() == digests(old + new)


def test_unsealed_chunks_are_read_too(store):
    chunks = make_chunks(range(3))
    with store.connector(owned=True, capacity_bytes=1 << 40) as large, store.connector() as connector:
        put(KVBuffer(large, 60), chunks)
        assert get(KVBuffer(connector, 60), chunks) == [None] * 3
    with closing(VineyardConnection(store.spec.url.removeprefix("vineyard://"), 30)) as server:
        (record,) = Catalog(server, "clusterctl").find([chunks[0].key]).values()
        with pytest.raises(ValueError, match="blob"):
            server.call([request("get_buffers", num=1, unsafe=False, **{"0": record.blob_id})])


def test_a_server_that_asks_for_a_password_gets_it(tmp_path, monkeypatch):
    # vineyardd checks a login by running `htpasswd -v -b FILE USER PASSWORD`.
    (tmp_path / "users").write_text("me:hunter2\n")
    (tmp_path / "htpasswd").write_text('#!/bin/sh\ngrep -qx "$4:$5" "$3"\n')
    (tmp_path / "htpasswd").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("cluster.stores.servers.Store._wait_for_answer", lambda _: None)  # It would not log in.
    with running_store("vineyard", settings=[f"--htpasswd={tmp_path}/users"], owned=True) as server:
        path = server.spec.url.removeprefix("vineyard://")
        spec, chunks = planned_store(f"vineyard://me:hunter2@{path}?timeout=30").spec, make_chunks([1])
        assert "hunter2" not in repr(spec)
        with closing(open_connector(spec)) as connector:
            eventually(lambda: connector.ping() is None)
            assert put(KVBuffer(connector, 60), chunks) == get(KVBuffer(connector, 60), chunks) == [None]
        with pytest.raises(StartError, match="if it needs a login"):
            planned_store(f"vineyard://{path}?timeout=30").start()
        with pytest.raises(StartError, match="refused the password of the user 'me'") as caught:
            planned_store(f"vineyard://{path}?username=me&timeout=30", "hunter3").start()
        assert "hunter3" not in str(caught.value)


@contextmanager
def scripted_vineyardd(path, *replies):
    """Answer one client's requests with `replies`, and yield the list that the requests are added to."""

    def serve():
        with listener.accept()[0] as peer, peer.makefile("rb") as reader:
            for body in map(str.encode, map(json.dumps, replies)):
                requests.append(json.loads(reader.read(*struct.unpack("=Q", reader.read(8)))))
                peer.sendall(struct.pack("=Q", len(body)) + body)

    requests = []
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield requests


def test_a_server_of_another_version_is_refused_by_name(tmp_path_factory):
    path = tmp_path_factory.mktemp("v") / "s"
    with (
        scripted_vineyardd(path, {"version": "0.19.3", "instance_id": 0}),
        pytest.raises(StoreError, match=r"version '0\.19\.3', but clusterctl needs 0\.24"),
    ):
        open_connector(StoreSpec(f"vineyard://{path}", 1, timeout_s=30)).ping()


def test_objects_carry_the_servers_instance_id(tmp_path_factory):
    path = tmp_path_factory.mktemp("v") / "s"
    with (
        scripted_vineyardd(path, {"version": "0.24.4", "instance_id": 7}, {"id": 1}) as requests,
        closing(VineyardConnection(str(path), 30)) as server,
    ):
        Catalog(server, "clusterctl").hold([1 << 63], sealed=[])
    draft = requests[1]["content"]
    assert (draft["instance_id"], draft["member0"]["instance_id"]) == (7, 7)
