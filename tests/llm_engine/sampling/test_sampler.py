import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as reference

from llm_engine.sampling import sampler
from llm_engine.sampling.distribution import candidates, sample_token, uniform
from llm_engine.sampling.logprobs import MIN_LOGPROB
from llm_engine.sampling.sampler import SamplerState, adjusted_scores
from llm_engine.sampling.selection import largest, nucleus
from llm_engine.spec.sampling import Sampling, Token

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)

VOCAB = 700
PROMPT = [5, 6, 7, 5]
EVERYTHING = Sampling(
    100,
    seed=3,
    temperature=0.9,
    top_k=200,
    top_p=0.95,
    min_p=0.01,
    repetition_penalty=1.3,
    presence_penalty=0.5,
    frequency_penalty=0.25,
    logit_bias=((9, 4.0), (2, 6.0)),
    min_tokens=10,
    stop_token_ids=(2,),
    logprobs=3,
)


def random_logits(rows=1, seed=0, spread=3.0):
    return (np.random.default_rng(seed).standard_normal((rows, VOCAB)) * spread).astype(np.float32)


def sample_rows(logits, states):
    return sampler.sample(logits, [sampler.SampleTask(row, state) for row, state in enumerate(states)])


def score(logits, token_ids, top):
    return sampler.sample(logits, [sampler.ScoreTask(row, token_id, top) for row, token_id in enumerate(token_ids)])


def start(sampling, output=(), sample_index=0):
    return SamplerState.after(sampling, sample_index, [*PROMPT, *output], len(PROMPT))


def run(sampling, logits, sample_index=0):
    state = start(sampling, sample_index=sample_index)
    return [sample_rows(row[None], [state])[0] for row in logits]


def probabilities(logits, state):
    ids, weights = candidates(adjusted_scores(logits, state), state.sampling)
    result = np.zeros(VOCAB)
    result[slice(None) if ids is None else ids] = weights / weights.sum()
    return result


@seeded
@given(
    seed=st.integers(0, 10_000),
    spread=st.sampled_from([0.1, 3.0, 10.0]),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 5, 300, VOCAB, 10**6]),
    top_p=st.sampled_from([1.0, 0.99, 0.9, 0.4, 0.001]),
    min_p=st.sampled_from([0.0, 0.02, 0.5]),
    repetition_penalty=st.sampled_from([1.0, 0.7, 1.8]),
    min_tokens=st.sampled_from([0, 30, 31]),
)
def test_probabilities_equal_those_of_transformers(seed, spread, **values):
    logits, output = random_logits(seed=seed, spread=spread), list(range(5, 35))
    sampling = Sampling(100, logit_bias=((6, 5.0), (2, 7.5), (400, -3.0)), stop_token_ids=(2, 3), **values)
    processors = [
        reference.SequenceBiasLogitsProcessor([[[token], bias] for token, bias in sampling.logit_bias]),
        reference.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        reference.MinNewTokensLengthLogitsProcessor(len(PROMPT), sampling.min_tokens, [2, 3]),
        reference.TemperatureLogitsWarper(sampling.temperature),
        reference.TopKLogitsWarper(sampling.top_k or VOCAB),
        reference.TopPLogitsWarper(sampling.top_p),
        reference.MinPLogitsWarper(sampling.min_p),
    ]
    expected = torch.tensor(logits, dtype=torch.float64)
    for processor in processors:
        expected = processor(torch.tensor([PROMPT + output]), expected)
    np.testing.assert_allclose(probabilities(logits[0], start(sampling, output)), expected.softmax(1)[0], atol=1e-5)


def test_frequency_and_presence_penalties_count_the_output_alone():
    logits = random_logits()[0]
    state = start(Sampling(9, frequency_penalty=0.5, presence_penalty=-2.0), output=[5, 8, 8, 8])
    expected = logits.copy()
    expected[5] -= 0.5 - 2
    expected[8] -= 3 * 0.5 - 2
    np.testing.assert_allclose(adjusted_scores(logits, state), expected, atol=1e-6)


@seeded
@given(st.lists(st.integers(0, 12), min_size=1, max_size=60), st.integers(1, 70), st.floats(0, 0.999))
def test_selection_agrees_with_a_stable_sort_where_values_tie(levels, count, share):
    weights = np.array([*levels, 16], dtype=np.float32) / 16
    order = np.argsort(-weights, kind="stable")
    assert largest(weights, count).tolist() == sorted(order[:count])
    needed = np.searchsorted(np.cumsum(weights[order], dtype=float), share * weights.sum(dtype=float)) + 1
    assert nucleus(weights, share).tolist() == sorted(order[:needed])


@pytest.mark.parametrize("varied", ["seed", "sample_index", "position"])
def test_draws_follow_the_distribution(varied):
    logits, sampling, draws = random_logits(spread=1.5)[0], Sampling(1, temperature=0.8), 6000
    fixed = {"seed": 0, "sample_index": 0, "position": 0}
    drawn = [sample_token(logits, sampling, uniform(**fixed | {varied: value})) for value in range(draws)]
    expected = torch.tensor(logits / 0.8).softmax(0).numpy() * draws
    observed, common = np.bincount(drawn, minlength=VOCAB), expected >= 5
    expected, observed = (np.append(counts[common], counts[~common].sum()) for counts in (expected, observed))
    chi_squared, freedom = ((observed - expected) ** 2 / expected).sum(), len(expected) - 1
    assert abs(chi_squared - freedom) < 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(("point", "expected"), [(0.0, 300), (0.5, 601), (1 - 2**-53, 601)])
