"""Granite 4.0 and Nemotron-H equal Transformers, and give the same bits however their state has travelled."""

import json
from contextlib import closing

import numpy as np
import pytest
from transformers import AutoTokenizer

from llm_engine.cache.spec import FLOAT_BYTES
from llm_engine.checkpoint.files import read_config
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.parallel.sharding import possible_degrees
from llm_engine.planning import machine
from llm_engine.planning.describe import describe
from llm_engine.spec.errors import StartError
from tests.llm_engine.models.test_lora import SEQUENCES, adapters_of, errors, logprobs
from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import our_logprobs, plan, rounded_error, worst_error
from tests.support.mamba_families import MAMBA_FAMILIES, mamba_checkpoint
from tests.support.recurrent_families import (
    check_routes_change_no_bit,
    check_state_passes_between_degrees,
    check_tentative_tokens,
)
from tests.support.rounding import TOLERANCE
from tests.support.stepping import model_logprobs

pytestmark = pytest.mark.slow
BACKENDS = ["cpu", "reference"]
GROUPINGS = ["granite_hybrid", "nemotron_h"]  # one group for all KV heads, and several for each


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MAMBA_FAMILIES)
def test_a_family_equals_transformers(name, backend):
    assert worst_error(mamba_checkpoint(name), backend) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_settings_that_no_published_model_has_are_followed(backend):
    changes = {"mamba_conv_bias": False, "mamba_proj_bias": True, "mamba_d_conv": 3, "time_step_limit": [0.4, 1.2]}
    folder = mamba_checkpoint("granite_hybrid", position_embedding_type="rope", mamba_d_state=10, **changes)
    assert worst_error(folder, backend) < 1e-3


@pytest.mark.parametrize("name", ["granite_hybrid_moe", "nemotron_h_moe"])
def test_a_checkpoint_may_have_the_names_and_the_config_of_transformers_5(name):
    family, settings = MAMBA_FAMILIES[name]
    assert worst_error(tiny_checkpoint(family, fused_experts=True, **settings), "reference") < 1e-3


@pytest.mark.parametrize("shared_size", [96, 0])
def test_a_granite_with_attention_only_may_have_a_shared_expert(shared_size):
    settings = MAMBA_FAMILIES["granitemoe"][1] | {"shared_intermediate_size": shared_size}
    assert worst_error(tiny_checkpoint("granitemoeshared", **settings), "reference") < 1e-3


