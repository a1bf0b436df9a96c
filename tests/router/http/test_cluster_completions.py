"""Completions through a real hand-off, against Transformers."""

import json
import random

import pytest
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.checkpoints import EOS_ID, VOCAB_SIZE, tiny_checkpoint
from tests.support.clusters import wait_until
from tests.support.frontends import events

LIMIT = 2048


def prompt_of(seed, length=100):
    return random.Random(f"http {seed}").choices(range(3, VOCAB_SIZE), k=length)


def complete(http, **body):
    response = http.post("/v1/completions", json={"temperature": 0, "return_token_ids": True} | body)
    assert response.status_code == 200, response.text
    return response.json()


def stream(http, **body):
    body = {"temperature": 0, "return_token_ids": True, "stream": True} | body
    return events(http.post("/v1/completions", json=body))


def joined(streamed, index=0):
    """The text, the ids and the finish reasons of one choice."""
    parts = [choice for event in streamed for choice in event["choices"] if choice["index"] == index]
    reasons = [part["finish_reason"] for part in parts if part["finish_reason"]]
    return "".join(part["text"] for part in parts), [i for part in parts for i in part["token_ids"]], reasons


def at_rest(cluster):
    status = cluster.status()
    held = [worker["blocks_held"] + worker["running"] for worker in status["workers"]]
    return not any(held) and not any(store["leased_bytes"] for store in status["stores"])


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(tiny_checkpoint())