def test_the_ends_of_the_range_never_draw_a_barred_token(point, expected):
    scores = np.full(VOCAB, -np.inf, dtype=np.float32)
    scores[[300, 601]] = 1.0
    assert sample_token(scores, Sampling(1, temperature=1.0), point) == expected


def test_each_seed_and_sample_has_its_own_repeatable_tokens():
    logits = random_logits(30)
    runs = [run(replace(EVERYTHING, seed=seed), logits, index) for seed in (0, 1, 2**64 - 1) for index in (0, 1)]
    assert len(set(map(tuple, runs))) == 6
    assert run(replace(EVERYTHING, seed=1), logits, 1) == runs[3]


def test_a_row_does_not_depend_on_its_batch_and_is_left_unchanged():
    logits = random_logits(4)
    samplings = [EVERYTHING, Sampling(1), Sampling(1, temperature=1.0, top_p=0.5), replace(EVERYTHING, temperature=0)]
    together = sample_rows(logits, [start(sampling) for sampling in samplings])
    assert np.array_equal(logits, random_logits(4))
    assert together == [run(sampling, [row])[0] for sampling, row in zip(samplings, logits, strict=True)]
    assert together[1] == Token(logits[1].argmax())


def test_a_rebuilt_state_goes_on_like_an_advanced_one():
    logits = random_logits(spread=6.0).repeat(40, axis=0)  # so that tokens repeat, and the penalties matter
    tokens = run(EVERYTHING, logits)
    ids = [token.id for token in tokens]
    assert [sample_rows(logits[:1], [start(EVERYTHING, ids[:done])])[0] for done in range(40)] == tokens
    assert len(set(ids)) < len(ids) - 5


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_stop_token_waits_for_min_tokens(temperature):
    sampling = Sampling(9, temperature=temperature, min_tokens=3, stop_token_ids=(2,), logit_bias=((2, 100.0),))
    assert [token.id == 2 for token in run(sampling, random_logits(4))] == [False, False, False, True]


@pytest.mark.parametrize("sampling", [Sampling(1), EVERYTHING])
@pytest.mark.parametrize(("place", "value"), [(0, np.nan), (VOCAB - 1, np.nan), (9, np.inf), (slice(None), -np.inf)])
def test_non_finite_logits_fail_their_own_row_only(sampling, place, value):
    logits = random_logits(3)
    healthy = sample_rows(logits, [start(sampling) for _ in logits])
    logits[1, place] = value
    results = sample_rows(logits, [start(sampling) for _ in logits])
    assert results[1].code == score(logits, [0, 0, 0], 1)[1].code == "non_finite_logits"
    assert results[::2] == healthy[::2]


@seeded
@given(
    spread=st.sampled_from([0.0, 1e-40, 3.0, 5e37]),
    temperature=st.sampled_from([0.0, 5e-324, 1e-40, 1.0, 1e308]),
    top_k=st.sampled_from([0, 1, 2**70]),
    top_p=st.sampled_from([0.0, 5e-324, 1 - 2**-53, 1.0]),
    min_p=st.sampled_from([0.0, 5e-324, 1.0]),
    repetition_penalty=st.sampled_from([5e-324, 1.0, 1e308]),
    frequency_penalty=st.sampled_from([-1e300, 0.0, 1e300]),
    presence_penalty=st.sampled_from([-1e300, 0.0, 1e300]),
    logit_bias=st.sampled_from([(), ((5, 1e308), (6, -1e308)), tuple((token, -100.0) for token in range(VOCAB))]),
    stop_token_ids=st.sampled_from([(), tuple(range(VOCAB))]),
    min_tokens=st.sampled_from([0, 5]),
)
def test_extreme_parameters_still_give_a_token(spread, **values):
    logits = random_logits(3, spread=spread)
    logits[:, 6:20] = -np.inf
    for token in run(Sampling(9, logprobs=2, **values), logits):
        assert 0 <= token.id < VOCAB
        json.dumps(token, allow_nan=False)


@pytest.mark.parametrize("values", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 1}, {"min_p": 1.0}])
def test_the_narrowest_setting_of_each_filter_is_greedy(values):
    logits = random_logits(20)
    tokens = run(Sampling(20, **{"temperature": 1.0} | values), logits)
    assert [token.id for token in tokens] == logits.argmax(axis=1).tolist()


def test_logprobs_are_those_of_the_raw_logits():
    logits = random_logits(5)
    expected = torch.tensor(logits).log_softmax(1)
    tokens = run(EVERYTHING, logits)
    assert score(logits, [token.id for token in tokens], 3) == tokens
    assert np.array_equal(logits, random_logits(5))
    for token, row in zip(tokens, expected, strict=True):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-5)
        assert [index for index, _ in token.top] == row.topk(3).indices.tolist()
        assert [logprob for _, logprob in token.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-5)


def test_an_impossible_token_has_a_finite_logprob():
    logits = np.array([[0.0, -np.inf]], dtype=np.float32)
    assert score(logits, [1], 5) == [Token(1, MIN_LOGPROB, ((0, 0.0), (1, MIN_LOGPROB)))]
