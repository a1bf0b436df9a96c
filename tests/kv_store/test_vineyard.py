import gc
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kv_store.buffer import KVBuffer
from kv_store.chunk_format import stored_bytes
from kv_store.connectors.vineyard_ipc import VineyardConnection, request
from kv_store.ledger import Claim, Ledger
from tests.support.chunks import fill, get, kinds, make_chunks, put
from tests.support.clusters import wait_until
from tests.support.stores import running_store, vineyard_used_bytes

DIE_IN_MID_PUT = """
import os, signal, sys
from kv_store import Item, StoreSpec
from kv_store.factory import open_connector
connector = open_connector(StoreSpec(sys.argv[1], 1, timeout_s=30))
connector.put([Item(bytes(32), 5 << 20)], lambda *_: os.kill(os.getpid(), signal.SIGKILL), 60)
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
            connector.delete(ledger.take_doomed())
            assert kinds(buffer.insert(chunks[:1], lambda *_: False)) == ["unreadable"]
            assert put(buffer, chunks) == get(buffer, chunks) == [None] * 4
            for claim in claims if turn % 5 else ():  # a cancelled request confirms nothing
                ledger.confirm(claim)
            ledger.release(turn)
        ledger.clear()
        connector.delete(ledger.take_doomed())
    assert vineyard_used_bytes(store) == 0
    server = VineyardConnection(store.spec.url.removeprefix("vineyard://"), 30)
    assert server.call([request("list_data", pattern="*", regex=False, limit=9)])[0]["content"] is None
    server.close()


def test_the_loser_of_a_race_frees_its_blob(store):
    with store.connector() as connector:
        buffer, chunks = KVBuffer(connector, 60), make_chunks([1])
        assert buffer.insert(chunks, lambda *both: put(buffer, chunks) and fill(*both)) == [None]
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
        assert buffer.insert(chunks, lambda *both: connector.scan() or fill(*both)) == [None]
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

        assert kinds(buffer.drop_select(chunks, overwrite)) == ["missing"]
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