def test_text_ids_and_logprobs_equal_the_reference_from_the_first_token_on(tiny, tokenizer):
    prompt = prompt_of("reference")
    (choice,) = complete(tiny, prompt=prompt, max_tokens=5, logprobs=3)["choices"]
    ids = reference.greedy(tiny_checkpoint(), prompt, 5)
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == (ids, tokenizer.decode(ids), "length")
    best = [sorted(row, reverse=True)[:3] for row in reference.logprobs(tiny_checkpoint(), prompt + ids)[-6:-1]]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([row[0] for row in best], abs=1e-3)
    for top, row in zip(choice["logprobs"]["top_logprobs"], best, strict=True):
        assert list(top.values()) == pytest.approx(row, abs=1e-3)
    route = choice["route"]
    assert route["prefill_worker"] != route["decode_worker"]
    assert route["transferred_tokens"] > 0 == route["recomputed_tokens"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_prompt_one_token_over_the_limit_is_a_400_and_the_next_request_is_unharmed(tiny, streamed):
    for length, max_tokens in ((LIMIT + 1, 0), (LIMIT, 1)):
        body = {"prompt": prompt_of("long", length), "max_tokens": max_tokens, "stream": streamed}
        response = tiny.post("/v1/completions", json=body)
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    prompt = prompt_of("long", LIMIT - 2)
    (choice,) = complete(tiny, prompt=prompt, max_tokens=2)["choices"]
    assert choice["token_ids"] == reference.greedy(tiny_checkpoint(), prompt, 2)


def test_the_first_token_can_end_a_request(tiny, tiny_cluster, tokenizer):
    (word,) = tokenizer(" the").input_ids
    for ending, expected in (
        ({"max_tokens": 1, "logit_bias": {word: 100}}, (" the", [word], ["length"])),
        ({"stop": " the", "logit_bias": {word: 100}}, ("", [word], ["stop"])),
        ({"logit_bias": {EOS_ID: 100}}, ("", [EOS_ID], ["stop"])),
    ):
        assert joined([complete(tiny, prompt=prompt_of("first"), **ending)]) == expected
        assert joined(stream(tiny, prompt=prompt_of("first"), **ending)) == expected
    wait_until(lambda: at_rest(tiny_cluster))


def test_four_samples_finish_once_each_and_sample_i_is_the_same_whatever_n_is(tiny):
    request = {"prompt": prompt_of("samples"), "temperature": 1, "seed": 7, "max_tokens": 12, "ignore_eos": True}
    whole = complete(tiny, n=4, **request)
    streamed = stream(tiny, n=4, stream_options={"include_usage": True}, **request)
    samples = [joined([whole], index) for index in range(4)]
    assert [joined(streamed, index) for index in range(4)] == samples
    assert len({text for text, _, _ in samples}) == 4
    assert [reasons for _, _, reasons in samples] == [["length"]] * 4
    for usage in (whole["usage"], streamed[-1]["usage"]):
        assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (100, 48, 148)
    assert [choice["route"]["recomputed_tokens"] for choice in whole["choices"]] == [0] * 4
    for n in (1, 2, 7):
        other = complete(tiny, n=n, **request)
        assert [joined([other], index) for index in range(min(n, 4))] == samples[:n]
    assert joined([complete(tiny, **request | {"seed": 0})]) != samples[0]


def test_a_list_of_prompts_gives_each_the_choices_that_it_gets_alone(tiny):
    prompts, request = ["hello world", "why is the sky blue", "water"], {"n": 2, "temperature": 1, "seed": 3}
    alone = [joined([complete(tiny, prompt=prompt, **request)], sample) for prompt in prompts for sample in range(2)]
    for together in ([complete(tiny, prompt=prompts, **request)], stream(tiny, prompt=prompts, **request)):
        assert [joined(together, index) for index in range(6)] == alone


def test_only_a_repeat_with_the_same_salt_reports_cached_tokens(tiny):
    def cached(salt, streamed):
        request = {"prompt": prompt_of("cache", 200), "max_tokens": 2, "cache_salt": salt}
        options = {"include_usage": True}
        answer = stream(tiny, stream_options=options, **request)[-1] if streamed else complete(tiny, **request)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    for salt, streamed in (("whole", False), ("streamed", True)):
        assert cached(salt, streamed) == 0
        assert 0 < cached(salt, streamed) <= 200


def test_a_stream_holds_no_part_of_a_stop_string_but_delivers_a_near_match(tiny, tokenizer):
    # Whole words only, so that each token has a text of its own.
    words = dict.fromkeys(range(300, VOCAB_SIZE), 100)
    request = {"prompt": prompt_of("stop"), "logit_bias": words, "frequency_penalty": 2, "max_tokens": 8}
    pieces = [tokenizer.decode([token_id]) for token_id in joined([complete(tiny, **request)])[1]]
    request["stop"] = "".join(pieces[1:4])
    for max_tokens, expected in ((8, (pieces[0], ["stop"])), (3, ("".join(pieces[:3]), ["length"]))):
        request["max_tokens"] = max_tokens
        assert joined([complete(tiny, **request)])[::2] == joined(stream(tiny, **request))[::2] == expected


def test_streamed_usage_comes_in_a_last_event_of_its_own_and_only_if_asked_for(tiny):
    request = {"prompt": "why is the sky blue", "max_tokens": 4}
    *tokens, last = stream(tiny, stream_options={"include_usage": True}, **request)
    assert (last["choices"], last["usage"]) == ([], complete(tiny, **request)["usage"])
    assert [event["usage"] for event in tokens] == [None] * 4
    assert ["usage" in event for event in stream(tiny, stream_options={}, **request)] == [False] * 4


def test_a_null_acts_as_if_left_out(tiny):
    nulls = dict.fromkeys(["top_p", "stop", "n", "max_tokens", "logprobs", "stream_options"])
    plain = joined([complete(tiny, prompt="hello")])
    assert len(plain[1]) == 16
    assert joined([complete(tiny, prompt="hello", seed=None, **nulls)]) == plain
    sampled = joined([complete(tiny, prompt="hello", seed=1, temperature=None, **nulls)])
    assert plain != sampled == joined([complete(tiny, prompt="hello", seed=1, temperature=1)])


def test_empty_prompts_and_ids_beyond_the_vocabulary_are_400s_beside_a_running_stream(tiny):
    request = {"prompt": prompt_of("beside"), "max_tokens": 300, "temperature": 0, "return_token_ids": True}
    bad = [{"prompt": empty} for empty in ("", [""], [], [[]], ["a", ""])]
    for token_id in (-1, VOCAB_SIZE, 2**40):
        bad += [{"prompt": [5, token_id]}, {"prompt": [[5], [token_id]]}]
        bad += [{"prompt": "a", "logit_bias": {token_id: 1}}, {"prompt": "a", "stop_token_ids": [token_id]}]
    with tiny.stream("POST", "/v1/completions", json=request | {"stream": True}) as running:
        assert [tiny.post("/v1/completions", json=body).status_code for body in bad] == [400] * len(bad)
        assert tiny.post("/v1/chat/completions", json={"messages": []}).status_code == 400
        running.read()
    assert joined(events(running)) == joined([complete(tiny, **request)])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_as_transformers_does(tiny, tokenizer, max_tokens):
    prompts = [prompt_of("echo", length) for length in (1, 17, 150)]
    request = {"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": max_tokens}
    answer = complete(tiny, **request)
    streamed = sorted((event["choices"][0] for event in stream(tiny, **request)), key=lambda choice: choice["index"])
    assert answer["usage"]["completion_tokens"] == 3 * max_tokens
    for prompt, choice, event in zip(prompts, answer["choices"], streamed, strict=True):
        ids, scores = prompt + choice["token_ids"], choice["logprobs"]
        rows = reference.logprobs(tiny_checkpoint(), ids)[:-1]
        assert len(ids) == len(prompt) + max_tokens == len(scores["tokens"]) == len(scores["text_offset"])
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        assert scores["token_logprobs"][1:] == pytest.approx([rows[i, t] for i, t in enumerate(ids[1:])], abs=1e-3)
        assert [max(top.values()) for top in scores["top_logprobs"][1:]] == pytest.approx(list(rows.max(1)), abs=1e-3)
        assert choice["text"].startswith(tokenizer.decode(prompt))
        assert (event["text"], event["logprobs"]) == (choice["text"], scores)


def test_echo_gives_the_prompt_back_with_offsets_into_it(tiny):
    (choice,) = complete(tiny, prompt=" why is the sky", echo=True, logprobs=0, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == (" why is the sky", [0, 4, 7, 11])


def test_prompt_logprobs_have_the_shape_of_vllms(tiny):
    prompt = prompt_of("ranks", 20)
    (choice,) = complete(tiny, prompt=prompt, prompt_logprobs=2, max_tokens=1)["choices"]
    first, *others = choice["prompt_logprobs"]
    assert (first, choice["prompt_token_ids"], choice["logprobs"]) == (None, prompt, None)
    for token_id, entry, row in zip(prompt[1:], others, reference.logprobs(tiny_checkpoint(), prompt), strict=False):
        assert entry[str(token_id)]["logprob"] == pytest.approx(row[token_id], abs=1e-3)
        assert entry[str(row.argmax())]["rank"] == 1
    assert len(others) == 19


def test_a_hang_up_frees_the_workers(tiny, tiny_cluster):
    body = {"prompt": prompt_of("hang up"), "n": 32, "max_tokens": 1900, "ignore_eos": True, "stream": True}
    with tiny.stream("POST", "/v1/completions", json=body) as response:
        request_id = response.headers["x-request-id"]
    wait_until(lambda: at_rest(tiny_cluster))
    logged = wait_until(lambda: tiny_cluster.call("logs", "--request", request_id).stdout)
    assert json.dumps("cancelled") in logged
