"""The buffer and the factory, over a connector from another package."""

import time

import pytest

from kv_store import StoreSpec
from kv_store.buffer import PAUSE_S, KVBuffer
from kv_store.factory import open_connector
from tests.support.chunks import fill, get, make_chunks, put

PLUGIN = """
from kv_store import Connector, StoreError

class Flaky(Connector):
    calls, error = 0, StoreError("it is down")

    def put(self, items, fill, ttl_s):
        self.calls += 1
        if self.error:
            raise self.error
        return [None] * len(items)

    get = put
    touch = delete = scan = ping = close = None
"""


@pytest.fixture
def connector(tmp_path, monkeypatch):
    (tmp_path / "flaky_store.py").write_text(PLUGIN)
    package = tmp_path / "flaky-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: flaky\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[clusterctl.connectors]\nflaky = flaky_store:Flaky\n")
    monkeypatch.syspath_prepend(tmp_path)
    return open_connector(StoreSpec("flaky://", 1 << 20))


def test_after_an_outage_calls_fail_at_once_for_a_while(connector, monkeypatch):
    buffer, chunks, now = KVBuffer(connector, 60), make_chunks(range(2)), time.monotonic()
    monkeypatch.setattr("kv_store.buffer.time", type("Clock", (), {"monotonic": lambda: now}))
    assert put(buffer, chunks) == get(buffer, chunks) == ["unavailable"] * 2
    assert connector.calls == 1
    connector.error, now = None, now + PAUSE_S
    assert put(buffer, chunks) == [None] * 2


def test_a_bug_in_a_connector_is_an_outage(connector):
    connector.error = KeyError("oops")
    (failure,) = KVBuffer(connector, 60).put(make_chunks([1]), fill)
    assert failure == ("unavailable", "the connector raised KeyError")


def test_success_without_bytes_is_a_miss(connector):
    connector.error = None
    assert get(KVBuffer(connector, 60), make_chunks([1])) == ["missing"]
