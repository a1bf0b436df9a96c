"""Small models under qemu, against Transformers in this process."""

from unittest import mock

import numpy as np
import pytest

from llm_engine.backends.cpu import host
from llm_engine.config import EngineOptions
from tests.support import reference
from tests.support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.latent_families import latent_checkpoint
from tests.support.mamba_families import mamba_checkpoint
from tests.support.recurrent_families import recurrent_checkpoint
from tests.support.rounding import TOLERANCE, RoundedModel
from tests.support.stepping import config_logprobs
from tests.support.variants import AWKWARD

pytestmark = pytest.mark.slow
# The longest crosses an edge of attention's segments.
SEQUENCES = [np.random.default_rng(length).integers(3, VOCAB_SIZE, length).tolist() for length in (1, 9, 47, 270)]
SHORT = SEQUENCES[:-1]
OTHER_LAYERS = {
    "latent attention and experts": lambda: latent_checkpoint(dtype="bfloat16"),
    "gated delta": lambda: recurrent_checkpoint(dtype="bfloat16"),
    "Mamba-2": lambda: mamba_checkpoint("granite_hybrid", "bfloat16"),
}
each_float_set = pytest.mark.parametrize(("name", "dtype"), [("neon", "float32"), ("neon-bf16", "bfloat16")])


def plan(arm, folder, name, **options):
    sizes = {"num_blocks": 400, "token_budget": 400, "max_model_len": 512}
    config = arm.plan(EngineOptions(str(folder), device="cpu", instruction_set=name, **sizes, **options))
    assert config.arithmetic.split("/")[1] == name
    return config


def logprobs_for_any_chunks_and_threads(arm, config, sequences):
    ours = arm.call(config_logprobs, config, sequences, 300, 1)
    assert np.array_equal(arm.call(config_logprobs, config, sequences, 7, 3), ours)
    return ours


def expected(config, sequences, dtype="float32"):
    return np.concatenate([reference.logprobs(config.folder, sequence, dtype) for sequence in sequences])


def assert_matches_transformers(ours, config, sequences):
    exact = expected(config, sequences)
    if config.layout.dtype == "float32":
        assert np.abs(ours - exact).max() < 1e-3
    else:
        assert np.abs(ours - exact).mean() <= np.abs(expected(config, sequences, config.layout.dtype) - exact).mean()


@pytest.mark.full_tiles
@pytest.mark.parametrize(("name", "dtype"), [("neon", "float32"), ("neon", "bfloat16"), ("neon-bf16", "bfloat16")])
def test_awkward_sizes_match_transformers_with_the_same_bits_for_any_chunks_and_threads(arm, name, dtype):
    config = plan(arm, tiny_checkpoint(dtype="bfloat16", **AWKWARD), name, dtype=dtype)
    assert_matches_transformers(logprobs_for_any_chunks_and_threads(arm, config, SEQUENCES), config, SEQUENCES)


@each_float_set
@pytest.mark.parametrize("layers", OTHER_LAYERS)
def test_the_other_kinds_of_layer_match_transformers(arm, layers, name, dtype):
    config = plan(arm, OTHER_LAYERS[layers](), name, dtype=dtype)
    assert_matches_transformers(logprobs_for_any_chunks_and_threads(arm, config, SHORT), config, SHORT)


@each_float_set
def test_an_int8_cache_stays_near_transformers(arm, name, dtype):
    config = plan(arm, tiny_checkpoint(dtype="bfloat16", **AWKWARD), name, dtype=dtype, kv_cache_dtype="int8")
    ours, exact = logprobs_for_any_chunks_and_threads(arm, config, SHORT), expected(config, SHORT)
    assert (np.exp(exact) * (exact - ours)).sum(-1).mean() < 0.005


@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_a_quantised_model_matches_transformers_with_the_same_roundings(arm, recipe):
    config = plan(arm, tiny_checkpoint(), "neon-i8mm", quantization=recipe)
    ours = logprobs_for_any_chunks_and_threads(arm, config, SHORT)
    with mock.patch.object(host, "host_features", return_value=arm.call(host.host_features)):
        assert RoundedModel(config).sequences_error(ours, SHORT) < TOLERANCE
