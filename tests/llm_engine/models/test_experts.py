"""Mixtures of experts, on the tuned path (the backend `cpu`) and on the torch decoder (`reference`)."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_engine.backends.cpu import host
from llm_engine.checkpoint.quantization.quantized import MXFP4
from llm_engine.planning import machine
from llm_engine.planning.sizing import active_weight_bytes, describe_weights
from llm_engine.spec.errors import StartError
from tests.support import reference
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import our_logprobs, plan, rounded_error, their_logprobs, worst_error
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.quantized_checkpoints import block_fp8, gptq, write_quantized
from tests.support.rounding import TOLERANCE

pytestmark = pytest.mark.slow
MODELS = {
    "qwen3_moe": {"family": "qwen3_moe"},
    "qwen3_moe-dense-first-fused": {"family": "qwen3_moe", "mlp_only_layers": [0], "fused_experts": True},
    "qwen2_moe": {"family": "qwen2_moe"},
    "mixtral": {"family": "mixtral"},
    "mixtral-fused": {"family": "mixtral", "fused_experts": True},
    "olmoe": {"family": "olmoe"},
    "gpt_oss": {"family": "gpt_oss"},
}


def rewritten(source, target, tensors=None, **settings):
    folder = shutil.copytree(source, target)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    if tensors:
        save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def typical_error(ours, exact):
    """Rounding now and then gives a token another expert, so this is a median. For unrelated logits it is about 4."""
    return np.median(np.abs(ours - exact).mean(1))


def assert_no_bit_changes(config):
    whole = our_logprobs(config, chunk=90)
    assert np.isfinite(whole).all()
    assert np.array_equal(our_logprobs(config, chunk=1), whole)
    assert np.array_equal(our_logprobs(config, chunk=13, threads=3), whole)
    return whole


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("model", MODELS)
def test_each_family_equals_transformers(model, backend):
    assert worst_error(tiny_checkpoint(**MODELS[model]), backend) < 1e-3


@pytest.mark.full_tiles
def test_no_bit_depends_on_chunks_batches_or_threads():
    folder = tiny_checkpoint("qwen2_moe", "bfloat16")
    ours = assert_no_bit_changes(plan(folder, dtype="bfloat16"))
    assert typical_error(ours, their_logprobs(folder)) < 0.1


def test_sizes_that_fill_no_vector_and_experts_with_several_blocks_of_tokens():
    folder = tiny_checkpoint("gpt_oss", hidden_size=52, intermediate_size=36, num_experts=5, num_experts_per_tok=3)
    ours = assert_no_bit_changes(replace(plan(folder), arithmetic=host.VARIANTS[-1].arithmetic))
    assert np.abs(ours - their_logprobs(folder)).max() < 1e-3


@pytest.mark.parametrize(("recipe", "backend"), [("int8", "cpu"), ("int8", "reference"), ("int4", "reference")])
def test_experts_are_quantised_at_start_and_routers_are_not(recipe, backend):
    config = plan(tiny_checkpoint("qwen2_moe"), backend, quantization=recipe)
    assert {"layers.0.mlp.experts.5.up_proj", "layers.0.mlp.shared_expert.up_proj"} <= config.weight_formats.keys()
    assert not [name for name in config.weight_formats if name.endswith("gate")]
    assert rounded_error(config) < TOLERANCE
    if backend == "cpu":
        assert_no_bit_changes(config)


def test_gpt_oss_keeps_its_mxfp4_experts_packed(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, seed = tiny_checkpoint("gpt_oss"), torch.Generator().manual_seed(0)
    packed, exact = (load_file(source / "model.safetensors") for _ in range(2))
    for name in [name for name in exact if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        grid, exponent = (experts, outputs, inputs // 32), 124 if "gate_up" in name else 117  # Some reach the clamps.
        blocks = torch.randint(256, (*grid, 16), generator=seed, dtype=torch.uint8)
        scales = torch.randint(exponent - 1, exponent + 2, grid, generator=seed, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantized = rewritten(source, tmp_path / "packed", packed, quantization_config={"quant_method": "mxfp4"})
    config = plan(quantized)
    assert (set(config.weight_formats.values()), config.quantization) == ({MXFP4}, "mxfp4")
    assert plan(source).weight_bytes - config.weight_bytes == 2 * 6 * 3 * 64 * 96 * (4 - 4.25 / 8)
    expected = their_logprobs(unpacked := rewritten(source, tmp_path / "exact", exact))
    assert np.abs(our_logprobs(plan(quantized, "reference")) - expected).max() < 1e-3
    assert rounded_error(config, unpacked) < TOLERANCE
    assert worst_error(unpacked) < 1e-3


def test_a_gptq_checkpoint_has_the_values_that_it_stands_for(tmp_path):
    quantized, exact = write_quantized(tiny_checkpoint("qwen2_moe"), tmp_path, gptq(desc_act=True))
    assert np.abs(our_logprobs(plan(quantized, "reference")) - their_logprobs(exact)).max() < 1e-3


def test_fused_fp8_experts_are_split_with_their_scales(tmp_path):
    quantized, exact = write_quantized(tiny_checkpoint("qwen3_moe"), tmp_path, block_fp8([32, 32]))
    tensors = load_file(quantized / "model.safetensors")
    for module in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        for kinds in (("gate", "up"), ("down",)):
            for part in ("", "_scale_inv"):
                each = [
                    torch.cat([tensors.pop(f"{module}.{n}.{k}_proj.weight{part}") for k in kinds]) for n in range(6)
                ]
                tensors[f"{module}.{'_'.join(kinds)}_proj{part}"] = torch.stack(each)
    config = plan(rewritten(quantized, tmp_path / "fused", tensors), "reference")
    assert np.abs(our_logprobs(config) - their_logprobs(exact)).max() < 1e-3


@pytest.mark.parametrize(
    ("family", "backend"), [("gpt_oss", "cpu"), ("gpt_oss", "reference"), ("qwen2_moe", "reference")]
)
def test_two_ranks_hand_off_to_one_and_give_the_tokens_of_transformers(family, backend):
    folder, prompt = tiny_checkpoint(family), random_prompt(70)
    with LocalCluster(folder, prefill_tp=2, decode_tp=1, dtype="float32", attention_backend=backend) as cluster:
        stream = cluster.submit(prompt, 8)
        route = stream.result().route
        assert stream.token_ids == reference.greedy(folder, prompt, 8)
        assert (route.disaggregated, route.recomputed_tokens) == (True, 0)


def test_memory_counts_every_expert_and_a_token_only_those_that_it_reads():
    config, dense = plan(tiny_checkpoint("mixtral")), plan(tiny_checkpoint("mistral"))
    expert_bytes, router_bytes = 3 * 64 * 96 * 4, 6 * 64 * 4
    assert config.weight_bytes == dense.weight_bytes + 2 * (5 * expert_bytes + router_bytes)
    assert active_weight_bytes(config) == dense.weight_bytes + 2 * (expert_bytes + router_bytes)
    assert describe_weights(config) == "1.1 MiB in float32, with 0.6 MiB active"
    assert "active" not in describe_weights(dense)


def test_a_gpu_says_what_it_runs_more_slowly(monkeypatch):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)])
    mixtral, gpt_oss = (plan(tiny_checkpoint(family), None, device="cuda") for family in ("mixtral", "gpt_oss"))
    assert (mixtral.backend, gpt_oss.backend) == ("triton", "reference")
    assert mixtral.notes == ("CUDA support is experimental.",)
    assert "do not cover attention with sinks" in " ".join(gpt_oss.notes)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_experts_per_tok": 7}, "7 of 6 experts"),
        ({"num_experts_per_tok": 0}, "0 of 6 experts"),
        ({"num_experts": 10**9}, "2 of 1,000,000,000 experts"),
        ({"num_experts": 5}, r"gate.weight of the shape \[6, 64\]"),
        ({"moe_intermediate_size": 64}, r"experts.0.gate_proj.weight of the shape \[96, 64\]"),
    ],
)
def test_a_config_at_odds_with_the_experts_is_refused(tmp_path, settings, words):
    with pytest.raises(StartError, match=words):
        plan(rewritten(tiny_checkpoint("qwen2_moe"), tmp_path / "model", **settings))


def test_a_config_without_experts_is_refused_by_their_count(tmp_path):
    with pytest.raises(StartError, match="2 of 0 experts"):
        plan(rewritten(tiny_checkpoint("olmoe"), tmp_path / "model", num_experts=0))
