import asyncio
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clusterctl
from clusterctl import LLM, AsyncClient, Client, RequestError, SamplingParams, UsageError
from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.clusters import wait_until

GREEDY = SamplingParams(temperature=0, max_tokens=8)
# Far more than the cluster can finish while a test looks.
ENDLESS = SamplingParams(n=32, max_tokens=8000, ignore_eos=True)
QUESTION = [{"role": "user", "content": "why is the sky blue"}]


@pytest.fixture
def client(tiny_cluster):
    with tiny_cluster.client() as client:
        yield client


def holds_anything(cluster):
    status = cluster.status()
    busy = any(worker["blocks_held"] or worker["running"] or worker["waiting"] for worker in status["workers"])
    return busy or any(store["leased_bytes"] for store in status["stores"])


def test_text_and_chat_give_the_tokens_of_transformers(client):
    for prompt, call in (("hello world", client.generate), (QUESTION, client.chat)):
        ids, reply = client.tokenize(prompt), call(prompt, GREEDY)
        assert reply.token_ids == reference.greedy(tiny_checkpoint(), ids, 8)
        assert (reply.text, reply.usage.prompt_tokens) == (client.detokenize(reply.token_ids), len(ids))
        assert (reply.route.prefill_worker, reply.route.recomputed_tokens) == ("prefill-0", 0)
    assert (client.model().dtype, client.model().vocab_size) == ("float32", 384)


def test_llm_gives_the_replies_of_the_cluster(client):
    prompt = np.random.default_rng(0).integers(3, 384, 150)
    seeded = SamplingParams(n=3, seed=7, temperature=0.9, top_p=0.9, max_tokens=20, logprobs=2, prompt_logprobs=1)

    def essentials(reply):
        return [vars(sample) | {"route": None} for sample in reply.samples], reply.prompt_logprobs

    with LLM(tiny_checkpoint(), dtype="float32", num_blocks=64) as llm:
        for params in (GREEDY, seeded, SamplingParams(max_tokens=0, prompt_logprobs=0)):
            assert essentials(llm.generate(prompt, params)[0]) == essentials(client.generate(prompt, params))
        assert essentials(llm.chat(QUESTION, seeded)[0]) == essentials(client.chat(QUESTION, seeded))


def test_threads_and_tasks_each_get_their_own_answer(tiny_cluster, client):
    prompts = [[token] * 5 for token in range(10, 18)]
    expected = [reference.greedy(tiny_checkpoint(), prompt, 8) for prompt in prompts]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda prompt: client.generate(prompt, GREEDY).token_ids, prompts)) == expected

    made_before_the_loop = AsyncClient(tiny_cluster.grpc_address)

    async def ask():
        async with made_before_the_loop as other:
            assert await other.model() == client.model()
            assert await other.detokenize(await other.tokenize("hello")) == "hello"
            assert (await other.chat(QUESTION, GREEDY)).text == client.chat(QUESTION, GREEDY).text
            with pytest.raises(RequestError, match="top_p"):
                await other.generate("a", top_p=2)
            return await asyncio.gather(*(other.generate(prompt, GREEDY) for prompt in prompts))

    assert [reply.token_ids for reply in asyncio.run(ask())] == expected


def test_leaving_a_stream_frees_the_workers(cluster):
    with cluster.client() as client:
        for _ in client.stream("Once upon a time", ENDLESS):
            wait_until(lambda: holds_anything(cluster))
            break
        wait_until(lambda: not holds_anything(cluster), timeout_s=30)


def test_cancelling_a_task_frees_the_workers(cluster):
    async def cancel():
        async with AsyncClient(cluster.grpc_address) as client:
            task = asyncio.create_task(client.generate("Once upon a time", ENDLESS))
            await asyncio.to_thread(wait_until, lambda: holds_anything(cluster))
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: not holds_anything(cluster), 30)

    asyncio.run(cancel())


def test_a_deadline_ends_the_request_and_frees_the_workers(cluster):
    with Client(cluster.grpc_address, timeout_s=0.5) as client:
        with pytest.raises(RequestError) as ended:
            client.generate("Once upon a time", ENDLESS)
        assert ended.value.code == "deadline_exceeded"
        wait_until(lambda: not holds_anything(cluster), timeout_s=30)


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        ([2**40], {}, "prompt"),
        (["a", "b"], {}, "prompt"),
        (b"bytes", {}, "prompt"),
        (None, {}, "prompt"),
        ("\ud800", {}, "prompt"),
        ("a", {"max_tokens": "5"}, "max_tokens"),
        ("a", {"max_tokens": 2**40}, "max_tokens"),
        ("a", {"stop": [1]}, "stop"),
        ("a", {"logit_bias": {"a": 1}}, "logit_bias"),
        ("a", {"structured_outputs": {"regex": "a", "json_object": True}}, "structured_outputs"),
        ("a", {"structured_outputs": {"choice": "yes"}}, "choice"),
        ("a", {"structured_outputs": "json"}, "structured_outputs"),
    ],
)
def test_a_wrong_argument_is_refused_by_name(client, prompt, options, param):
    with pytest.raises(RequestError) as refusal:
        client.generate(prompt, **options)
    assert (refusal.value.code, refusal.value.param) == ("invalid_request", param)


def test_a_misspelt_or_misplaced_keyword_is_not_ignored(client):
    for options in ({"max_token": 3}, {"tools": []}):
        with pytest.raises(TypeError, match=next(iter(options))):
            client.generate("a", **options)


def test_a_cluster_that_is_not_there_is_reported():
    with pytest.raises(UsageError, match="clusterctl up"):
        Client()
    for address in ("http://127.0.0.1:8000", "127.0.0.1", "127.0.0.1:port", "[::1"):
        with pytest.raises(UsageError, match="HOST:PORT"):
            Client(address)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{silent.getsockname()[1]}") as client, pytest.raises(RequestError) as failure:
            client.model()
    assert failure.value.code == "unavailable"


def test_the_api_loads_lazily_and_beside_a_users_router_and_cluster(tmp_path):
    for name in ("router", "cluster"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported the user\\'s file')")
    program = (
        "import sys, clusterctl; assert not {'grpc', 'numpy'} & set(sys.modules)\n"
        "from clusterctl import *\n"
        "assert not {'ray', 'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert not hasattr(clusterctl, "Clint")
