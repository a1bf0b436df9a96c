"""GLM-4.5, MiniMax M2, LFM2-MoE and LFM3, and the text models of Qwen3-VL and SmolVLM, equal Transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from llm_engine.checkpoint.files import read_config
from llm_engine.planning.describe import describe
from llm_engine.spec.errors import StartError
from tests.support import reference
from tests.support.expert_families import SETTINGS, published_checkpoint, seeing_checkpoint
from tests.support.families import SEQUENCES, our_logprobs, plan, rounded_error, worst_error
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.rounding import TOLERANCE

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("family", SETTINGS)
def test_each_family_equals_transformers(family, backend):
    assert worst_error(published_checkpoint(family), backend) < 1e-3


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm4_moe", {"fused_experts": True, "use_qk_norm": False, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("minimax_m2", {"fused_experts": True}),
        ("lfm2_moe", {"fused_experts": True, "use_expert_bias": False, "num_dense_layers": 0}),
        ("lfm3", {"fused_experts": True, "use_sandwich_norm": False}),
        ("lfm3", {"use_attention_gate": False}),
    ],
)
def test_so_it_does_with_other_settings_and_the_names_that_transformers_has_in_memory(family, changes):
    assert worst_error(published_checkpoint(family, **changes), "reference") < 1e-3


@pytest.mark.parametrize("family", SETTINGS)
def test_no_bit_depends_on_chunks_or_threads(family):
    config = plan(published_checkpoint(family))
    whole = our_logprobs(config, chunk=90)
    assert np.array_equal(our_logprobs(config, chunk=1), whole)
    assert np.array_equal(our_logprobs(config, chunk=13, threads=3), whole)


@pytest.mark.parametrize(("recipe", "backend"), [("int8", "cpu"), ("int4", "reference")])
@pytest.mark.parametrize("family", SETTINGS)
def test_quantised_weights_equal_transformers_with_the_same_values(family, recipe, backend):
    config = plan(published_checkpoint(family, fused_experts=True), backend, quantization=recipe)
    assert not [name for name in config.weight_formats if name.endswith((".gate", ".g_proj"))]
    assert rounded_error(config) < TOLERANCE


@pytest.mark.parametrize("family", SETTINGS)
def test_int4_gives_the_same_bits_under_the_published_names_and_in_other_chunks(family):
    published, fused = published_checkpoint(family), published_checkpoint(family, fused_experts=True)
    expected = our_logprobs(plan(fused, quantization="int4"), chunk=90)
    assert np.array_equal(our_logprobs(plan(published, quantization="int4"), chunk=1), expected)


@pytest.mark.parametrize(
    ("family", "backend"),
    [("glm4_moe", "cpu"), ("minimax_m2", "reference"), ("lfm2_moe", "reference"), ("lfm3", "cpu")],
)
def test_two_ranks_hand_off_to_one(family, backend):
    folder, prompt = published_checkpoint(family), random_prompt(70)
    with LocalCluster(folder, prefill_tp=2, decode_tp=1, dtype="float32", attention_backend=backend) as cluster:
        reply = cluster.generate(prompt, 8, logprobs=0)
    assert (reply.route.disaggregated, reply.route.recomputed_tokens) == (True, 0)
    expected = reference.logprobs(folder, prompt + reply.token_ids[:-1])[-8:]
    assert [token.logprob for token in reply.tokens[0]] == pytest.approx(expected.max(-1), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "transposed"),
    [("qwen3_vl", False), ("qwen3_vl_moe", True), ("qwen3_vl_moe", False), ("idefics3", False), ("smolvlm", False)],
)
def test_a_family_that_can_see_equals_transformers_on_text(family, transposed):
    folder = seeing_checkpoint(family, transposed)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype="float32", attn_implementation="eager")
    with torch.inference_mode():
        expected = torch.cat([model(torch.tensor([each])).logits[0].log_softmax(-1) for each in SEQUENCES])
    assert np.abs(our_logprobs(plan(folder, "reference")) - expected.numpy()).max() < 1e-3


def test_routers_in_float32_do_not_widen_a_bfloat16_model_and_stay_exact_if_float32_is_asked_for(tmp_path):
    folder = shutil.copytree(published_checkpoint("glm4_moe"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: each.bfloat16() for name, each in tensors.items() if ".mlp.gate." not in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = plan(folder, dtype="auto")
    assert (config.weight_dtype, config.layout.dtype) == ("bfloat16", "bfloat16")
    assert worst_error(folder) < 1e-3


@pytest.mark.parametrize("groups", [{"n_group": 4}, {"n_group": 6}, {"topk_group": 0}, {"topk_group": 4}])
def test_groups_that_cannot_hold_a_choice_are_declined(tmp_path, groups):
    folder = shutil.copytree(published_checkpoint("glm4_moe"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | groups))
    with pytest.raises(StartError, match=r"2 of 6 experts in \d of \d groups"):
        plan(folder)


@pytest.mark.parametrize("layer_types", [["linear_attention", "full_attention"], ["full_attention"] * 2])
@pytest.mark.parametrize("family", ["qwen4", "qwen4_moe", "qwen4_exp"])
def test_qwen4_is_refused_by_name_although_its_configs_say_full_attention(tmp_path, family, layer_types):
    indexer = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 4}
    text = {"num_hidden_layers": 2} | {f"indexer_{name}": value for name, value in indexer.items()}
    settings = AutoConfig.for_model(family, text_config=text).to_dict()
    settings["text_config"]["layer_types"] = layer_types
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(StartError, match=family):
        describe(read_config("model", tmp_path), has_weights=False)
