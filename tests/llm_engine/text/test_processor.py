from dataclasses import replace

import numpy as np
import pytest

from llm_engine.spec.errors import RequestError
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Request, SamplingParams, StructuredOutputs
from tests.support.text_models import smollm2_config

LIMIT = 100
ANY_JSON = StructuredOutputs(json_object=True)


@pytest.fixture(scope="module")
def text():
    defaults = {"temperature": 0.6, "top_k": 20.0, "repetition_penalty": 1.1}
    return TextProcessor(replace(smollm2_config(), max_model_len=LIMIT, sampling_defaults=defaults))


def sampling(text, prompt=(5, 6, 7), **params):
    return text.prepare(Request(prompt, SamplingParams(**params))).engine_request.sampling


def test_defaults_come_from_the_checkpoint_and_a_zero_is_not_a_missing_value(text):
    filled = sampling(text)
    assert (filled.temperature, filled.top_k, filled.repetition_penalty, filled.top_p) == (0.6, 20, 1.1, 1.0)
    assert (filled.max_tokens, filled.stop_token_ids) == (LIMIT - 3, (2,))
    given = sampling(text, temperature=0, top_k=0, max_tokens=0, ignore_eos=True)
    assert (given.temperature, given.top_k, given.max_tokens, given.stop_token_ids) == (0, 0, 0, ())


def test_a_request_without_a_seed_gets_one_of_its_own(text):
    assert len({sampling(text, seed=seed).seed for seed in (None, None, -1, -1)}) == 4
    assert [sampling(text, seed=seed).seed for seed in (0, 7, -2)] == [0, 7, 2**64 - 2]


def test_numpy_values_become_plain_ones(text):
    prepared = text.prepare(Request(np.array([5, 6]), SamplingParams(top_p=np.float32(0.5), seed=np.int64(3))))
    request = prepared.engine_request
    values = [*request.prompt_token_ids, request.sampling.seed, request.sampling.top_p]
    assert list(map(type, values)) == [int, int, int, float]


@pytest.mark.parametrize(
    ("prompt_tokens", "max_tokens", "fits"),
    [(LIMIT - 1, 1, True), (LIMIT - 1, None, True), (LIMIT, 0, True), (LIMIT - 1, 2, False), (LIMIT, None, False)],
)
def test_prompt_and_answer_must_fit_together(text, prompt_tokens, max_tokens, fits):
    if fits:
        assert sampling(text, [5] * prompt_tokens, max_tokens=max_tokens).max_tokens == LIMIT - prompt_tokens
    else:
        with pytest.raises(RequestError, match="--max-model-len") as refusal:
            sampling(text, [5] * prompt_tokens, max_tokens=max_tokens)
        assert refusal.value.code == "context_length_exceeded"


def test_a_huge_text_is_refused_after_little_of_it_is_encoded(text, monkeypatch):
    encode, sizes = text.tokenizer.encode, []
    monkeypatch.setattr(
        text.tokenizer, "encode", lambda part, special: sizes.append(len(part)) or encode(part, special)
    )
    with pytest.raises(RequestError, match="8,000,000 characters"):
        sampling(text, "a1" * 4_000_000)
    with pytest.raises(RequestError, match="262,144"):
        text.tokenize("a1" * 4_000_000)
    assert sum(sizes) < 500_000


def test_counting_in_slices_never_refuses_a_text_that_fits(text):
    long = "Ünïcode words, and numbers like 12345.\n" * 4000
    assert not text.tokenizer.surely_exceeds(long, len(text.tokenize(long)))


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"temperature": 10**400},
        {"temperature": "0"},
        {"top_p": 1.5},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"n": 0},
        {"n": True},
        {"max_tokens": -1},
        {"min_tokens": 5, "max_tokens": 4},
        {"seed": 2**64},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
        {"logit_bias": {5: float("nan")}},
        {"logit_bias": {49152: 1}},
        {"stop": ""},
        {"stop": ["x" * 257]},
        {"stop": ["x"] * 33},
        {"stop_token_ids": [-1]},
        {"ignore_eos": True, "structured_outputs": ANY_JSON},
        {"min_tokens": 1, "structured_outputs": ANY_JSON},
        {"structured_outputs": StructuredOutputs()},
        {"structured_outputs": StructuredOutputs(regex="a", choice=["a"])},
        {"structured_outputs": StructuredOutputs(json="{")},
    ],
    ids=lambda params: str(params)[:40],
)
def test_a_bad_value_is_refused_by_name(text, params):
    with pytest.raises(RequestError) as refusal:
        sampling(text, **params)
    assert (refusal.value.code, refusal.value.param) == ("invalid_request", next(iter(params)))
