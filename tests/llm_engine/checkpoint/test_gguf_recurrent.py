"""A GGUF file of Qwen3.5 gives the model that Transformers reads from the same file."""

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from llm_engine.checkpoint.gguf.blocks import BLOCK_TYPES, unpack_rows
from llm_engine.checkpoint.gguf.model import Tiling
from llm_engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from llm_engine.checkpoint.quantization.quantized import cut_format
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import SEQUENCES, our_logprobs, plan
from tests.support.gguf_files import encode, write_gguf
from tests.support.weight_formats import dequantize

SETTINGS = {
    "context_length": 2048,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "block_count": 3,
    "nextn_predict_layers": 1,
    "full_attention_interval": 2,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e4,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 8,
    "ssm.group_count": 4,
    "ssm.time_step_rank": 8,
    "ssm.inner_size": 192,
}
SHAPES = {
    "blk.0.attn_qkv.weight": (256, 64),
    "blk.0.attn_gate.weight": (192, 64),
    "blk.0.ssm_alpha.weight": (8, 64),
    "blk.0.ssm_beta.weight": (8, 64),
    "blk.0.ssm_conv1d.weight": (256, 4),
    "blk.0.ssm_dt.bias": (8,),
    "blk.0.ssm_norm.weight": (24,),
    "blk.0.ssm_out.weight": (64, 192),
    "blk.1.attn_q.weight": (256, 64),
    **{f"blk.{index}.post_attention_norm.weight": (64,) for index in range(3)},
}
MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
EXPERT_SETTINGS = {
    "feed_forward_length": None,
    "expert_count": 4,
    "expert_used_count": 2,
    "expert_feed_forward_length": 64,
    "expert_shared_feed_forward_length": 96,
}
EXPERT_SHAPES = {"gate_inp": (4, 64), "gate_inp_shexp": (64,), "down_shexp": (64, 96)}
EXPERT_SHAPES |= dict.fromkeys(("gate_exps", "up_exps", "down_exps"), (4, 64, 64))
EXPERT_SHAPES |= dict.fromkeys(("gate_shexp", "up_shexp"), (96, 64))


def write_qwen35(path, architecture, types="F32", merged=False):
    """Turn a Qwen3 of two layers into a Qwen3.5, with random tensors where the two differ."""
    random, settings, shapes = np.random.default_rng(0), SETTINGS, SHAPES
    gone = [f"0.attn_{name}" for name in ("q", "k", "v", "q_norm", "k_norm", "output")] + ["0.ffn_norm", "1.ffn_norm"]
    if architecture == "qwen35moe":
        settings = settings | EXPERT_SETTINGS
        shapes = shapes | {f"blk.{i}.ffn_{name}.weight": shape for i in (0, 1) for name, shape in EXPERT_SHAPES.items()}
        gone += [f"{i}.ffn_{name}" for i in (0, 1) for name in ("gate", "up", "down")]
    tensors = {name: random.normal("norm" in name, shape[-1] ** -0.5, shape) for name, shape in shapes.items()}
    tensors = {name: each.astype(np.float32) for name, each in tensors.items()}
    tensors["blk.0.ssm_a"] = -np.geomspace(0.005, 0.3, 8, dtype=np.float32)
    tensors |= {f"blk.{name}.weight": None for name in gone}
    for name, members in MERGED.items() if merged else ():
        tensors[f"blk.0.{name}.weight"] = np.concatenate([tensors.pop(f"blk.0.{each}.weight") for each in members])
    metadata = {"general.architecture": architecture} | {
        f"{architecture}.{key}": each for key, each in settings.items()
    }
    return write_gguf(tiny_checkpoint("qwen3"), path, types, metadata=metadata, tensors=tensors)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_a_file_equals_what_transformers_reads_from_it(tmp_path, architecture):
    path = write_qwen35(tmp_path / "model.gguf", architecture)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32).eval()
    with torch.inference_mode():
        expected = torch.cat([model(torch.tensor([each]), use_cache=False).logits[0] for each in SEQUENCES])
    assert np.abs(our_logprobs(plan(path, "reference")) - expected.log_softmax(-1).numpy()).max() < 1e-3


def test_merged_projections_give_the_same_model(tmp_path):
    apart, merged = (write_qwen35(tmp_path / f"{each}.gguf", "qwen35", merged=each) for each in (False, True))
    np.testing.assert_array_equal(our_logprobs(plan(merged, "reference")), our_logprobs(plan(apart, "reference")))


def test_float32_convolutions_and_routers_do_not_widen_the_kv(tmp_path):
    assert plan(write_qwen35(tmp_path / "model.gguf", "qwen35moe", "BF16"), dtype="auto").layout.dtype == "bfloat16"


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_value_heads_change_columns_with_their_exact_values(type_name):
    stored = encode(np.random.default_rng(0).normal(size=(3, 768)).astype(np.float32), type_name)
    own = cut_format(BLOCK_TYPES[type_name].format, range(128, 256), 768)
    found = unpack_rows(type_name, stored, 768).take_inputs(Tiling(1, 0, 2, 128).sources(768), own)
    heads = gguf.dequantize(stored, gguf.GGMLQuantizationType[type_name]).reshape(3, 6, 128)
    np.testing.assert_array_equal(dequantize(found), heads[:, [0, 2, 4, 1, 3, 5]].reshape(3, -1))


def test_words_are_split_as_transformers_splits_them():
    assert PRE_TOKENIZERS["qwen35"].steps[0] == PRETOKENIZE_REGEX
