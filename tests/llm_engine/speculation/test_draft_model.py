from functools import partial

import numpy as np
import pytest

from llm_engine.sampling.sampler import SamplerState
from llm_engine.spec.sampling import Sampling
from llm_engine.speculation.draft_model import DraftModel
from tests.support.drafts import with_draft_model
from tests.support.fake_model import VOCAB_SIZE, FakeModel, expected, fake_config

CONFIG = fake_config(windows=(None, 20))


def drafting(token_ids, sampling, seed=0, vocab_size=VOCAB_SIZE):
    """Return a function that drafts after `token_ids`, as they then are, with the fake model itself."""
    config = with_draft_model(CONFIG, seed).draft
    model = DraftModel(config, FakeModel(config), vocab_size)
    state = partial(SamplerState.after, sampling, 0, token_ids, len(token_ids))
    proposer = model.open(token_ids, state, greedy=not sampling.temperature)
    return lambda pass_price=0.0: model.propose([(proposer, 5)], 0.0, pass_price, lambda: 0.0)[0].token_ids


def test_a_model_foretells_its_own_tokens_whatever_was_rejected_before():
    sampling, token_ids = Sampling(5, repetition_penalty=1.5, logit_bias=((3, 1.0),)), list(range(30)) * 5
    propose = drafting(token_ids, sampling)
    assert propose() == [], "the prompt is longer than the budget of a pass"
    for accepted in (0, 5, 2, 4, 5, 1):
        draft = propose()
        assert draft == expected(CONFIG, token_ids, sampling)
        token_ids += [*draft[:accepted], 31]


def test_a_long_sequence_is_seen_through_its_head_and_a_window_of_its_end():
    sampling, token_ids = Sampling(5), list(range(30))
    propose = drafting(token_ids, sampling, seed=3)
    for _ in range(30):
        draft = propose()
        windows = ([*token_ids[:16], *token_ids[16:][-length:]] for length in range(18, 48))
        assert any(draft == expected(CONFIG, seen, sampling) for seen in windows)
        token_ids += [*draft[:2], 31]


def test_a_sampled_guess_follows_the_requests_own_randomness():
    right = 0
    for seed in range(60):
        sampling = Sampling(1, seed=seed, temperature=0.5, top_k=4)
        right += drafting([1, 2, 3], sampling)()[:1] == expected(CONFIG, [1, 2, 3], sampling)
    assert right >= 50


def test_a_pass_that_costs_more_than_it_can_gain_is_not_run():
    assert drafting([1, 2, 3], Sampling(5))(pass_price=1.0) == []


@pytest.mark.parametrize("vocab_size", [8, 64])
def test_an_embedding_of_another_size_gives_only_tokens_that_the_served_model_has(vocab_size):
    last = vocab_size - 1
    draft = drafting(
        [1, last], Sampling(5, repetition_penalty=1.2, logit_bias=((last, -1.0),)), vocab_size=vocab_size
    )()
    assert len(draft) == 5
    assert np.max(draft) < min(vocab_size, VOCAB_SIZE)
