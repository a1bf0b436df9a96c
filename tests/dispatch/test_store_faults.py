"""A store that is down, full, slow, hung or wrong costs time, never a token."""

import logging
import time
from contextlib import contextmanager

import pytest

from kv_store.connector import StoreError
from kv_store.connectors.file import FileConnector
from kv_store.keys import name_chunks
from llm_engine.cache.layout import Roi
from llm_engine.spec.chain import TokenChain
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, wait_until
from tests.support.reference import greedy
from tests.support.store_checks import ask, assert_healthy, new_prompt, wait_for_state
from tests.support.stores import KINDS, running_store, valkey_client

pytestmark = pytest.mark.slow
SERVERS = ("vineyard", "valkey")


@contextmanager
def cluster_and_store(kind, *arguments, model=None, **spec_fields):
    with (
        running_store(kind, *arguments, **{"owned": True} | spec_fields) as store,
        LocalCluster(model or tiny_checkpoint(), stores=[store.spec], dtype="float32") as cluster,
    ):
        yield cluster, store
        assert len(cluster.status().workers) == 2


def second_chunk_key(cluster, prompt):
    config = cluster.config
    return name_chunks(config.fingerprint, config.layout, TokenChain(prompt), Roi(0, 64, 128))[0].key


@pytest.mark.parametrize(("kind", "harm"), [("vineyard", "damage"), ("valkey", "delete"), ("file", "damage")])
def test_a_bad_middle_chunk_is_computed_again_and_replaced(kind, harm):
    with cluster_and_store(kind) as (cluster, store):
        prompt = new_prompt(200)
        ask(cluster, prompt)
        key = second_chunk_key(cluster, prompt)
        store.damage(key) if harm == "damage" else store.delete([key])
        cluster.forget_on_workers()
        assert ask(cluster, prompt).route.cached_tokens == 64
        cluster.forget_on_workers()
        ask(cluster, prompt)
        cluster.forget_on_workers()
        route = ask(cluster, prompt).route
        assert (route.cached_tokens, route.recomputed_tokens) == (192, 0)


@pytest.mark.parametrize("mode", ["auto", "never"])
def test_a_store_that_is_slower_than_the_worker_is_loaded_from_only_once(mode, monkeypatch):
    get = FileConnector.get
    monkeypatch.setattr(FileConnector, "get", lambda *arguments: time.sleep(1) or get(*arguments))
    with LocalCluster(tiny_checkpoint(), stores=("file",), dtype="float32", disaggregate=mode) as cluster:
        prompt, routes = new_prompt(400), []
        for _ in range(4):
            routes.append(ask(cluster, prompt).route)
            cluster.forget_on_workers()
    assert sum(route.cached_tokens > 0 or route.transferred_tokens > 0 for route in routes) == 1
    assert not routes[-1].disaggregated and not routes[-1].events


