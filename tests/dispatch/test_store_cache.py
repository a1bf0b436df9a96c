"""These tests use the stores as a prefix cache. Every answer is compared with that of Transformers."""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, wait_until
from tests.support.store_checks import ask, new_prompt
from tests.support.stores import KINDS, running_store, valkey_client, vineyard_used_bytes

CHUNK_BYTES = 64 + 64 * 512  # of the tiny Llama in float32
OTHER_PROCESS = """
import sys
from kv_store import StoreSpec
from tests.support.local_cluster import LocalCluster
with LocalCluster(sys.argv[1], stores=[StoreSpec(sys.argv[2], 1 << 24, timeout_s=30)], dtype="float32") as cluster:
    cluster.generate(range(3, 203))
    cluster.wait_until_at_rest()
"""


def cluster_on(*stores, family="llama", dtype="float32", **options):
    stores = [getattr(store, "spec", store) for store in stores]
    return LocalCluster(tiny_checkpoint(family), stores=stores, dtype=dtype, **options)


def hit_tokens(cluster):
    return [store.hit_tokens for store in cluster.status().stores]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_hit_gives_the_cold_tokens_and_covers_an_earlier_answer(kind):
    with cluster_on(kind) as cluster:
        question = new_prompt(150)
        cold = ask(cluster, question, 50)
        assert (cold.route.cached_tokens, cold.route.transferred_tokens, cold.route.recomputed_tokens) == (0, 150, 0)
        cluster.forget_on_workers()
        assert ask(cluster, question).route.cached_tokens == 128
        cluster.forget_on_workers()
        next_turn = ask(cluster, question + cold.token_ids + new_prompt(9))
        assert (next_turn.route.cached_tokens, next_turn.route.recomputed_tokens) == (192, 0)
        assert hit_tokens(cluster) == [128 + 192]
        cluster.forget_on_workers()
        assert ask(cluster, question, cache_salt="another tenant").route.cached_tokens == 0
        wait_until(lambda: {stored.size_bytes for stored in cluster.stores[0].scan()} == {CHUNK_BYTES})  # no tails


def test_a_second_question_about_a_document_hits_on_a_hybrid_model():
    with cluster_on("vineyard", family="ministral") as cluster:
        document = new_prompt(200)
        assert ask(cluster, document + new_prompt(130)).route.recomputed_tokens == 0
        cluster.forget_on_workers()
        route = ask(cluster, document + new_prompt(20)).route
        assert (route.cached_tokens, route.recomputed_tokens) == (192, 0)


def test_the_disk_serves_what_memory_has_lost_and_refills_it():
    with (
        running_store("vineyard", 5 * CHUNK_BYTES, owned=True) as memory,
        running_store("file") as disk,
        cluster_on(memory, disk) as cluster,
    ):
        first = new_prompt(270)
        ask(cluster, first)
        ask(cluster, new_prompt(270))
        for hits in ([0, 256], [256, 256]):
            cluster.forget_on_workers()
            assert ask(cluster, first).route.recomputed_tokens == 0
            assert hit_tokens(cluster) == hits


def test_a_full_store_loses_tails_before_heads():
    with running_store("file", 7 * CHUNK_BYTES) as store:
        first = new_prompt(270)
        with cluster_on(store) as cluster:
            ask(cluster, first)
            ask(cluster, new_prompt(270))
            cluster.forget_on_workers()
            assert ask(cluster, first).route.cached_tokens == 128


def test_tails_go_before_heads_after_a_restart_too():
    with running_store("file") as store:
        prompt = new_prompt(270)
        with cluster_on(store) as cluster:
            ask(cluster, prompt)
        with cluster_on(replace(store.spec, capacity_bytes=2 * CHUNK_BYTES)) as cluster:
            assert ask(cluster, prompt).route.cached_tokens == 128


@pytest.mark.parametrize("kind", KINDS)
def test_a_users_store_outlives_the_cluster(kind):
    with running_store(kind) as store:
        prompt = new_prompt(200)
        for cached in (0, 192):
            with cluster_on(store) as cluster:
                assert cluster.status().stores[0].cached_bytes == cached // 64 * CHUNK_BYTES
                route = ask(cluster, prompt).route
                assert (route.cached_tokens, route.recomputed_tokens) == (cached, 0)


def test_a_process_with_another_hash_seed_finds_the_same_keys():
    with running_store("file") as store:
        arguments = [sys.executable, "-c", OTHER_PROCESS, tiny_checkpoint(), store.spec.url]
        subprocess.run(arguments, env=os.environ | {"PYTHONHASHSEED": "12345"}, check=True)
        with cluster_on(store) as cluster:
            assert ask(cluster, list(range(3, 203))).route.cached_tokens == 192


def test_a_cluster_in_another_dtype_takes_no_hit():
    prompt = new_prompt(200)
    with running_store("file") as store:
        with cluster_on(store) as cluster:
            ask(cluster, prompt)
        replies = []
        for tier in (store, "file"):
            with cluster_on(tier, dtype="bfloat16") as cluster:
                replies.append(cluster.generate(prompt))
                cluster.wait_until_at_rest()
        assert len(store.scan()) == 3 + 3  # under keys of their own
    assert (replies[0].route.cached_tokens, replies[0].route.recomputed_tokens) == (0, 0)
    assert replies[0].token_ids == replies[1].token_ids


def test_two_clusters_share_one_folder_and_its_budget():
    with running_store("file", 12 * CHUNK_BYTES) as store, ExitStack() as stack:
        first, second = (stack.enter_context(cluster_on(store)) for _ in range(2))
        prompt = new_prompt(200)
        ask(first, prompt)
        assert ask(second, prompt).route.cached_tokens == 192
        for cluster in (first, second) * 4:
            assert ask(cluster, new_prompt(200)).route.recomputed_tokens == 0
            assert sum(stored.size_bytes for stored in store.scan()) <= store.spec.capacity_bytes
        first.forget_on_workers()
        route = ask(first, prompt).route  # its ledger still lists what the folder has dropped
        assert (route.cached_tokens, route.recomputed_tokens) == (0, 0)


def test_clearing_spares_other_namespaces_and_the_users_keys():
    with running_store("valkey") as store, valkey_client(store) as client:
        client.set("mine", "text")
        with cluster_on(replace(store.spec, namespace="other")) as cluster:
            ask(cluster, new_prompt(70))
        wait_until(lambda: client.dbsize() == 2)
        before = set(client.keys())
        with cluster_on(store) as cluster:
            ask(cluster, new_prompt(200))
            cluster.call(cluster.router.cache.clear())
        assert set(client.keys()) == before


@pytest.mark.parametrize("store_cache", [True, False])
def test_ten_times_the_capacity_with_cancels_leaves_only_the_cache_in_vineyard(store_cache):
    capacity = 12 * CHUNK_BYTES
    with running_store("vineyard", capacity, [f"--size={2 * capacity}"], owned=True) as store:
        with cluster_on(store, store_cache=store_cache) as cluster:
            streams = [cluster.submit(new_prompt(200), 3) for _ in range(48)]
            for number, stream in enumerate(streams):
                if number % 4:
                    assert (stream.result().route.transferred_tokens, stream.route.recomputed_tokens) == (200, 0)
                else:
                    stream.cancel()
            cluster.wait_until_at_rest()
            wait_until(lambda: vineyard_used_bytes(store) == cluster.status().stores[0].cached_bytes)
        assert vineyard_used_bytes(store) <= (capacity if store_cache else 0)
