"""Embeddings on real workers: hits from the store, tensor parallelism, a worker's death and a small queue."""

import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.text.embedding import EmbeddingProcessor
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import EmbeddingRequest, RerankRequest
from llm_engine.text.reranking import prepare_pairs
from router.frontend.embeddings import run_all
from router.settings import TenantSettings
from tests.support.embedding_models import TEXTS, embedding_checkpoint, expected_vectors
from tests.support.encoders import DOCUMENTS, QUERY, encoder_checkpoint, expected_scores, logit_reranker
from tests.support.local_cluster import LocalCluster, random_prompt

pytestmark = pytest.mark.slow


def local_cluster(modes="lasttoken", **options):
    return LocalCluster(embedding_checkpoint("qwen3", modes), dtype="float32", token_budget=32, **options)


def submit(cluster, inputs, at_once=16, **fields):
    prepared = EmbeddingProcessor(cluster.config, TextProcessor(cluster.config)).prepare(EmbeddingRequest(inputs))
    return submit_prepared(cluster, prepared, at_once, **fields)


def submit_prepared(cluster, prepared, at_once=16, **fields):
    requests = [replace(each, id=f"{id(prepared)}-{place}", **fields) for place, each in enumerate(prepared)]
    return asyncio.run_coroutine_threadsafe(run_all(requests, cluster.frontend.submit, at_once), cluster.loop)


def embed(cluster, inputs, at_once=16):
    return submit(cluster, inputs, at_once).result(200)


@pytest.mark.parametrize(("modes", "cached_tokens"), [("lasttoken", 128), ("mean", 0)])
def test_the_store_serves_a_prefix_if_the_pooling_allows(modes, cached_tokens):
    with local_cluster(modes) as cluster:
        [cold] = embed(cluster, [random_prompt(150)])
        cluster.forget_on_workers()
        [warm] = embed(cluster, [random_prompt(150)])
        assert (warm.embedding, warm.routes[0].cached_tokens) == (cold.embedding, cached_tokens)
        assert (warm.routes[0].prefill_worker, warm.routes[0].transferred_tokens) == ("prefill-0", 0)
        cluster.wait_until_at_rest()


def test_ranks_give_the_vectors_of_the_whole_model():
    with local_cluster("mean", prefill_tp=2, decode_tp=2, decode=0) as cluster:
        vectors = [np.frombuffer(each.embedding, "<f4") for each in embed(cluster, TEXTS)]
    np.testing.assert_allclose(vectors, expected_vectors(embedding_checkpoint("qwen3", "mean")), atol=1e-5)


def test_ranks_give_the_scores_of_the_whole_reranker():
    with LocalCluster(
        folder := logit_reranker("qwen3"), dtype="float32", prefill_tp=2, decode_tp=2, decode=0
    ) as cluster:
        pairs = prepare_pairs(TextProcessor(cluster.config), RerankRequest(QUERY, DOCUMENTS))
        scores = b"".join(each.embedding for each in submit_prepared(cluster, pairs).result(200))
    np.testing.assert_allclose(np.frombuffer(scores, "<f4"), expected_scores(folder), atol=1e-5)


def test_an_input_whose_worker_dies_halfway_is_embedded_again():
    with local_cluster("mean", prefill=2, decode=0) as cluster:
        [expected] = embed(cluster, [random_prompt(150)])
        halfway, go_on, steps = threading.Event(), threading.Event(), []
        for name, worker in cluster.workers.items():

            def forward(batch, name=name, own=worker.model.forward):
                steps.append(name)
                if len(steps) == 3:
                    halfway.set()
                    go_on.wait(60)
                return own(batch)

            worker.model.forward = forward
        running = submit(cluster, [random_prompt(150)])
        assert halfway.wait(60)
        cluster.loop.call_soon_threadsafe(cluster.dispatcher.detach, steps[0], "it was killed")
        [moved] = running.result(200)
        go_on.set()
        assert moved.embedding == expected.embedding
        assert [(event.kind, event.worker) for event in moved.routes[0].events] == [("migration", steps[0])]


def test_a_call_may_hold_more_inputs_than_the_queue_but_calls_are_bounded():
    with local_cluster(decode=0, max_num_seqs=2, max_queued=2) as cluster:
        inputs = [random_prompt(40, seed) for seed in range(30)]
        in_turn = [each.embedding for each in embed(cluster, inputs, at_once=1)]
        assert [each.embedding for each in embed(cluster, inputs)] == in_turn

        model, go_on = cluster.workers["prefill-0"].model, threading.Event()
        model.forward = lambda batch, own=model.forward: go_on.wait(60) and own(batch)
        calls = [submit(cluster, [each]) for each in inputs[:5]]
        with pytest.raises(RequestError, match="the cluster is full"):
            calls[-1].result(60)
        go_on.set()
        assert [call.result(60)[0].embedding for call in calls[:4]] == in_turn[:4]
        cluster.wait_until_at_rest()


def test_an_encoders_inputs_outlive_their_worker_and_touch_no_store():
    folder, texts = encoder_checkpoint("bert"), [f"the sky is {'blue ' * count}" for count in range(20)]
    with LocalCluster(folder, prefill=2, decode=0, token_budget=32) as cluster:
        busy, go_on = threading.Event(), threading.Event()
        model = cluster.workers["prefill-0"].model
        model.forward = lambda batch, own=model.forward: busy.set() or (go_on.wait(60) and own(batch))
        running = submit(cluster, texts)
        assert busy.wait(60)
        cluster.loop.call_soon_threadsafe(cluster.dispatcher.detach, "prefill-0", "it was killed")
        done = running.result(200)
        go_on.set()
        assert any(event.kind == "migration" for each in done for event in each.routes[0].events)
        assert not any(each.routes[0].cached_tokens for each in embed(cluster, texts))
        cluster.wait_until_at_rest()
    vectors = [np.frombuffer(each.embedding, "<f4") for each in done]
    np.testing.assert_allclose(vectors, expected_vectors(folder, texts), atol=1e-5)


@pytest.mark.parametrize("limits", [{}, {"max_concurrency": 1}])
def test_tenants_share_an_encoder_whose_batch_is_full(limits):
    folder, tenants = encoder_checkpoint("bert"), {name: TenantSettings(**limits) for name in ("red", "blue")}
    with LocalCluster(folder, decode=0, max_num_seqs=2, tenants=tenants) as cluster:
        calls = [submit(cluster, TEXTS[:3] * 10, tenant=name, call_id=name) for name in tenants]
        for call in calls:
            vectors = [np.frombuffer(each.embedding, "<f4") for each in call.result(200)]
            np.testing.assert_allclose(vectors, expected_vectors(folder, TEXTS[:3] * 10), atol=1e-5)
        cluster.wait_until_at_rest()
