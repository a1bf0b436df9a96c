"""These tests send requests through a real prefill worker, a real store and a real decode worker."""

import pytest

from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt, wait_until

B = 16


@pytest.fixture(scope="module")
def local():
    with LocalCluster(tiny_checkpoint(), decode=2, token_budget=48, num_blocks=128) as cluster:
        yield cluster


def greedy(prompt, count=8):
    return reference.greedy(tiny_checkpoint(), prompt, count)


def test_prompts_of_several_chunks_are_transferred_and_not_recomputed(local):
    prompts = [random_prompt(length, seed) for seed in range(2) for length in (70, 130, 200, 257)]
    replies = [local.generate(prompt) for prompt in prompts[:4]]
    replies += [stream.result() for stream in [local.submit(prompt) for prompt in prompts[4:]]]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.token_ids == greedy(prompt)
        route = reply.route
        assert (route.cached_tokens, route.transferred_tokens, route.recomputed_tokens) == (0, len(prompt), 0)
        assert route.transferred_bytes == len(prompt) * local.config.layout.token_bytes
        assert (route.prefill_worker, route.decode_worker[:6], route.events) == ("prefill-0", "decode", [])
    local.wait_until_at_rest()


@pytest.mark.parametrize("length", [1, B - 1, B, B + 1, 2 * B, 2 * B + 1, 4 * B, 4 * B + 1])
def test_a_prompt_at_a_block_edge_is_right_cold_again_and_with_another_ending(local, length):
    prompt = random_prompt(length, "edge")
    changed = [*prompt[:-1], prompt[-1] ^ 1]
    replies = [local.generate(tokens) for tokens in (prompt, prompt, changed)]
    assert [reply.token_ids for reply in replies] == [greedy(prompt), greedy(prompt), greedy(changed)]
    assert [reply.route.recomputed_tokens for reply in replies] == [0, 0, 0]
    assert replies[0].route.cached_tokens == 0
    assert (length - 1) // B * B <= replies[1].route.cached_tokens < length


def test_the_first_token_can_end_the_request(local):
    prompt = random_prompt(40, "first")
    [first] = greedy(prompt, 1)
    for options, reason in [({"max_tokens": 1}, "length"), ({"stop_token_ids": (first,)}, "stop")]:
        reply = local.generate(prompt, **options)
        assert (reply.token_ids, reply.finish_reasons) == ([first], [reason])
    local.wait_until_at_rest()


def test_several_samples_share_one_prefill_and_one_transfer(local):
    prompt, before = random_prompt(100, "samples"), local.status().counters
    reply = local.generate(prompt, n=4, temperature=1.0, seed=3)
    after = local.status().counters
    assert (after.transferred_tokens - before.transferred_tokens, after.recomputed_tokens) == (100, 0)
    assert len(set(map(tuple, reply.samples))) == 4
    assert local.generate(prompt, n=2, temperature=1.0, seed=3).samples == reply.samples[:2]


def test_a_seed_gives_its_tokens_on_any_worker_and_under_load(local):
    prompt = random_prompt(30, "seed")
    alone = {seed: local.generate(prompt, 200, temperature=1.0, seed=seed).token_ids for seed in (0, 7)}
    # With a salt of its own, no stream is drawn to the worker that has the prompt cached.
    streams = [
        (seed, local.submit(prompt, 200, temperature=1.0, seed=seed, cache_salt=str(n)))
        for n, seed in enumerate((0, 7) * 4)
    ]
    assert all(stream.result().token_ids == alone[seed] for seed, stream in streams)
    assert {stream.route.decode_worker for _, stream in streams} == {"decode-0", "decode-1"}
    assert alone[0] != alone[7]


def test_prompt_logprobs_take_no_hit_and_match_transformers(local):
    prompt = random_prompt(150, "scores")
    local.generate(prompt)
    reply = local.generate(prompt, 0, prompt_logprobs=1)
    wanted = reference.logprobs(tiny_checkpoint(), prompt)[range(149), prompt[1:]]
    assert [token.logprob for token in reply.prompt_logprobs] == pytest.approx(wanted, abs=1e-4)
    assert (reply.token_ids, reply.finish_reasons, reply.route.cached_tokens) == ([], ["length"], 0)


@pytest.mark.parametrize("store_cache", [True, False])
@pytest.mark.slow
def test_one_prompt_200_times_leaves_nothing_behind(store_cache):
    prompt = random_prompt(4 * B)
    with LocalCluster(tiny_checkpoint(), num_blocks=8, store_cache=store_cache) as cluster:
        assert {tuple(cluster.generate(prompt, 3).token_ids) for _ in range(200)} == {tuple(greedy(prompt, 3))}
        cluster.wait_until_at_rest()
        assert cluster.status().counters.recomputed_tokens == 0
        wait_until(lambda: len(cluster.stores[0].scan()) == store_cache)


@pytest.mark.slow
def test_a_hybrid_prompt_is_right_again_after_evictions_and_with_another_ending():
    model = tiny_checkpoint("gemma3_text", sliding_window=100)
    prompt = random_prompt(300)
    other = prompt[:150] + random_prompt(20)
    with LocalCluster(model, num_blocks=100, token_budget=48, store_cache=False) as cluster:
        for seed in range(4):
            assert cluster.generate(prompt).token_ids == reference.greedy(model, prompt, 8)
            cluster.generate(random_prompt(100 * seed + 20, seed))
        assert cluster.generate(other).token_ids == reference.greedy(model, other, 8)
        assert cluster.status().counters.recomputed_tokens == 0


def test_the_longest_request_that_a_small_window_pool_allows_runs_beside_others():
    model = tiny_checkpoint("gemma3_text")
    with LocalCluster(model, num_blocks=40, token_budget=32) as cluster:
        prompts = [random_prompt(cluster.config.max_model_len - 8), random_prompt(10)]
        assert cluster.config.max_model_len < 2048
        for prompt, stream in [(prompt, cluster.submit(prompt)) for prompt in prompts]:
            assert stream.result().token_ids == reference.greedy(model, prompt, 8)
