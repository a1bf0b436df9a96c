"""LFM2 equals Transformers, and gives the same bits however the state of its convolutions has travelled."""

import numpy as np
import pytest

from llm_engine.planning import machine
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import our_logprobs, plan, rounded_error, worst_error
from tests.support.recurrent_families import (
    check_routes_change_no_bit,
    check_state_passes_between_degrees,
    check_tentative_tokens,
)
from tests.support.rounding import TOLERANCE

pytestmark = pytest.mark.slow
BACKENDS = ["cpu", "reference"]


def lfm2(**changes):
    """As the published configs do, it lists its attention layers, and states an MLP size that is then adjusted."""
    settings = {"num_hidden_layers": 4, "full_attn_idxs": [2], "block_ff_dim": 140, "block_multiple_of": 32}
    return tiny_checkpoint("lfm2", num_key_value_heads=2, **settings | changes)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("changes", [{}, {"conv_bias": True, "conv_L_cache": 5}], ids=["usual", "biased"])
def test_it_equals_transformers(changes, backend):
    assert worst_error(lfm2(**changes), backend) < 1e-3


def test_the_bits_do_not_depend_on_the_cuts_or_the_threads():
    config = plan(lfm2())
    whole = our_logprobs(config, chunk=90)
    for chunk, threads in ((1, 1), (2, 2), (13, 3)):
        assert np.array_equal(our_logprobs(config, chunk, threads), whole)


def test_int8_weights_equal_transformers_with_the_same_values():
    assert rounded_error(plan(lfm2(), quantization="int8")) < TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS)
def test_tentative_tokens_enter_the_state_only_as_far_as_they_are_accepted(backend):
    config = plan(lfm2(), backend)
    check_tentative_tokens(config, ends=(11, 9, 3, 11), tentative=(1, 5, 3, 0), accepted=(0, 1, 2, 0))


def test_a_hand_off_a_hit_from_the_store_and_a_drain_change_no_bit():
    check_routes_change_no_bit(lfm2(), num_blocks=200)


@pytest.mark.parametrize(("backend", "degrees"), [("cpu", (1, 2)), ("reference", (2, 1))])
def test_a_state_passes_between_degrees_of_tensor_parallelism(backend, degrees):
    check_state_passes_between_degrees(lfm2(), backend, degrees)


def test_on_a_gpu_it_runs_in_plain_torch_and_says_why(monkeypatch):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)])
    config = plan(lfm2(), None, device="cuda")
    assert config.backend == "reference"
    assert any("do not cover short convolutions" in note for note in config.notes)


def test_what_its_state_cannot_fit_is_refused():
    with pytest.raises(StartError, match="short convolutions beside attention heads of 12 channels"):
        plan(lfm2(hidden_size=48))
    with pytest.raises(StartError, match="a model without attention"):
        plan(lfm2(full_attn_idxs=[]))
