"""On the default model, a request gives the same tokens on any route, and stays within the accuracy bound."""

from functools import cache
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from llm_engine.config import DEFAULT_MODEL
from tests.support import reference
from tests.support.local_cluster import LocalCluster

pytestmark = [pytest.mark.slow, pytest.mark.full_tiles]
MAX_TOKENS = 24
SAMPLINGS = [{}, {"temperature": 0.9, "top_p": 0.95, "seed": 11, "repetition_penalty": 1.1}]


def real_text(cluster):
    licence = Path(__file__).parents[2] / "LICENSE"
    words = " ".join(licence.read_text().split())
    return Tokenizer.from_file(f"{cluster.config.folder}/tokenizer.json").encode(words).ids


def requests(cluster):
    text = real_text(cluster)
    return [(text[start : start + length], s) for start, length in [(0, 9), (100, 64), (300, 150)] for s in SAMPLINGS]


def answers(cluster, together):
    """Return tokens with their logprobs, which must be equal to the last bit."""
    streams = []
    for prompt, sampling in requests(cluster):
        streams.append(cluster.submit(prompt, MAX_TOKENS, logprobs=2, **sampling))
        if not together:
            streams[-1].result()
    return [stream.result().tokens for stream in streams]


@pytest.fixture(scope="module")
def alone():
    with LocalCluster(DEFAULT_MODEL, prefill=0, prefix_cache=False, num_blocks=64, threads=2) as cluster:
        return answers(cluster, together=False)


def test_handed_over_in_a_batch_and_then_from_each_cache(alone):
    with LocalCluster(DEFAULT_MODEL, num_blocks=128) as cluster:
        assert answers(cluster, together=True) == alone
        assert answers(cluster, together=True) == alone
        cluster.forget_on_workers()
        assert answers(cluster, together=True) == alone
        counters, [store] = cluster.status().counters, cluster.status().stores
        assert counters.cached_tokens > store.hit_tokens > 0
        assert counters.transferred_tokens > counters.recomputed_tokens == 0


@pytest.mark.parametrize(("token_budget", "threads"), [(7, 1), (50, 3)])
def test_colocated_at_any_budget_and_thread_count(alone, token_budget, threads):
    options = {"token_budget": token_budget, "threads": threads, "num_blocks": 128}
    with LocalCluster(DEFAULT_MODEL, prefill=0, disaggregate="never", **options) as cluster:
        assert answers(cluster, together=True) == alone


def test_preempted(alone):
    with LocalCluster(DEFAULT_MODEL, prefill=0, num_blocks=12, prefix_cache=False) as cluster:
        assert answers(cluster, together=True) == alone
        assert cluster.status().counters.preemptions > 0


@pytest.mark.parametrize("store", ["vineyard", "valkey"])
def test_float32_equals_transformers_through_each_store(store):
    with LocalCluster(DEFAULT_MODEL, stores=[store], dtype="float32", num_blocks=160, threads=2) as cluster:
        text = real_text(cluster)
        for start, length in [(5, 1), (40, 17), (200, 300), (0, 2000)]:
            prompt = text[start : start + length]
            reply = cluster.generate(prompt, 8, logprobs=0)
            wanted = transformers_logprobs(tuple(prompt + reply.token_ids[:-1]))
            assert reply.token_ids == wanted.argmax(axis=1).tolist()
            assert [token.logprob for token in reply.tokens[0]] == pytest.approx(wanted.max(axis=1), abs=1e-3)
            assert (reply.route.transferred_tokens, reply.route.recomputed_tokens) == (length, 0)


@cache
def transformers_logprobs(token_ids):
    return reference.last_logprobs(DEFAULT_MODEL, token_ids, 8)
