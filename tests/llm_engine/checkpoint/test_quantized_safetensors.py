"""Quantised safetensors checkpoints give exactly the values that they stand for, or are refused by name."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_engine.checkpoint.files import read_config
from llm_engine.checkpoint.safetensors.quantization_config import read_schemes
from llm_engine.checkpoint.weights import open_weights
from llm_engine.config import EngineOptions
from llm_engine.layers.parts import Linear
from llm_engine.parallel.sharding import shard_config
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.quantized_checkpoints import (
    auto_round,
    awq,
    block_fp8,
    compressed,
    compressed_fp4,
    gptq,
    keep_config_apart,
    modelopt,
    write_quantized,
)
from tests.support.weight_formats import dequantize

SCHEMES = {
    "W8A8": compressed("int-quantized", strategy="channel"),
    "W8A8-asymmetric": compressed("int-quantized", strategy="channel", symmetric=False),
    "W8A8-tensor": compressed("int-quantized", torch.float32, strategy="tensor"),
    "W4A8": compressed("int-quantized", num_bits=4, group_size=32),
    "W4A16": compressed("pack-quantized", num_bits=4, group_size=32),
    "W4A16-asymmetric": compressed("pack-quantized", torch.float16, num_bits=4, group_size=64, symmetric=False),
    "W3A16": compressed("pack-quantized", num_bits=3, group_size=32, symmetric=False),
    "W8A16": compressed("pack-quantized", strategy="channel"),
    "FP8": compressed("float-quantized", type="float", strategy="tensor"),
    "FP8-dynamic": compressed("float-quantized", type="float", strategy="channel"),
    "FP8-block": compressed("float-quantized", type="float", strategy="block", block_structure=[16, 32]),
    "block-FP8": block_fp8([48, 96]),
    "AWQ": awq(32),
    "GPTQ": gptq(),
    "GPTQ-asymmetric": gptq(sym=False, group_size=64),
    "GPTQ-v2": gptq(sym=False, checkpoint_format="gptq_v2"),
    "GPTQ-desc_act": gptq(sym=False, desc_act=True),
    "GPTQ-2": gptq(bits=2, sym=False),
    "GPTQ-3": gptq(bits=3, sym=False, group_size=96),
    "GPTQ-8": gptq(bits=8, group_size=-1, desc_act=True),
    "GPTQ-zero-points-of-8": (gptq()[0], gptq(checkpoint_format="gptq_v2")[1]),
    "GPTQ-v2-zero-points-of-7": (gptq(checkpoint_format="gptq_v2")[0], gptq()[1]),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, compressed("float-quantized", type="float", strategy="channel")[1]),
    "MXFP4": compressed_fp4("MXFP4"),
    "ModelOpt-FP8": modelopt("FP8"),
    "ModelOpt-FP8-channel": modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "ModelOpt-FP8-block": modelopt("FP8_PB_WO"),
    "ModelOpt-NVFP4": modelopt("NVFP4"),
    "AutoRound": auto_round(gptq(sym=False), sym=False, packing_format="auto_round:auto_gptq"),
    "AutoRound-own": auto_round(
        gptq(bits=5, sym=False, checkpoint_format="gptq_v2"), bits=5, sym=False, packing_format="auto_round"
    ),
    "AutoRound-gptqmodel": auto_round(
        gptq(sym=False, checkpoint_format="gptq_v2"), sym=False, packing_format="auto_round:gptqmodel"
    ),
    "AutoRound-awq": auto_round(awq(32), sym=False, packing_format="auto_round:auto_awq"),
    "AutoRound-MXFP4": auto_round(compressed_fp4("MXFP4"), data_type="mx_fp"),
    "AutoRound-FP8": auto_round(block_fp8([48, 96]), data_type="fp", bits=8, group_size=[48, 96]),
}
DOWN = "model.layers.0.mlp.down_proj"


def write(tmp_path, scheme, family="llama"):
    return write_quantized(tiny_checkpoint(family, intermediate_size=128), tmp_path, SCHEMES[scheme])


def plan(folder):
    return plan_engine(EngineOptions(str(folder), device="cpu", attention_backend="reference"))


def read_all(config):
    weights = open_weights(config)
    parts = [part for each in config.graph.weights() if isinstance(each, Linear) for part in each.parts]
    return {part: weights.matrix(part) for part in parts if part.name in config.weight_formats}


def change_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())
    settings["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_has_exactly_the_values_that_it_stands_for(tmp_path, scheme):
    quantized, exact = write(tmp_path, scheme)
    config, expected = plan(quantized), load_file(exact / "model.safetensors")
    whole = read_all(config)
    assert {part.name: matrix.format for part, matrix in whole.items()} == config.weight_formats
    assert len(whole) == 14
    second_rank = {} if scheme == "GPTQ-desc_act" else read_all(shard_config(config, 1, 2))
    for part, matrix in (whole | second_rank).items():
        values = expected[f"model.{part.name}.weight"].numpy()[np.ix_(part.outputs, part.inputs)]
        np.testing.assert_array_equal(dequantize(matrix), values)
        assert matrix.codes.dtype == np.uint8
        assert matrix.scales.dtype == np.float32


def test_the_same_bytes_under_another_scheme_are_other_weights(tmp_path):
    quantized, _ = write(tmp_path, "GPTQ-v2")
    second = plan(quantized)
    change_config(quantized, checkpoint_format="gptq")
    first = plan(quantized)
    assert first.weights_id != second.weights_id
    assert first.fingerprint != second.fingerprint


def test_each_module_takes_the_scheme_that_its_tensors_fit(tmp_path):
    (config, four), (other, eight) = SCHEMES["W4A16"], SCHEMES["W8A16"]
    config = config | {"config_groups": config["config_groups"] | {"group_1": other["config_groups"]["group_0"]}}
    mixed = config, lambda weight: (eight if weight.shape[1] == 96 else four)(weight)
    formats = plan(write_quantized(tiny_checkpoint(), tmp_path, mixed)[0]).weight_formats
    assert (formats["layers.0.mlp.up_proj"].bits, formats["layers.0.mlp.down_proj"].bits) == (4, 8)


@pytest.mark.parametrize(
    "scheme", [compressed_fp4("NVFP4"), auto_round(compressed_fp4("NVFP4"), data_type="nv_fp", group_size=16)]
)
def test_nvfp4_with_an_inverse_scale_differs_only_by_the_rounding_of_that_inverse(tmp_path, scheme):
    quantized, exact = write_quantized(tiny_checkpoint(), tmp_path, scheme)
    config, expected = plan(quantized), load_file(exact / "model.safetensors")
    assert (config.quantization, len(config.weight_formats)) == ("nvfp4", 14)
    for part, matrix in read_all(config).items():
        np.testing.assert_allclose(dequantize(matrix), expected[f"model.{part.name}.weight"], rtol=2**-21)


@pytest.mark.parametrize(
    ("config", "usual", "of_down", "formats"),
    [
        (
            auto_round(gptq(), extra_config={"lm_head": {"bits": 16, "data_type": "fp"}, ".*down.*": {"bits": 8}})[0],
            gptq(),
            gptq(bits=8),
            {(4, False), (8, False)},
        ),
        (auto_round(gptq(), extra_config={DOWN: {"sym": False}})[0], gptq(), gptq(sym=False), {(4, False), (4, True)}),
        (gptq()[0] | {"dynamic": {"+:.*down.*": {"sym": False}}}, gptq(), gptq(sym=False), {(4, False), (4, True)}),
        (
            {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"lm_head": {"quant_algo": "FP8"}, DOWN: {"quant_algo": "NVFP4", "group_size": 16}},
            },
            modelopt("FP8"),
            modelopt("NVFP4"),
            {(8, False), (4, False)},
        ),
    ],
    ids=["AutoRound-bits", "AutoRound-sym", "GPTQ-sym", "ModelOpt"],
)
def test_some_modules_may_have_settings_of_their_own(tmp_path, config, usual, of_down, formats):
    mixed = config, lambda weight: (of_down if weight.shape[1] == 96 else usual)[1](weight)
    quantized, exact = write_quantized(tiny_checkpoint(), tmp_path, mixed)
    matrices, expected = read_all(plan(quantized)), load_file(exact / "model.safetensors")
    assert {(matrix.format.bits, matrix.format.offsets) for matrix in matrices.values()} == formats
    for part, matrix in matrices.items():
        np.testing.assert_array_equal(dequantize(matrix), expected[f"model.{part.name}.weight"])


def test_modelopt_may_name_its_format_in_a_file_of_its_own(tmp_path):
    quantized, exact = write(tmp_path, "ModelOpt-FP8")
    named_in_config = plan(quantized)
    keep_config_apart(quantized)
    assert plan(quantized).fingerprint == named_in_config.fingerprint
    (exact / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}')
    assert plan(exact).quantization == "none"
    (exact / "hf_quant_config.json").write_text('{"quantization": ["FP8"]}')
    with pytest.raises(StartError, match="malformed"):
        plan(exact)


def test_the_name_of_a_scheme_in_stored_keys_stays_the_same():
    schemes = read_schemes("model", {"quantization_config": gptq()[0] | {"dynamic": {"+:a": {"sym": False}}}})
    assert repr(schemes[0]) == "GPTQ(bits=4, group=32, symmetric=True, zero_shift=1)"


def with_weights(layout="pack-quantized", **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantised \(bitsandbytes\), which is not supported"),
        ({"quant_method": "awq", "version": "gemv"}, "the version 'gemv'"),
        ({"quant_method": "awq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 16}, "groups of 16 weights"),
        ({"quant_method": "gptq", "bits": "4"}, "bits '4'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "malformed"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "the quant_algo 'NVFP4_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION"}, "no quantized_layers"),
        ({"quant_method": "auto-round", "bits": 7}, "bits 7"),
        ({"quant_method": "auto-round", "bits": 8, "data_type": "mx_fp"}, "the data_type 'mx_fp' in 8 bits"),
        ({"quant_method": "auto-round", "bits": 4, "packing_format": "mlx"}, "the packing_format 'mlx'"),
        ({"quant_method": "auto-round", "bits": 4, "rotation_config": {"block_size": 32}}, "a rotation_config"),
        ({"quant_method": "auto-round", "bits": 4, "extra_config": {"a": {"bits": "8"}}}, "malformed"),
        (with_weights("nvfp4-pack-quantized", num_bits=4, type="float", group_size=32), "group_size 32"),
        (with_weights("mxfp8-quantized", type="float"), "'mxfp8-quantized'"),
        (with_weights(num_bits=7), "num_bits 7"),
        (with_weights(group_size=32) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (with_weights(group_size=32) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (with_weights() | {"config_groups": ["a"]}, "malformed"),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with pytest.raises(StartError, match=words):
        read_config("model", tmp_path)


@pytest.mark.parametrize(
    ("scheme", "config", "tensors", "words"),
    [
        ("AWQ", {"group_size": 64}, {}, r"scales is F16 \[4, 64\], not .* \[2, 64\]"),
        ("AWQ", {"quant_method": "gptq"}, {}, "does not match its quantization_config"),
        ("AWQ", {"quant_method": "fp8"}, {}, "no tensors stored as it says"),
        ("AWQ", {}, {"qzeros": None}, "qzeros is missing"),
        ("AWQ", {}, {"scales": torch.full((4, 64), torch.nan)}, "a scale is no number"),
        ("GPTQ", {"bits": 8}, {}, "does not match its quantization_config"),
        ("GPTQ-asymmetric", {"sym": True}, {}, "qzeros does not agree"),
        ("ModelOpt-NVFP4", {}, {"weight_scale_2": None}, "weight_scale_2 is missing"),
        ("ModelOpt-NVFP4", {}, {"weight_scale_2": torch.tensor(torch.inf)}, "a scale is no number"),
        ("ModelOpt-NVFP4", {}, {"weight_scale": (-torch.ones(64, 8)).to(torch.float8_e4m3fn)}, "a scale is negative"),
        ("ModelOpt-NVFP4", {}, {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale smooths the inputs"),
        ("GPTQ", {}, {"g_idx": torch.full((128,), 2**30, dtype=torch.int32)}, "g_idx does not put"),
        ("GPTQ", {}, {"qweight": torch.zeros(16, dtype=torch.int32)}, "qweight is not a matrix"),
        ("W4A16", {}, {"weight_shape": torch.tensor([2**60, 2**60])}, "weight_packed is I32"),
        ("W4A16", {}, {"weight_shape": torch.tensor([64, 0])}, r"weight_shape is \[64, 0\]"),
        ("W4A8", {}, {"weight": torch.full((64, 128), 8, dtype=torch.int8)}, "more than 4 bits"),
        ("FP8", {}, {"weight": torch.zeros(64, 128).to(torch.float8_e5m2)}, "weight is F8_E5M2"),
        ("block-FP8", {"weight_block_size": [32, 32]}, {}, "weight_scale_inv is F32"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(tmp_path, scheme, config, tensors, words):
    quantized, _ = write(tmp_path, scheme)
    change_config(quantized, **config)
    stored = load_file(quantized / "model.safetensors") | {f"{DOWN}.{name}": each for name, each in tensors.items()}
    save_file(
        {name: each.clone() for name, each in stored.items() if each is not None}, quantized / "model.safetensors"
    )
    with pytest.raises(StartError, match=words) as caught:
        read_all(plan(quantized))
    assert "\n" not in str(caught.value)


def test_a_quantised_model_of_a_family_that_only_transformers_runs_is_refused(tmp_path):
    with pytest.raises(StartError, match=r"quantised, which only the tuned decoder supports.*the family starcoder2"):
        plan(write(tmp_path, "W8A8", "starcoder2")[0])
