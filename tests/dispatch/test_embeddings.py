"""Embeddings on real workers: hits from the store, tensor parallelism, a worker's death and a small queue."""

import asyncio
import threading
from dataclasses import replace

import numpy as np
import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.text.embedding import EmbeddingProcessor
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import EmbeddingRequest
from router.frontend.embeddings import run_all
from tests.support.embedding_models import TEXTS, embedding_checkpoint, expected_vectors
from tests.support.local_cluster import LocalCluster, random_prompt

pytestmark = pytest.mark.slow


def local_cluster(modes="lasttoken", **options):
    return LocalCluster(embedding_checkpoint("qwen3", modes), dtype="float32", token_budget=32, **options)


def submit(cluster, inputs, at_once=16):
    prepared = EmbeddingProcessor(cluster.config, TextProcessor(cluster.config)).prepare(EmbeddingRequest(inputs))
    requests = [replace(each, id=f"{id(prepared)}-{place}") for place, each in enumerate(prepared)]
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
