"""These tests run the Valkey connector against real sentinels and a real Valkey Cluster."""

import signal
from contextlib import closing
from dataclasses import replace

import pytest
from valkey.crc import key_slot

from kv_store import StoreError
from kv_store.buffer import KVBuffer
from kv_store.factory import open_connector
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.chunks import get, make_chunks, put
from tests.support.local_cluster import LocalCluster
from tests.support.reference import greedy
from tests.support.store_checks import ask, assert_healthy, new_prompt
from tests.support.stores import (
    PASSWORD,
    eventually,
    free_port,
    planned_store,
    running_sentinels,
    running_valkey_cluster,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service():
    with running_sentinels(passwords=("", PASSWORD, "own-secret")) as service:
        yield service


@pytest.fixture(scope="module")
def shards():
    with running_valkey_cluster() as shards:
        yield shards


def name_of(chunk, namespace="clusterctl"):
    return f"{namespace}:v1:{chunk.key.hex()}".encode()


def start_error(text, password=PASSWORD):
    with pytest.raises(StartError) as caught:
        planned_store(text, password).start()
    assert password not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("sentinel", "rest"), [(0, "/2?"), (1, "?db=2&"), (2, "/2?sentinel_password=own-secret&")])
def test_a_sentinel_with_no_password_the_stores_or_its_own_names_the_primary(service, sentinel, rest):
    hosts = f"127.0.0.1:{free_port()},{service.sentinels[sentinel].address}"  # The first sentinel is down.
    store, chunks = planned_store(f"redis+sentinel://{hosts}/kv{rest}timeout=30", PASSWORD), make_chunks([sentinel])
    store.start()
    assert "secret" not in repr(store.spec)
    with closing(open_connector(store.spec)) as connector:
        assert put(KVBuffer(connector, 60), chunks) == get(KVBuffer(connector, 60), chunks) == [None]
    assert service.primary.client.info("keyspace").keys() == {"db2"}


def test_a_mistake_about_the_kind_of_server_or_the_service_is_named(service, shards):
    sentinel, locked = service.sentinels[1].address, service.sentinels[2].address
    assert "of the service 'other'" in start_error(f"valkey+sentinel://{sentinel}/other?timeout=30")
    assert "refused the password" in start_error(f"valkey+sentinel://{locked}/kv?timeout=30")
    assert "Connection refused" in start_error(f"valkey+sentinel://127.0.0.1:{free_port()}/kv?timeout=30")
    assert "write valkey+sentinel://" in start_error(f"valkey://{sentinel}?timeout=30")
    assert "write valkey+cluster://" in start_error(f"valkey://{shards.nodes[0].address}?timeout=30")
    assert "write valkey://" in start_error(f"valkey+cluster://{service.primary.address}?timeout=30")


def test_a_planned_failover_is_followed_though_the_old_primary_still_takes_writes():
    with running_sentinels(passwords=[""]) as service, closing(open_connector(service.spec)) as connector:
        buffer, (old, new) = KVBuffer(connector, 600), make_chunks(range(2))
        put(buffer, [old])
        eventually(lambda: service.replica.client.exists(name_of(old)))
        service.sentinels[0].client.sentinel_failover("kv")
        eventually(lambda: service.replica.client.role()[0] == b"master")
        service.primary.run("CONFIG", "SET", "replica-read-only", "no")
        eventually(lambda: put(buffer, [new]) == [None] and service.replica.client.exists(name_of(new)))
        assert get(buffer, [old, new]) == [None, None]


def test_a_failover_under_traffic_fails_no_request_and_hand_offs_resume():
    model = tiny_checkpoint()
    with (
        running_sentinels(passwords=[""], down_after_ms=1000) as service,
        LocalCluster(model, stores=[service.spec], dtype="float32") as cluster,
    ):
        old = new_prompt(150)
        assert ask(cluster, old).route.transferred_tokens == 150
        eventually(lambda: service.replica.client.dbsize() == 2)
        prompts = [new_prompt(400) for _ in range(8)]
        streams = [cluster.submit(prompt, 4) for prompt in prompts]
        streams[0].wait_for(1)
        service.primary.kill()
        assert [stream.result().token_ids for stream in streams] == [greedy(model, p, 4) for p in prompts]
        eventually(lambda: ask(cluster, new_prompt(150)).route.transferred_tokens == 150)
        assert_healthy(cluster)
        cluster.forget_on_workers()
        assert ask(cluster, old).route.cached_tokens == 128


def test_calls_span_the_slots_and_nodes_of_a_cluster(shards):
    chunks = make_chunks(range(400), 100) + make_chunks([-1, -2], 1_500_000)
    keys = [chunk.key for chunk in chunks]
    with closing(open_connector(replace(shards.spec, namespace="span"))) as connector:
        buffer = KVBuffer(connector, 60)
        assert put(buffer, chunks[::2]) == [None] * 201
        assert all(node.client.keys("span:*") for node in shards.nodes)
        assert get(buffer, chunks) == [None, "missing"] * 201
        assert connector.touch(keys, 60) == [True, False] * 201
        assert sorted(stored.key for stored in connector.scan()) == sorted(keys[::2])
        connector.delete(keys)
        assert not any(node.client.keys("span:*") for node in shards.nodes)


def test_a_slot_is_followed_while_it_migrates_and_after_it_has_moved(shards, monkeypatch):
    monkeypatch.setattr("kv_store.connectors.valkey.topology.REFRESH_INTERVAL_S", 600)  # Only redirects can tell.
    chunks = make_chunks(range(20), 200_000)
    name = name_of(chunks[7], "move")
    with closing(open_connector(replace(shards.spec, namespace="move"))) as connector:
        buffer, slot = KVBuffer(connector, 600), key_slot(name)
        put(buffer, chunks)
        target, *_, source = sorted(shards.nodes, key=lambda node: len(node.client.keys(name)))
        target.run("CLUSTER", "SETSLOT", slot, "IMPORTING", source.id)
        source.run("CLUSTER", "SETSLOT", slot, "MIGRATING", target.id)
        names = source.run("CLUSTER", "GETKEYSINSLOT", slot, 100)
        source.client.migrate("127.0.0.1", target.port, names, 0, 30_000, auth=PASSWORD)
        assert get(buffer, chunks) == put(buffer, chunks) == [None] * 20
        assert len(connector.scan()) == 20
        for node in (target, source):
            node.run("CLUSTER", "SETSLOT", slot, "NODE", target.id)
        assert get(buffer, chunks) == get(buffer, chunks) == [None] * 20
        errors = source.client.info("errorstats")
        assert errors["errorstat_ASK"]["count"] >= 2
        assert errors["errorstat_MOVED"]["count"] == 1


def test_one_hung_primary_fails_the_ping_of_a_cluster(shards):
    with closing(open_connector(replace(shards.spec, timeout_s=1.0))) as connector:
        eventually(lambda: connector.ping() is None)
        shards.nodes[2].process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(StoreError, match="did not answer"):
                connector.ping()
        finally:
            shards.nodes[2].process.send_signal(signal.SIGCONT)
        eventually(lambda: connector.ping() is None)


def test_a_cluster_carries_hand_offs_and_hits(shards):
    with LocalCluster(tiny_checkpoint(), stores=[shards.spec], dtype="float32") as cluster:
        assert_healthy(cluster)
