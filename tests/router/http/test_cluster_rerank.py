"""One real cluster serves a trained encoder and a trained cross-encoder, under options that are meant for decoders."""

import asyncio
import json

import httpx
import numpy as np
import pytest

from clusterctl import AsyncClient
from tests.support.clusters import TestCluster
from tests.support.doc_examples import run_examples
from tests.support.embedding_models import expected_vectors
from tests.support.encoders import DOCUMENTS, MINILM, MS_MARCO, QUERY, expected_scores, scores_of

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    flags = {"quantization": "int8", "num_blocks": 500, "speculate": "ngram", "kv_cache_dtype": "int8"}
    models = [f"reranker={MS_MARCO}", f"embedder={MINILM}"]
    with TestCluster(tmp_path_factory.mktemp("rerank"), model=models, **flags) as running:
        yield running


def post(served, route, **body):
    return httpx.post(f"{served.http_url}/v1/{route}", json=body, timeout=120)


def test_rerank_answers_in_the_shape_of_cohere_and_jina(served):
    documents = [{"text": DOCUMENTS[0], "title": "unread"}, *DOCUMENTS[1:]]
    answer = post(served, "rerank", model="reranker", query=QUERY, documents=documents, return_documents=True).json()
    expected = expected_scores(MS_MARCO)
    order = np.argsort(-expected).tolist()
    assert [(each["index"], each["document"]["text"]) for each in answer["results"]] == [
        (i, DOCUMENTS[i]) for i in order
    ]
    np.testing.assert_allclose([each["relevance_score"] for each in answer["results"]], expected[order], 0, 1e-4)
    assert answer["model"] == "reranker" and answer["system_fingerprint"].startswith("fp_")
    assert answer["usage"]["total_tokens"] > 512
    best = post(served, "rerank", query=QUERY, documents=DOCUMENTS, top_n=2).json()["results"]
    assert [(each["index"], set(each)) for each in best] == [(i, {"index", "relevance_score"}) for i in order[:2]]


def test_an_encoder_embeds(served):
    texts = [QUERY, *filter(None, DOCUMENTS)]
    data = post(served, "embeddings", model="embedder", input=texts, truncate_prompt_tokens=-1).json()["data"]
    np.testing.assert_allclose([each["embedding"] for each in data], expected_vectors(MINILM, texts), atol=1e-5)
    assert post(served, "embeddings", model="embedder", input=[[7]]).status_code == 200
    assert (
        post(served, "embeddings", model="embedder", input=texts).json()["error"]["code"] == "context_length_exceeded"
    )


def test_our_clients_and_batch_rerank(served, tmp_path):
    async def ask():
        async with AsyncClient(served.grpc_address) as client:
            return await client.rerank(QUERY, DOCUMENTS, model="reranker")

    expected, ranking = expected_scores(MS_MARCO), served.client().rerank(QUERY, DOCUMENTS)
    assert all(each.route.prefill_worker and each.document == DOCUMENTS[each.index] for each in ranking.results)
    line = {"custom_id": "a", "url": "/v1/rerank", "body": {"query": QUERY, "documents": DOCUMENTS}}
    (tmp_path / "in").write_text(json.dumps(line))
    served.cli("batch", tmp_path / "in", "--output", tmp_path / "out")
    results = json.loads((tmp_path / "out").read_text())["response"]["body"]["results"]
    from_batch = [each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])]
    np.testing.assert_allclose([scores_of(ranking), scores_of(asyncio.run(ask())), from_batch], [expected] * 3, 0, 1e-4)
    assert [served.client().model(name).task for name in ("reranker", "embedder")] == ["rerank", "embed"]


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("rerank", {"query": "a", "documents": []}, "documents is empty"),
        ("rerank", {"query": "a", "documents": ["a"] * 2049}, "the limit is 2,048"),
        ("rerank", {"query": "a", "documents": [{"image": "a"}]}, "text"),
        ("rerank", {"documents": ["a"]}, "query"),
        ("rerank", {"query": "a", "documents": ["a"], "model": "embedder"}, "is an embedding model, and cannot rerank"),
        ("embeddings", {"input": "a", "model": "reranker"}, "is a reranker, and gives no embeddings"),
        ("completions", {"prompt": "a", "model": "reranker"}, "is a reranker, and cannot generate"),
    ],
)
def test_a_bad_body_is_refused(served, route, body, words):
    response = post(served, route, **body)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_encoders_have_no_kv_and_no_decode_workers(served):
    post(served, "rerank", query=QUERY, documents=DOCUMENTS).raise_for_status()
    assert [(each["role"], each["blocks_total"]) for each in served.status()["workers"]] == [("prefill", 0)] * 2
    assert 'model_name="reranker"' in httpx.get(f"{served.http_url}/metrics").raise_for_status().text
    assert "reranker" in served.cli("status").stdout


def test_the_examples_of_the_docs_run(served, tmp_path):
    addresses = {"http://127.0.0.1:8000": served.http_url, "Client()": f"Client({served.grpc_address!r})"}
    output = run_examples("docs/embeddings.md", tmp_path, addresses)
    assert '"embedding":[' in output and '"results":[{"index":1,' in output and "best: Air scatters" in output
