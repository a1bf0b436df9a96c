"""These tests check that one slow or broken store call harms nothing else, and that pins outlive expiry."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from kv_store import Item
from kv_store.connectors.file import FileConnector
from router.calls import PinPrefix
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, wait_until
from tests.support.store_checks import ask, assert_healthy, new_prompt, wait_for_state
from tests.support.stores import running_store


@pytest.fixture(scope="module")
def local():
    with running_store("file") as store, LocalCluster(tiny_checkpoint(), stores=[store.spec], dtype="float32") as own:
        yield own


@contextmanager
def first_call_blocked(method):
    """Block the next call of a connector's method that names a chunk, and yield an event that it has begun."""
    call, first, begun, go_on = getattr(FileConnector, method), threading.Lock(), threading.Event(), threading.Event()

    def blocked(self, chunks, *more):
        if chunks and first.acquire(blocking=False):
            begun.set()
            go_on.wait()
        return call(self, chunks, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileConnector, method, blocked)
        try:
            yield begun
        finally:
            go_on.set()


@pytest.mark.parametrize("method", ["touch", "delete", "put", "get"])
def test_a_slow_store_call_holds_up_no_other_request(local, method):
    with first_call_blocked(method) as begun:
        slow = local.submit(new_prompt(150), 4)
        assert begun.wait(60)
        route = local.generate(new_prompt(150), 4, timeout_s=20).route
        assert (route.transferred_tokens, route.recomputed_tokens) == (150, 0)
    assert (slow.result().route.transferred_tokens, slow.route.recomputed_tokens) == (150, 0)
    local.wait_until_at_rest()


def test_a_connector_that_raises_is_logged_and_its_tier_recovers(local, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FileConnector, "ping", lambda _: 1 / 0)
        wait_until(lambda: "ZeroDivisionError" in caplog.text, 20)
        wait_for_state(local, "degraded")
        assert ask(local, new_prompt(150)).route.recomputed_tokens == 0
    assert_healthy(local)


def test_a_connector_that_raises_in_a_look_up_fails_no_request(local, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FileConnector, "touch", lambda *_: 1 / 0)
        assert ask(local, new_prompt(150)).route.recomputed_tokens == 0
    assert_healthy(local)


@pytest.mark.parametrize("owned", [True, False])
@pytest.mark.slow
def test_a_pinned_prefix_outlives_expiry_on_every_store(owned):
    with running_store("vineyard") as first, running_store("valkey") as second, running_store("file") as third:
        stores = first, second, third
        for store in stores:
            store.spec = replace(store.spec, ttl_s=3, owned=owned)
        with LocalCluster(tiny_checkpoint(), stores=[store.spec for store in stores], dtype="float32") as local:
            pinned = new_prompt(128)
            assert local.call(local.frontend.call(PinPrefix(pinned))) == 128
            local.wait_until_at_rest()
            for name in list(local.workers):
                local.kill(name)  # Nothing can now compute the prefix again.
            for store in stores:  # This value is written after the pin, so it expires after an unrenewed pin would.
                with store.connector() as connector:
                    assert connector.put([Item(bytes(32), 64)], lambda *_: True, 3) == [None]
            wait_until(lambda: all(chunk.key != bytes(32) for store in stores for chunk in store.scan()))
            assert [len(store.scan()) for store in stores] == [2, 2, 2]
            local.start_worker("prefill-9")
            assert local.generate([*pinned, 5], 1).route.cached_tokens == 128