@pytest.mark.full_tiles
def test_the_trained_granite_gives_the_greedy_tokens_of_transformers():
    model, question = "ibm-granite/granite-4.0-350m", [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = AutoTokenizer.from_pretrained(model).apply_chat_template(question, add_generation_prompt=True).input_ids
    answer = reference.greedy(model, prompt, 12)
    sequence, config = prompt + answer[:-1], plan(model, max_model_len=256)
    with closing(load_model(config, CoreShare(1))) as decoder:
        [ours] = model_logprobs(decoder, config, [sequence], len(prompt))
    assert config.path == "tuned"
    assert ours[-len(answer) :].argmax(-1).tolist() == answer
    assert np.abs(ours - reference.logprobs(model, sequence)).max() < 1e-3


@pytest.mark.parametrize("name", GROUPINGS)
def test_the_bits_do_not_depend_on_the_cuts_or_the_threads(name):
    config = plan(mamba_checkpoint(name))
    whole = our_logprobs(config, chunk=90)
    for chunk, threads in ((1, 1), (2, 2), (13, 3)):
        assert np.array_equal(our_logprobs(config, chunk, threads), whole)


@pytest.mark.parametrize(("name", "recipe"), [("granite_hybrid_moe", "int8"), ("nemotron_h_moe", "int4")])
def test_quantised_weights_equal_transformers_with_the_same_values(name, recipe):
    assert rounded_error(plan(mamba_checkpoint(name), quantization=recipe)) < TOLERANCE


def test_a_model_without_an_mlp_is_quantised():
    folder = mamba_checkpoint("nemotron_h", hybrid_override_pattern="M*", num_hidden_layers=2)
    assert rounded_error(plan(folder, "reference", quantization="int4")) < TOLERANCE


@pytest.mark.parametrize(("name", "backend"), [("granite_hybrid", "reference"), ("nemotron_h", "cpu")])
def test_adapters_equal_peft(name, backend):
    base = mamba_checkpoint(name)
    targets = ["in_proj", "q_proj", "up_proj", "down_proj", "shared_mlp.input_linear"]
    folders = adapters_of(base, [{"r": 16, "lora_alpha": 32, "target_modules": targets}, None])
    ours = logprobs(plan(base, backend), folders, SEQUENCES[:2])
    assert max(errors(ours, base, folders)) < 1e-3 < errors(ours, base, [None])[0]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", GROUPINGS)
def test_tentative_tokens_enter_the_state_only_as_far_as_they_are_accepted(name, backend):
    config = plan(mamba_checkpoint(name), backend)
    check_tentative_tokens(config, ends=(11, 9, 3, 11), tentative=(1, 5, 3, 0), accepted=(0, 1, 2, 0))


def test_a_hand_off_a_hit_from_the_store_and_a_drain_change_no_bit():
    check_routes_change_no_bit(mamba_checkpoint("nemotron_h"), num_blocks=300)


@pytest.mark.parametrize(("backend", "degrees"), [("cpu", (1, 2)), ("reference", (2, 1))])
@pytest.mark.parametrize("name", GROUPINGS)
def test_a_state_passes_between_degrees_of_tensor_parallelism(name, backend, degrees):
    check_state_passes_between_degrees(mamba_checkpoint(name), backend, degrees)


def granite(hidden_size, heads, kv_heads, mamba_heads):
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    layers = {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}
    return {"model_type": "granitemoehybrid", "mamba_n_heads": mamba_heads, "mamba_d_state": 128, **sizes, **layers}


def nemotron(hidden_size, heads, kv_heads, mamba_heads, mamba_head_dim, pattern="M*-"):
    sizes = {"hidden_size": hidden_size, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    mamba = {"mamba_num_heads": mamba_heads, "mamba_head_dim": mamba_head_dim, "n_groups": 8}
    return {"model_type": "nemotron_h", "hybrid_override_pattern": pattern, **sizes, **mamba}


def facts_of(settings, folder):
    (folder / "config.json").write_text(json.dumps(settings))
    return describe(read_config("model", folder), has_weights=False)


@pytest.mark.parametrize(
    ("settings", "channels", "degrees"),
    [
        pytest.param(granite(768, 12, 4, 48), 1536, [1, 2, 4], id="granite-4.0-h-350m"),
        pytest.param(granite(2048, 32, 8, 64), 4096, [1, 2, 4, 8], id="granite-4.0-h-micro"),
        pytest.param(nemotron(4480, 40, 8, 128, 80), 10240, [1, 2, 4, 8], id="Nemotron-Nano-9B-v2"),
        pytest.param(nemotron(2688, 32, 2, 64, 64, "M*E"), 4096, [1, 2], id="Nemotron-3-Nano-30B-A3B"),
    ],
)
def test_published_shapes_fit_with_little_more_state_than_their_matrices(settings, channels, degrees, tmp_path):
    facts = facts_of(settings, tmp_path)
    assert possible_degrees(facts) == degrees
    assert 1 < facts.layout.kv_heads * facts.layout.state_head_bytes / (channels * 128 * FLOAT_BYTES) < 1.05


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"n_groups": 2}, "128 Mamba-2 heads in 2 groups with 8 KV heads"),
        ({"head_dim": 24}, "Mamba-2 layers beside attention heads of 24 channels"),
        ({"conv_kernel": 1}, "Mamba-2 layers with a kernel of the length 1"),
        ({"mamba_hidden_act": "relu"}, "Mamba-2 layers with the activation relu"),
        ({"mlp_hidden_act": "gelu"}, "the activation gelu without a gate"),
        ({"moe_latent_size": 1024}, "the setting moe_latent_size"),
        ({"hybrid_override_pattern": "M-"}, "a model without attention"),
    ],
)
def test_what_the_decoder_lacks_is_refused_by_name(changes, words, tmp_path):
    with pytest.raises(StartError, match=words):
        facts_of(nemotron(4096, 32, 8, 128, 64) | changes, tmp_path)


def test_on_a_gpu_it_runs_in_plain_torch_and_says_why(monkeypatch):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)])
    config = plan(mamba_checkpoint("nemotron_h"), None, device="cuda")
    assert config.backend == "reference"
    assert any("do not cover Mamba-2 layers" in note for note in config.notes)
