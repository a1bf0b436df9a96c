"""The cluster of docs/deployments.md, on trained weights: two chat models, an embedder and a reranker."""

import re

import httpx
import numpy as np
import pytest

from tests.support.clusters import TestCluster
from tests.support.doc_examples import ROOT, run_examples
from tests.support.encoders import DOCUMENTS, MINILM, MS_MARCO, QUERY

PAGE = "docs/deployments.md"


@pytest.mark.cluster
def test_the_retrieval_program_runs_and_the_vectors_and_scores_are_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    models = re.findall(r"--model (\w+=\S+)", (ROOT / PAGE).read_text())
    assert len(models) == 4
    with TestCluster(tmp_path, model=models) as cluster, httpx.Client(base_url=cluster.http_url, timeout=120) as http:
        output = run_examples(PAGE, tmp_path, {"http://127.0.0.1:8000": cluster.http_url}, cluster.env)
        texts = [each for each in DOCUMENTS if each]
        body = {"model": "embedder", "input": texts, "truncate_prompt_tokens": -1}
        vectors = [each["embedding"] for each in http.post("/v1/embeddings", json=body).json()["data"]]
        ranked = http.post("/v1/rerank", json={"model": "reranker", "query": QUERY, "documents": texts}).json()
    assert re.search("^granite: .*Monday", output, re.MULTILINE), output
    assert re.search("^chat: .*library", output, re.MULTILINE), output
    np.testing.assert_allclose(vectors, SentenceTransformer(MINILM, device="cpu").encode(texts), rtol=0, atol=1e-4)
    scores = [each["relevance_score"] for each in sorted(ranked["results"], key=lambda each: each["index"])]
    expected = CrossEncoder(MS_MARCO, device="cpu").predict([(QUERY, text) for text in texts])
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-4)
