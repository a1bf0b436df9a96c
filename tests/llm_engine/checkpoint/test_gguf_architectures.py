"""A GGUF file of a hybrid model, a scored mixture or latent attention gives the model that it was converted from."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Mistral4ForCausalLM

from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.checkpoint.quantization.quantized import MXFP4
from llm_engine.layers.parts import Matrix
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.converted_gguf import with_exact_values, with_score_biases, write_converted
from tests.support.dense_families import dense_checkpoint
from tests.support.dense_gguf import write_dense_gguf
from tests.support.expert_families import published_checkpoint
from tests.support.families import SEQUENCES, our_logprobs, plan, their_logprobs
from tests.support.gguf_files import write_gguf
from tests.support.latent_families import latent_checkpoint, mistral4_checkpoint
from tests.support.mamba_families import mamba_checkpoint
from tests.support.recurrent_families import recurrent_checkpoint

ONLY_ATTENTION = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
GROUPS = {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 1}
LFM2 = {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "intermediate_size": 128}
SOURCES = {
    "granite-4.0": lambda: mamba_checkpoint("granite_hybrid", **ONLY_ATTENTION),
    "granitemoe": lambda: mamba_checkpoint("granitemoe"),
    "granitemoe-shared": lambda: mamba_checkpoint("granite_hybrid_moe", **ONLY_ATTENTION),
    "granitehybrid": lambda: mamba_checkpoint("granite_hybrid"),
    "granitehybrid-moe": lambda: mamba_checkpoint("granite_hybrid_moe"),
    "nemotron_h": lambda: mamba_checkpoint("nemotron_h", head_dim=32),
    "nemotron_h_moe": lambda: mamba_checkpoint("nemotron_h_moe"),
    "deepseek2": lambda: with_score_biases(latent_checkpoint("deepseek_v3", n_shared_experts=2)),
    "deepseek2-v2": lambda: latent_checkpoint("deepseek_v2"),
    "deepseek2-v2-groups": lambda: latent_checkpoint("deepseek_v2", **GROUPS),
    "deepseek2-glm": lambda: with_score_biases(latent_checkpoint("glm4_moe_lite")),
    "glm4moe": lambda: published_checkpoint("glm4_moe"),
    "glm4moe-air": lambda: published_checkpoint("glm4_moe", use_qk_norm=False),
    "minimax-m2": lambda: published_checkpoint("minimax_m2"),
    "lfm2": lambda: tiny_checkpoint("lfm2", block_multiple_of=32, **LFM2),
    "lfm2moe": lambda: published_checkpoint("lfm2_moe"),
    "lfm3": lambda: published_checkpoint("lfm3"),
    "qwen3next": lambda: recurrent_checkpoint("qwen3_next"),
}


def error(source, path):
    return np.abs(our_logprobs(plan(path, "reference")) - their_logprobs(source)).max()


def fuse(fused, *members):
    """Return an edit that puts one tensor in the place of these, wherever a layer has them all."""

    def edit(settings, tensors):
        for index in range(settings["block_count"]):
            for suffix in ("weight", "bias"):
                names = [f"blk.{index}.{member}.{suffix}" for member in members]
                if all(name in tensors for name in names):
                    parts = [tensors.pop(name) for name in names]
                    tensors[f"blk.{index}.{fused}.{suffix}"] = np.concatenate(parts, max(0, parts[0].ndim - 2))
        assert any(f".{fused}." in name for name in tensors)

    return edit


@pytest.mark.parametrize("name", SOURCES)
def test_a_file_equals_the_original(tmp_path, name):
    source = SOURCES[name]()
    path = write_converted(source, tmp_path / "model.gguf")
    assert error(source, path) < 1e-3
    assert plan(path, dtype="auto").layout == plan(source).layout


@pytest.mark.parametrize("name", SOURCES)
def test_a_quantised_file_equals_the_original_and_its_float32_tensors_do_not_widen_the_kv(tmp_path, name):
    source = with_exact_values(SOURCES[name](), tmp_path / "exact")
    path = write_converted(source, tmp_path / "model.gguf", "MXFP4 MXFP4 BF16")
    assert error(source, path) < 1e-3
    config = plan(path, dtype="auto")
    assert set(config.weight_formats.values()) == {MXFP4}
    assert config.layout.dtype == "bfloat16"


@pytest.mark.parametrize(("types", "dtype"), [("Q8_0", "bfloat16"), ("BF16", "bfloat16"), ("F16", "float16")])
def test_the_router_of_gemma_4_does_not_widen_the_kv(tmp_path, types, dtype):
    path = write_dense_gguf(dense_checkpoint("gemma4-26b"), tmp_path / "model.gguf", types)
    assert plan(path, dtype="auto").layout.dtype == dtype


def test_a_float32_router_in_a_safetensors_checkpoint_does_not_widen_it(tmp_path):
    folder = shutil.copytree(mamba_checkpoint("nemotron_h_moe"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    narrowed = {name: each if ".gate." in name else each.bfloat16() for name, each in tensors.items()}
    save_file(narrowed, folder / "model.safetensors")
    assert plan(folder, dtype="auto").layout.dtype == "bfloat16"
    assert plan(folder, dtype="float32").weight_dtype == "float32"


@pytest.mark.parametrize(("name", "held"), [("granitemoe", "float32"), ("lfm2", "bfloat16")])
def test_float32_arithmetic_widens_the_weights_only_for_a_float32_router(tmp_path, name, held):
    assert plan(write_converted(SOURCES[name](), tmp_path / "model.gguf", "BF16"), dtype="float32").weight_dtype == held


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("qwen3next", fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")),
        ("lfm2moe", fuse("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")),
        ("glm4moe", fuse("attn_qkv", "attn_q", "attn_k", "attn_v")),  # with biases
        ("granitehybrid", fuse("attn_qkv", "attn_q", "attn_k", "attn_v")),  # with interleaved rows
    ],
)
def test_fused_tensors_give_the_same_model(tmp_path, name, edit):
    source = with_exact_values(SOURCES[name](), tmp_path / "exact")
    assert error(source, write_converted(source, tmp_path / "model.gguf", "MXFP4", edit)) < 1e-3


def test_the_first_files_of_qwen3_next_have_the_projection_of_transformers(tmp_path):
    source = SOURCES["qwen3next"]()

    def as_at_first(settings, tensors):
        for name, weight in load_file(source / "model.safetensors").items():
            if "in_proj_qkvz" in name:
                block = f"blk.{name.split('.')[2]}"
                tensors[f"{block}.ssm_in.weight"] = weight.numpy()
                del tensors[f"{block}.attn_qkv.weight"], tensors[f"{block}.attn_gate.weight"]

    assert error(source, write_converted(source, tmp_path / "model.gguf", edit=as_at_first)) < 1e-3


@pytest.mark.parametrize("types", ["F32", "MXFP4"])
def test_the_first_files_of_deepseek_expand_the_latent_with_one_matrix(tmp_path, types):
    source = with_exact_values(SOURCES["deepseek2"](), tmp_path / "exact")

    def as_at_first(settings, tensors):
        settings["attention.head_count_kv"] = settings["attention.head_count"]
        for kind in ("key", "value"):
            settings[f"attention.{kind}_length"] = settings.pop(f"attention.{kind}_length_mla")
        for name, weight in load_file(source / "model.safetensors").items():
            if "kv_b_proj" in name:
                block = f"blk.{name.split('.')[2]}"
                tensors[f"{block}.attn_kv_b.weight"] = weight.numpy()
                del tensors[f"{block}.attn_k_b.weight"], tensors[f"{block}.attn_v_b.weight"]

    assert error(source, write_converted(source, tmp_path / "model.gguf", types, as_at_first)) < 1e-3


@pytest.mark.parametrize(
    ("types", "architecture", "stated"),
    [
        ("F32", "mistral4", {}),
        ("MXFP4", "mistral4", {}),
        ("F32", "deepseek2", {"attention.temperature_scale": 0.1, "attention.temperature_length": 64}),
    ],
)
def test_mistral_4_is_read_under_either_name(tmp_path, types, architecture, stated):
    source = with_exact_values(mistral4_checkpoint(tmp_path / "original"), tmp_path / "exact")
    path = write_converted(source, tmp_path / "model.gguf", types, architecture=architecture, **stated)
    model = Mistral4ForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.inference_mode():
        expected = torch.cat([model(torch.tensor([each]), use_cache=False).logits[0] for each in SEQUENCES])
    assert np.abs(our_logprobs(plan(path, "reference")) - expected.log_softmax(-1).numpy()).max() < 1e-3


def test_a_rank_gets_its_own_decays_of_qwen3_next(tmp_path):
    source = SOURCES["qwen3next"]()
    weights = open_checkpoint("model", write_converted(source, tmp_path / "model.gguf")).gguf
    both = load_file(source / "model.safetensors")["model.layers.0.linear_attn.in_proj_ba.weight"]
    found = weights.matrix(Matrix("layers.0.linear_attn.in_proj_a", range(4, 8), range(64)))
    assert torch.equal(found, both[[10, 11, 14, 15]])  # Each of four key heads has two betas, then two decays.


@pytest.mark.parametrize(("family", "architecture"), [("qwen3", "qwen3vl"), ("qwen3_moe", "qwen3vlmoe")])
def test_the_text_model_of_qwen3_vl_is_a_qwen3(tmp_path, family, architecture):
    source = tiny_checkpoint(family)
    stated = {f"{architecture}.n_deepstack_layers": 3, f"{architecture}.rope.dimension_sections": [4, 2, 2, 0]}
    path = write_gguf(source, tmp_path / "model.gguf", metadata=stated | {"general.architecture": architecture})
    assert error(source, path) < 1e-3


@pytest.mark.parametrize(
    ("name", "stated", "words"),
    [
        ("granite-4.0", {"attention.head_count_kv": [2, 4, 2]}, "layers that differ in their attention.head_count_kv"),
        ("granite-4.0", {"attention.head_count_kv": [2, 0, 2]}, "layers that differ in their attention.head_count_kv"),
        ("granite-4.0", {"attention.head_count_kv": [2, 2]}, "not those of 3 layers"),
        ("granite-4.0", {"expert_count": 4}, "a mixture of experts in the architecture granite"),
        ("granitehybrid", {"attention.head_count_kv": [0, 0, 0]}, "no layer with attention"),
        ("granitehybrid", {"attention.head_count_kv": [0, 2, 2]}, "no tensor blk.2.attn_q.weight"),
        ("granitehybrid", {"rope.dimension_count": 8}, "rope.dimension_count other than"),  # as in Bamba
        ("granitehybrid", {"ssm.group_count": 3}, "128 Mamba channels in 4 heads and 3 groups"),
        ("granitehybrid", {"ssm.state_size": 2**31}, "ssm_in.weight has the shape"),
        ("nemotron_h", {"feed_forward_length": [0, 96, 0, 0, 64]}, "layers that differ in their feed_forward_length"),
        ("nemotron_h_moe", {"moe_latent_size": 32}, "experts that work in a latent space"),
        ("deepseek2", {"rope.dimension_count": 48}, "rotate 48 of the 48 channels"),
        ("deepseek2", {"attention.kv_lora_rank": 32}, "attn_kv_a_mqa.weight has the shape"),
        ("deepseek2", {"attention.temperature_scale": 0.1}, "temperature_scale outside Mistral's models"),
        ("deepseek2", {"expert_gating_func": 1}, "the tensor 'blk.1.exp_probs_b.bias'"),
        ("glm4moe", {"expert_gating_func": 1}, "softmax scores"),
        ("glm4moe", {"expert_gating_func": 4}, "the expert_gating_func 4"),
        ("glm4moe", {"expert_group_used_count": 4}, "expert_group_used_count cannot be 4"),
        ("glm4moe", {"expert_weights_scale": float("nan")}, "expert_weights_scale cannot be nan"),
        ("glm4moe", {"nextn_predict_layers": 3}, "nextn_predict_layers cannot be 3"),
        ("lfm2", {"attention.sliding_window": 8}, "an LFM2 with a sliding window"),
        ("qwen3next", {"attention.recurrent_layers": [True] * 5}, "contradict each other"),
    ],
)
def test_a_file_that_we_cannot_follow_is_refused_from_its_header(tmp_path, name, stated, words):
    with pytest.raises(StartError, match=words):
        open_checkpoint("model", write_converted(SOURCES[name](), tmp_path / "model.gguf", **stated))
