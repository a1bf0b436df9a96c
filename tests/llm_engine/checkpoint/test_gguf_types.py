"""Every type that the gguf package decodes is served, in any mix, and what lies beside a model is no model."""

import shutil
from contextlib import suppress

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from llm_engine.backends.cpu.host import instructions_for
from llm_engine.backends.cpu.packing import packed_weights
from llm_engine.checkpoint.gguf.blocks import BLOCK_TYPES, unpack_rows
from llm_engine.checkpoint.gguf.files import choose_model, gguf_models
from llm_engine.checkpoint.source.local import find_local
from llm_engine.checkpoint.tensors import FLOAT_DTYPES
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import our_logprobs, plan, rounded_error, their_logprobs
from tests.support.gguf_files import write_gguf
from tests.support.rounding import TOLERANCE
from tests.support.weight_formats import dequantize

LOW_BITS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4 Q4_K"


def wide_mixture():
    return tiny_checkpoint("qwen3_moe", hidden_size=256, moe_intermediate_size=256, head_dim=64, num_hidden_layers=1)


def write_exact(source, path, target):
    """Copy a checkpoint, with the values that the gguf package reads from its file, times any scale beside them."""
    weights = load_file(source / "model.safetensors")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 1)
    values = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
    for name in weights:
        before, is_expert, after = name.removesuffix(".weight").partition(".experts.")
        expert, _, projection = after.partition(".")
        module = names.get_name(before + is_expert + projection)
        weight, scale = values[f"{module}.weight"], values.get(f"{module}.scale", np.ones(8, np.float32))
        weights[name] = weight[int(expert)] * scale[int(expert)] if is_expert else weight * scale[0]
    save_file(weights, shutil.copytree(source, target) / "model.safetensors")
    return target


def test_every_type_that_the_gguf_package_decodes_is_served():
    decoded = set()
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        with suppress(NotImplementedError):
            gguf.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
            decoded.add(kind.name)
    assert decoded == {*FLOAT_DTYPES, *BLOCK_TYPES}


@pytest.mark.parametrize("type_name", LOW_BITS.split())
def test_any_bytes_have_the_packages_values_and_scales_that_their_format_holds(type_name):
    kind = gguf.GGMLQuantizationType[type_name]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rows = np.random.default_rng(0).integers(0, 256, (500, 2 * block_bytes), np.uint8)
    if type_name == "NVFP4":
        rows[rows == 0xFF] = 0x7F  # Its scales have no sign, so their NaN is the latter.
    with np.errstate(invalid="ignore"):  # Some scales are not finite.
        matrix = unpack_rows(type_name, rows, 2 * block)
        np.testing.assert_array_equal(dequantize(matrix), gguf.dequantize(rows, kind))
        np.testing.assert_array_equal(matrix.scales.astype(matrix.format.scale_dtype), matrix.scales)
    assert matrix.codes.dtype == np.uint8


def test_the_low_bit_types_mix_within_fused_layers_and_among_stacks_of_experts(tmp_path):
    source = wide_mixture()
    path = write_gguf(source, tmp_path / "model.gguf", LOW_BITS)
    config, exact = plan(path, "reference"), write_exact(source, path, tmp_path / "exact")
    assert len({config.weight_formats[f"layers.0.self_attn.{kind}_proj"] for kind in "qkv"}) > 1
    np.testing.assert_allclose(our_logprobs(config), their_logprobs(exact), atol=1e-3)


@pytest.mark.slow
def test_such_a_mix_runs_on_the_tuned_path_in_the_memory_that_was_planned(tmp_path):
    source = wide_mixture()
    router = np.random.default_rng(0).integers(-127, 128, (6, 256)).astype(np.float32) / 1024  # exact in bfloat16
    path = write_gguf(
        source, tmp_path / "model.gguf", "IQ1_M IQ3_XXS IQ3_XXS", tensors={"blk.0.ffn_gate_inp.weight": router}
    )
    config = plan(path)
    assert rounded_error(config, write_exact(source, path, tmp_path / "exact")) < TOLERANCE
    packed = packed_weights(instructions_for(config.arithmetic), config)
    router_padding = packed["layers.0.mlp.gate"].nbytes - router.nbytes  # Its six rows fill only a part of a panel.
    assert config.weight_bytes == sum(array.nbytes for array in packed.values()) - router_padding


def test_nvfp4_matrices_are_multiplied_by_the_scales_beside_them(tmp_path):
    source, experts = wide_mixture(), 6
    scales = {"blk.0.attn_q.scale": [0.3], "blk.0.attn_q.input_scale": [7.0]}
    scales |= {f"blk.0.ffn_{kind}_exps.scale": np.linspace(0.2, 0.9, experts) for kind in ("gate", "down")}
    scales = {name: np.float32(values) for name, values in scales.items()}
    path = write_gguf(source, tmp_path / "model.gguf", "NVFP4", tensors=scales)
    config, exact = plan(path, "reference"), write_exact(source, path, tmp_path / "exact")
    assert config.quantization == "nvfp4"
    np.testing.assert_allclose(our_logprobs(config), their_logprobs(exact), atol=1e-3)
    with pytest.raises(StartError, match=r"attn_q\.scale has the shape \[2\]"):
        plan(write_gguf(source, tmp_path / "bad.gguf", "NVFP4", tensors={"blk.0.attn_q.scale": np.float32([1, 2])}))


BESIDE = [
    "mmproj-F16.gguf",
    "Model.mmproj-Q8_0.gguf",
    "imatrix.gguf",
    "imatrix_publisher.gguf",
    "Model-BF16.imatrix.gguf",
    "mtp-Model-Q4_K_M.gguf",
    "eagle3-Model-Q4_K_M.gguf",
    "dflash-Model-Q4_K_M.gguf",
    "dspark-Model-Q4_K_M.gguf",
]


@pytest.mark.parametrize("model", ["Model-Q4_K_M.gguf", "Model-MTP-Q4_K_M.gguf", "Model-Q4_K_M-imatrix.gguf"])
def test_projectors_importance_matrices_and_draft_heads_are_no_models(tmp_path, model):
    for name in (model, *BESIDE):
        (tmp_path / name).touch()
    assert find_local(str(tmp_path), None) == tmp_path / model
    assert gguf_models([model, *BESIDE, "MTP/Model-Q4_K_M-MTP.gguf"]) == [model]


def test_a_file_that_may_be_a_draft_head_is_chosen_only_by_its_name():
    files = ["Model-MTP-Q4_K_M.gguf", "Model-Q4_K_M.gguf", "Model-NVFP4-v2.gguf"]
    chosen = [choose_model("a/b", gguf_models(files, wanted), wanted) for wanted in (files[0], "q4_k_m", "nvfp4")]
    assert chosen == files
