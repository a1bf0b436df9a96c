"""A real cluster serves an embedding model to OpenAI's client, to ours and to `batch`."""

import asyncio
import json

import numpy as np
import openai
import pytest

from clusterctl import AsyncClient, RequestError
from tests.support.clusters import TestCluster
from tests.support.embedding_models import TEXTS, embedding_checkpoint, expected_vectors

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    flags = {"served_model_name": "tiny", "dtype": "float32", "token_budget": 32, "num_blocks": 256, "ttft_slo": "10m"}
    with TestCluster(tmp_path_factory.mktemp("embeddings"), model=embedding_checkpoint(), **flags) as running:
        yield running


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=served.http_url + "/v1", api_key="none", max_retries=0) as client:
        yield client


def vectors_of(answer):
    return [each.embedding for each in answer.data]


def test_openais_client_gets_the_vectors_of_sentence_transformers(served, client):
    answer = client.embeddings.create(model="tiny", input=TEXTS)  # It asks for base64.
    np.testing.assert_allclose(vectors_of(answer), expected_vectors(embedding_checkpoint()), atol=1e-5)
    ids = [served.client().tokenize(text) for text in TEXTS]
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids))
    assert vectors_of(client.embeddings.create(model="tiny", input=ids, encoding_format="float")) == vectors_of(answer)
    [short] = vectors_of(client.embeddings.create(model="tiny", input=TEXTS[0], dimensions=8))
    whole = np.array(vectors_of(answer)[0][:8])
    np.testing.assert_allclose(short, whole / np.linalg.norm(whole), atol=1e-6)


def test_each_input_is_judged_by_its_ttft(served, client):
    before = served.status()["objectives"]
    client.embeddings.create(model="tiny", input=TEXTS)
    client.embeddings.create(model="tiny", input=[9] * 200, extra_headers={"x-llm-d-slo-ttft-ms": "1"})
    after = served.status()["objectives"]
    assert (after["ttft_s"], after["met"] - before["met"], after["missed"] - before["missed"]) == (600, len(TEXTS), 1)


def test_every_frontend_gives_the_same_bits(served, client, tmp_path):
    options = {"dimensions": 48, "prompt_name": "query", "truncate_prompt_tokens": 100}
    expected = vectors_of(client.embeddings.create(model="tiny", input=TEXTS, extra_body=options))

    async def ask():
        async with AsyncClient(served.grpc_address) as own:
            return await own.embed(TEXTS, **options)

    answer = served.client().embed(TEXTS, **options)
    assert answer.vectors == asyncio.run(ask()).vectors == expected
    assert {route.prefill_worker for route in answer.routes} == {"prefill-0"}

    line = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS} | options}
    (tmp_path / "in").write_text(json.dumps(line))
    served.cli("batch", tmp_path / "in", "--output", tmp_path / "out")
    data = json.loads((tmp_path / "out").read_text())["response"]["body"]["data"]
    assert [each["embedding"] for each in data] == expected


def test_each_input_is_a_request_of_the_prefill_pool(served, client):
    before = served.status()
    assert len(client.embeddings.create(model="tiny", input=[f"text {n}" for n in range(600)]).data) == 600
    after = served.status()
    assert after["counters"]["requests"] - before["counters"]["requests"] == 600
    assert [worker["role"] for worker in after["workers"]] == ["prefill"]
    served.scale(prefill=1)  # The decode pool may stay empty.


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": [[5] * 3000]}, "more than the limit of 2,048 tokens"),
        ({"input": ["a"] * 2049}, "the limit is 2,048"),
        ({"input": [5, "a"]}, "must be an integer"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_a_bad_body_is_refused(client, body, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.embeddings.create(model="tiny", **body)


def test_it_does_not_generate(served, client):
    with pytest.raises(openai.BadRequestError, match="is an embedding model"):
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "Hello"}])
    with pytest.raises(RequestError, match="is an embedding model"):
        served.client().generate("Hello")
    assert "is an embedding model" in served.cli("chat", input="Hello\n", check=False).stderr
    assert served.client().model().embedding_dimensions == 64