def test_a_chunk_damaged_during_its_hand_off_is_recomputed_and_the_route_says_why(monkeypatch):
    put = FileConnector.put

    def put_damaged(self, items, fill, ttl_s):
        def fill_and_flip(index, view):
            filled = fill(index, view)
            view[-1] ^= 1
            return filled

        return put(self, items, fill_and_flip, ttl_s)

    with cluster_and_store("file") as (cluster, _):
        with monkeypatch.context() as patch:
            patch.setattr(FileConnector, "put", put_damaged)
            route = ask(cluster, new_prompt(150)).route
        assert (route.transferred_tokens, route.recomputed_tokens) == (0, 150)
        assert [(event.kind, "checksum" in event.cause) for event in route.events] == [("recompute", True)]
        assert_healthy(cluster)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_restart_under_traffic_fails_nothing_and_transfers_resume(kind):
    with cluster_and_store(kind) as (cluster, store):
        old = new_prompt(150)
        ask(cluster, old)
        prompts = [new_prompt(400) for _ in range(8)]
        streams = [cluster.submit(prompt, 4) for prompt in prompts]
        streams[0].wait_for(1)
        store.kill()
        assert [stream.result().token_ids for stream in streams] == [greedy(tiny_checkpoint(), p, 4) for p in prompts]
        wait_for_state(cluster, "degraded")
        assert cluster.dispatcher.ready
        assert cluster.router.degraded == [f"the {kind} store is not in use"]
        assert ask(cluster, new_prompt(150)).route.transferred_tokens == 0
        store.start()
        assert_healthy(cluster)
        cluster.forget_on_workers()
        route = ask(cluster, old).route
        assert (route.cached_tokens, route.recomputed_tokens) == (0, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_first_request_waits_for_a_hung_store(kind):
    with cluster_and_store(kind, timeout_s=1.5) as (cluster, store):
        with store.hung():
            assert ask(cluster, new_prompt(150)).route.transferred_tokens == 0
            wait_for_state(cluster, "degraded")
            assert "did not answer" in cluster.status().stores[0].last_error
            route = ask(cluster, new_prompt(150)).route
            assert (route.disaggregated, route.recomputed_tokens) == (False, 0)
            assert "did not answer" in route.reason
        assert_healthy(cluster)


def test_a_slow_store_is_left_out_until_it_is_quick_again(monkeypatch):
    with cluster_and_store("file", timeout_s=1.2) as (cluster, _):
        with monkeypatch.context() as patch:
            patch.setattr(FileConnector, "ping", lambda _: time.sleep(0.35))
            wait_for_state(cluster, "degraded")
            assert not ask(cluster, new_prompt(150)).route.disaggregated
        assert_healthy(cluster)


def test_the_next_tier_takes_hand_offs_while_the_first_is_down():
    with LocalCluster(tiny_checkpoint(), stores=["vineyard", "file"], dtype="float32") as cluster:
        prompt = new_prompt(150)
        ask(cluster, prompt)
        cluster.stores[0].kill()
        wait_for_state(cluster, "degraded")
        cluster.forget_on_workers()
        route = ask(cluster, prompt).route
        assert (route.cached_tokens, route.transferred_tokens, route.recomputed_tokens) == (128, 150, 0)


@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
def test_a_valkey_that_is_smaller_than_believed_changes_no_token(policy, caplog):
    with cluster_and_store("valkey", owned=False) as (cluster, store), valkey_client(store) as client:
        ask(cluster, new_prompt(70))  # so that the connections' buffers are counted
        client.config_set("maxmemory", client.info()["used_memory"] + 300_000, "maxmemory-policy", policy)
        prompts = [new_prompt(400) for _ in range(4)]
        for prompt in prompts:
            ask(cluster, prompt)
        cluster.forget_on_workers()
        for prompt in prompts:
            ask(cluster, prompt)
        assert client.info()["evicted_keys"] if policy == "allkeys-lru" else "maxmemory" in caplog.text
        client.config_set("maxmemory", 0)
        assert_healthy(cluster)


def test_kv_larger_than_the_store_is_served_and_the_log_names_the_limit(caplog):
    caplog.set_level(logging.INFO, "clusterctl.requests")
    with cluster_and_store("vineyard", 100_000) as (cluster, _):
        route = ask(cluster, new_prompt(400)).route
        assert (route.disaggregated, route.recomputed_tokens) == (False, 0)
        assert "--store-size" in caplog.text
        assert_healthy(cluster)


def test_a_chunk_larger_than_valkey_takes_is_recomputed_and_the_log_names_the_limit(caplog):
    deep = tiny_checkpoint(num_hidden_layers=64)  # 1 MiB of KV a chunk
    with cluster_and_store("valkey", 64 << 20, ["proto-max-bulk-len 1mb"], model=deep) as (cluster, _):
        assert ask(cluster, new_prompt(70)).route.recomputed_tokens > 0
        wait_until(lambda: "proto-max-bulk-len" in caplog.text)


def test_the_breaker_stays_open_until_the_worker_that_saw_the_fault_tries_again(monkeypatch):
    def fail(*_):
        raise StoreError("gone for a moment")

    monkeypatch.setattr("router.dispatch.kv.tier.CHECK_INTERVAL_S", 0.01)
    with cluster_and_store("file") as (cluster, _):
        prompt = new_prompt(150)
        with monkeypatch.context() as patch:
            patch.setattr(FileConnector, "put", fail)
            assert cluster.generate(new_prompt(150), 4).route.recomputed_tokens == 150
        wait_for_state(cluster, "ready")
        assert ask(cluster, prompt).route.transferred_tokens == 150
