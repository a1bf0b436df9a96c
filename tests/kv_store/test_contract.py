"""These tests hold every connector to its promises, on its real store."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import numpy as np
import pytest

from kv_store import Item, StoreError
from kv_store.buffer import PAUSE_S, KVBuffer
from kv_store.chunk_format import stored_bytes
from tests.support.chunks import fill, get, kinds, make_chunks, put
from tests.support.stores import KINDS, running_store

TTL_S = 600.0
namespaces = (f"test{number}" for number in itertools.count())


@pytest.fixture(scope="module", params=KINDS)
def store(request):
    with running_store(request.param, ttl_s=TTL_S) as store:
        yield store


@pytest.fixture
def connector(store):
    with store.connector(namespace=next(namespaces)) as connector:
        yield connector


@pytest.fixture
def buffer(connector):
    return KVBuffer(connector, TTL_S)


def keys(chunks):
    return [chunk.key for chunk in chunks]


def test_chunks_of_any_size_come_back_through_another_connection(store, connector, buffer):
    sizes = (1, 63, 4096, 65_537, 1_474_560, 5_000_000, 2)
    chunks = [make_chunks([size], size)[0] for size in sizes]
    assert put(buffer, chunks) == [None] * len(sizes)
    with store.connector(namespace=connector.spec.namespace) as other:
        assert get(KVBuffer(other, TTL_S), chunks) == [None] * len(sizes)


def test_each_key_has_its_own_result_in_a_long_call(connector, buffer):
    chunks = make_chunks(range(1200), 100)
    assert put(buffer, chunks[::2]) == [None] * 600
    assert get(buffer, chunks) == [None, "missing"] * 600
    assert connector.touch(keys(chunks), TTL_S) == [True, False] * 600
    assert {(key, size) for key, size, _ in connector.scan()} == {(c.key, stored_bytes(100)) for c in chunks[::2]}
    connector.delete(keys(chunks))
    assert connector.scan() == []


def test_empty_calls_and_repeated_keys_are_harmless(connector, buffer):
    assert put(buffer, []) == get(buffer, []) == []
    connector.touch([], TTL_S)
    connector.delete([])
    twice = make_chunks([1, 1])
    assert put(buffer, twice) == get(buffer, twice) == [None, None]
    connector.delete(keys(twice))
    assert connector.scan() == []


def test_payloads_are_aligned(buffer):
    chunks, addresses = make_chunks(range(3), 1001), []

    def note(chunk, view):
        addresses.append(np.frombuffer(view, np.uint8).ctypes.data)
        return True

    buffer.put(chunks, note)
    buffer.get(chunks, note)
    assert [address % 64 for address in addresses] == [0] * 6


def test_a_chunk_that_cannot_be_filled_is_not_stored(buffer):
    good, declined, broken, last = chunks = make_chunks(range(4))

    def picky(chunk, view):
        if chunk == broken:
            raise RuntimeError("the device is gone")
        return fill(chunk, view) and chunk != declined

    assert kinds(buffer.put(chunks, picky)) == [None, "unreadable", "unreadable", None]
    assert get(buffer, [good, declined, broken, last]) == [None, "missing", "missing", None]


def test_a_consumer_that_raises_harms_no_other_chunk(buffer):
    chunks = make_chunks(range(3))
    put(buffer, chunks)
    assert kinds(buffer.get(chunks, lambda chunk, _: 1 / (chunk != chunks[1]))) == [None, "unreadable", None]


def test_two_writers_of_one_key_both_succeed_and_leave_one_value(connector, buffer):
    chunks, both_filling = make_chunks([1]), Barrier(2, timeout=30)

    def fill_together(chunk, view):
        both_filling.wait()
        return fill(chunk, view)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: buffer.put(chunks, fill_together), range(2))) == [[None], [None]]
    assert put(buffer, chunks) == get(buffer, chunks) == [None]
    assert len(connector.scan()) == 1


def test_racing_puts_gets_and_deletes_never_give_wrong_bytes(connector, buffer):
    chunks = make_chunks(range(6), 100_000)

    def churn(thread):
        outcomes = set()
        for turn in range(25):
            outcomes.update(put(buffer, chunks), get(buffer, chunks))
            connector.touch(keys(chunks), TTL_S + 100 * turn)
            connector.delete(keys(chunks[(thread + turn) % 3 :: 3]))
        return outcomes

    with ThreadPoolExecutor() as pool:
        assert set().union(*pool.map(churn, range(4))) <= {None, "missing"}
    assert put(buffer, chunks) == get(buffer, chunks) == [None] * 6
    assert len(connector.scan()) == 6


def test_a_damaged_chunk_is_never_consumed_and_can_be_replaced(store):
    with store.connector() as connector:
        buffer, chunks, seen = KVBuffer(connector, TTL_S), make_chunks(range(3)), []
        put(buffer, chunks)
        store.damage(chunks[1].key)
        assert kinds(buffer.get(chunks, lambda chunk, _: seen.append(chunk))) == [None, "damaged", None]
        assert chunks[1] not in seen
        connector.delete([chunks[1].key])
        assert put(buffer, chunks) == get(buffer, chunks) == [None] * 3


@pytest.mark.parametrize("size", [999, 1001])
def test_a_value_of_another_size_is_damaged(buffer, size):
    put(buffer, make_chunks([1], size) + make_chunks([2]))
    assert get(buffer, make_chunks([1, 2])) == ["damaged", None]


def test_namespaces_are_apart(store, connector, buffer):
    chunks = make_chunks(range(2))
    put(buffer, chunks)
    with store.connector(namespace=connector.spec.namespace[:-1]) as other:
        assert get(KVBuffer(other, TTL_S), chunks) == ["missing"] * 2
        assert other.scan() == []
        other.delete(keys(chunks))
    assert get(buffer, chunks) == [None] * 2


def test_any_use_sets_when_a_chunk_expires(connector, buffer):
    brief = KVBuffer(connector, 0.01)
    by_put, by_get, by_touch, renewed = chunks = make_chunks(range(4))
    put(buffer, chunks)
    put(brief, [by_put])
    assert get(brief, [by_get]) == [None]
    connector.touch([by_touch.key, renewed.key], 300)
    connector.touch([by_touch.key], 0.01)
    time.sleep(0.05)
    assert connector.touch(keys(chunks), TTL_S) == [False] * 3 + [True]
    assert get(buffer, chunks) == ["missing"] * 3 + [None]
    assert keys(connector.scan()) == [renewed.key]


def test_a_scan_tells_the_order_of_use(connector, buffer):
    chunks = make_chunks(range(3))
    put(buffer, chunks)
    # A use with a longer life stands for a later one.
    get(KVBuffer(connector, TTL_S + 100), chunks[1:2])
    connector.touch([chunks[0].key], TTL_S + 200)
    scan = sorted(connector.scan(), key=lambda stored: stored.last_use)
    assert keys(scan) == keys(chunks[::-1])
    assert scan[0].last_use == pytest.approx(time.time(), abs=60)


def test_every_call_gives_up_on_a_hung_store_and_works_after(store):
    (chunk,), calls = make_chunks([77]), []
    item = Item(chunk.key, 2_000_000)  # more than a socket's buffer
    with ExitStack() as stack:
        for call in (
            lambda connector: connector.put([item], lambda *_: True, TTL_S),
            lambda connector: connector.delete([chunk.key]),
            lambda connector: connector.scan(),
            lambda connector: connector.ping(),
        ):
            calls.append((call, stack.enter_context(store.connector(timeout_s=0.2))))
        with store.connector(timeout_s=0.2) as connector, store.hung():
            if store.spec.kind != "file":  # a folder's reads take no lock
                calls.append((lambda connector: connector.get([item], print, TTL_S), connector))
                calls.append((lambda connector: connector.touch([chunk.key], TTL_S), connector))
            for call, own in calls:
                with pytest.raises(StoreError, match=r"did not answer within 0\.2 s"):
                    call(own)
        buffer, deadline = KVBuffer(calls[0][1], TTL_S), time.monotonic() + 60
        while put(buffer, make_chunks([78])) != [None]:
            assert time.monotonic() < deadline
            time.sleep(PAUSE_S)


def test_an_open_connection_gives_up_too(store):
    with store.connector(timeout_s=1.0) as connector:
        buffer = KVBuffer(connector, TTL_S)
        put(buffer, make_chunks([80]))
        with store.hung():
            assert put(buffer, make_chunks([81, 82], 2_000_000)) == ["unavailable"] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_restart_between_two_calls_fails_neither(kind):
    with running_store(kind) as store, store.connector() as connector:
        buffer, chunks = KVBuffer(connector, TTL_S), make_chunks(range(2))
        assert put(buffer, chunks) == [None] * 2
        store.start()
        assert get(buffer, chunks) == ["missing"] * 2
        assert put(buffer, chunks) == get(buffer, chunks) == [None] * 2


@pytest.mark.parametrize("kind", ["vineyard", "valkey"])
def test_a_server_killed_in_mid_put_is_unavailable_until_it_is_back(kind):
    with running_store(kind) as store, store.connector() as connector:
        buffer, chunks = KVBuffer(connector, TTL_S), make_chunks([1], 2_000_000)
        assert kinds(buffer.put(chunks, lambda *both: store.kill() or fill(*both))) == ["unavailable"]
        with pytest.raises(StoreError, match="refused"):
            connector.ping()
        store.start()
        time.sleep(PAUSE_S)
        assert put(buffer, chunks) == get(buffer, chunks) == [None]


@pytest.mark.parametrize(
    ("kind", "settings", "limit"),
    [("vineyard", ["--size=6M"], "store full"), ("valkey", ["maxmemory 6mb"], "maxmemory"), ("file", [], "store full")],
)
def test_what_does_not_fit_is_refused_by_the_limits_name(kind, settings, limit):
    with running_store(kind, 6 << 20, settings) as store, store.connector() as connector:
        buffer, chunks = KVBuffer(connector, TTL_S), make_chunks([1]) + make_chunks([2], 8 << 20)
        small, large = buffer.put(chunks, fill)
        assert small is None
        assert large.kind == "refused"
        assert limit in large.detail
        assert get(buffer, chunks) == [None, "missing"]
