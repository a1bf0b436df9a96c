"""Workers of several ranks give the tokens of workers of one, whatever the degrees of the two pools."""

import asyncio
import queue
import socket

import psutil
import pytest

from kv_store.connector import Failure
from llm_engine.config import EngineOptions
from llm_engine.core.engine import Engine
from llm_engine.parallel.cores import CoreShare
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from node_runtime.tp import link
from node_runtime.tp.follower import Follower
from node_runtime.tp.followers import Followers
from tests.support.checkpoints import SMOLLM2, tiny_checkpoint
from tests.support.local_cluster import SECRET, LocalCluster, random_prompt

pytestmark = pytest.mark.slow
NEW_TOKENS = 8
MODELS = {
    # Windows, norms on the heads and on each block's output, and two KV heads, which four ranks must copy.
    "hybrid": lambda: tiny_checkpoint("gemma3_text"),
    "one KV head": lambda: tiny_checkpoint("llama", num_key_value_heads=1),
    # Four ranks do not divide its MLP evenly, either.
    "biases": lambda: tiny_checkpoint(
        "llama", attention_bias=True, mlp_bias=True, num_key_value_heads=4, intermediate_size=98
    ),
}
OPTIONS = {"dtype": "float32", "token_budget": 48}  # so some steps of a prompt want no logits
PROMPTS = [random_prompt(length) for length in (150, 64, 5)]


def tp_cluster(model, prefill_tp, decode_tp, **options):
    return LocalCluster(model, prefill_tp=prefill_tp, decode_tp=decode_tp, **OPTIONS | options)


def one_rank_tokens(model, prompts, sampling, n=1):
    """Return the offline engine's tokens, by prompt and then by sample."""
    engine = Engine(plan_engine(EngineOptions(str(model), num_blocks=1024, **OPTIONS)), CoreShare(1))
    tokens = [[[] for _ in range(n)] for _ in prompts]
    for produced in engine.generate([EngineRequest("", prompt, sampling, n) for prompt in prompts]):
        tokens[produced.prompt][produced.sample].append(produced.token)
    engine.close()
    return tokens


def check_against_one_rank(cluster, model, prompts):
    streams = [cluster.submit(prompt, NEW_TOKENS, logprobs=0) for prompt in prompts]
    expected = one_rank_tokens(model, prompts, Sampling(NEW_TOKENS, logprobs=0))
    for prompt, stream, [tokens] in zip(prompts, streams, expected, strict=True):
        route, layout = stream.result().route, cluster.config.layout
        assert stream.token_ids == [token.id for token in tokens]
        assert [t.logprob for t in stream.tokens[0]] == pytest.approx([t.logprob for t in tokens], abs=1e-3)
        assert (route.disaggregated, route.recomputed_tokens, route.events) == (True, 0, [])
        # A head that several ranks hold travels once.
        needed_bytes = sum(layout.roi_bytes(roi, layout.kv_heads) for roi in layout.needed_rois(len(prompt)))
        assert route.transferred_bytes == needed_bytes
    cluster.wait_until_at_rest()


@pytest.mark.parametrize("degrees", [(2, 2), (2, 1), (1, 2), (4, 2)], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_any_two_degrees_give_the_tokens_of_one_rank(name, degrees):
    with tp_cluster(MODELS[name](), *degrees) as cluster:
        check_against_one_rank(cluster, MODELS[name](), PROMPTS)


@pytest.mark.parametrize(("name", "degrees"), [("hybrid", (2, 4)), ("biases", (4, 2))])
def test_the_torch_decoder_splits_too(name, degrees):
    with tp_cluster(MODELS[name](), *degrees, attention_backend="reference") as cluster:
        check_against_one_rank(cluster, MODELS[name](), PROMPTS)


def test_smollm2_from_three_ranks_to_one():
    with tp_cluster(SMOLLM2, 3, 1) as cluster:
        check_against_one_rank(cluster, SMOLLM2, [random_prompt(70)])


@pytest.fixture(scope="module")
def four_ranks():
    with tp_cluster(MODELS["hybrid"](), 4, 4, decode=2, stores=["file"]) as cluster:
        yield cluster


def test_one_degree_gives_the_same_bits_alone_and_in_a_batch(four_ranks):
    alone = [four_ranks.generate(prompt, NEW_TOKENS, logprobs=3, cache_salt="alone").tokens for prompt in PROMPTS]
    together = [four_ranks.submit(prompt, NEW_TOKENS, logprobs=3, cache_salt="together") for prompt in PROMPTS]
    assert [stream.result().tokens for stream in together] == alone


def test_samples_that_share_a_block_copy_it_on_every_rank(four_ranks):
    prompt, sampling = random_prompt(21), {"temperature": 1.0, "seed": 3}
    [expected] = one_rank_tokens(MODELS["hybrid"](), [prompt], Sampling(NEW_TOKENS, **sampling), n=3)
    reply = four_ranks.generate(prompt, NEW_TOKENS, n=3, **sampling)
    assert reply.samples == [[token.id for token in tokens] for tokens in expected]


def test_a_chunk_that_one_rank_could_not_load_is_recomputed_by_all(four_ranks, monkeypatch):
    prompt = random_prompt(100)
    expected = four_ranks.generate(prompt, NEW_TOKENS, logprobs=0, cache_salt="sound").tokens
    for name in ("decode-0", "decode-1"):
        # Rank 1 holds the same head as rank 0, which loads it well.
        [buffer] = four_ranks.followers[name][0]._copier._buffers
        monkeypatch.setattr(buffer, "get", lambda chunks, _: [Failure("missing", "lost")] * len(chunks))
    reply = four_ranks.generate(prompt, NEW_TOKENS, logprobs=0, cache_salt="harmed")
    assert (reply.tokens, reply.route.recomputed_tokens) == (expected, len(prompt))


def test_the_ranks_listen_on_loopback_only(four_ranks):
    listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert set(listening) == {"127.0.0.1"}


def test_a_follower_turns_a_stranger_away_and_its_end_is_noticed(four_ranks):
    follower, lost = Follower(shard_config(four_ranks.config, 1, 4), [], CoreShare(1), SECRET), queue.Queue()
    port = follower.start()
    with pytest.raises(ConnectionError):
        Followers([port], "another secret", 60, lost.put)
    followers = Followers([port], SECRET, 60, lost.put)
    follower.close()
    assert lost.get(timeout=60) == "rank 1 ended"
    followers.close()


def test_a_silent_follower_is_noticed():
    async def lead_one_that_says_nothing():
        lost, links, listener = queue.Queue(), [], socket.create_server(("127.0.0.1", 0))

        async def on_connection(reader, writer):
            links.append(await link.accept(reader, writer, SECRET))

        async with await asyncio.start_server(on_connection, sock=listener):
            followers = await asyncio.to_thread(Followers, [listener.getsockname()[1]], SECRET, 0.1, lost.put)
            cause = await asyncio.to_thread(lost.get, timeout=60)
            followers.close()
            for each in links:
                each.close()
        return cause

    assert asyncio.run(lead_one_that_says_nothing()) == "rank 1 was silent for 0.1 s"
