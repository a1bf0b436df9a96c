"""A GGUF file gives the values that the gguf package reads from it, and the model that it was converted from."""

import subprocess
import sys
from contextlib import closing

import gguf
import numpy as np
import pytest
import torch

from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.checkpoint.gguf.blocks import BLOCK_TYPES
from llm_engine.checkpoint.weights import checkpoint_weights
from llm_engine.config import EngineOptions
from llm_engine.core.loader import load_model
from llm_engine.layers.parts import Matrix
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from llm_engine.text.tokenizer import prepare_tokenizer
from tests.support import reference
from tests.support.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.support.gguf_files import write_gguf
from tests.support.stepping import model_logprobs
from tests.support.weight_formats import dequantize

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 10000.0}
GEMMA3 = {
    "query_pre_attn_scalar": 24,
    "num_hidden_layers": 7,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
    },
}
MODELS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 24}),
    "gemma2-27b": pytest.param(
        "gemma2", {"query_pre_attn_scalar": 16, "num_hidden_layers": 46}, marks=pytest.mark.slow
    ),
    "gemma3": ("gemma3_text", GEMMA3),
}
# The bits for each weight of the types whose files give several weights one code
WIDENED_BITS = {"TQ1_0": 2.0625, "IQ1_S": 2.375, "IQ1_M": 3.625, "IQ2_XXS": 3.375, "IQ2_XS": 3.625, "IQ2_S": 3.625}
WIDENED_BITS |= {"IQ3_XXS": 4.375, "IQ3_S": 4.3125}


def plan(model, **options):
    return plan_engine(
        EngineOptions(str(model), device="cpu", attention_backend="reference", num_blocks=200, **options)
    )


@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16", *BLOCK_TYPES])
def test_each_type_has_exactly_the_values_that_the_gguf_package_reads(tmp_path, type_name):
    source = tiny_checkpoint("qwen2", hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    path = write_gguf(source, tmp_path / "model.gguf", type_name)
    (stored,) = [each for each in gguf.GGUFReader(path).tensors if each.name == "blk.0.ffn_down.weight"]
    expected, checkpoint = gguf.dequantize(stored.data, stored.tensor_type), open_checkpoint("model", path)
    for outputs, inputs in [(range(256), range(512)), (range(8, 40), range(96, 416))]:
        found = checkpoint_weights(checkpoint, "").matrix(Matrix("layers.0.mlp.down_proj", outputs, inputs))
        values = found.float().numpy() if isinstance(found, torch.Tensor) else dequantize(found)
        np.testing.assert_array_equal(values, expected[np.ix_(outputs, inputs)])
    weight_format = checkpoint.tensors["layers.0.mlp.down_proj.weight"].format
    if type_name in WIDENED_BITS:
        assert weight_format.row_bytes(512) * 8 / 512 == WIDENED_BITS[type_name]
    elif weight_format:
        assert weight_format.row_bytes(512) * 256 <= 1.05 * stored.n_bytes


@pytest.mark.parametrize(("family", "settings"), MODELS.values(), ids=MODELS)
def test_each_family_computes_what_transformers_does_with_the_original(tmp_path, family, settings):
    source = tiny_checkpoint(family, **settings)
    config = plan(write_gguf(source, tmp_path / "model.gguf"))
    sequence, threads = np.random.default_rng(0).integers(3, VOCAB_SIZE, 30).tolist(), torch.get_num_threads()
    with closing(load_model(config, CoreShare(threads))) as model:
        (ours,) = model_logprobs(model, config, [sequence], 30)
    np.testing.assert_allclose(ours, reference.logprobs(source, sequence), atol=2e-3)
    assert config.layout == plan(source).layout


def test_the_formats_reach_the_config_and_the_fingerprint(tmp_path):
    mixed = plan(write_gguf(tiny_checkpoint(), tmp_path / "mixed.gguf", "Q8_0 Q4_1"))
    assert set(mixed.weight_formats.values()) == {BLOCK_TYPES["Q8_0"].format, BLOCK_TYPES["Q4_1"].format}
    assert {"embed_tokens", "lm_head", "layers.1.self_attn.q_proj"} < mixed.weight_formats.keys()
    assert mixed.layout.dtype == "bfloat16"
    plain = plan(write_gguf(tiny_checkpoint(), tmp_path / "plain.gguf", "BF16"))
    assert not plain.weight_formats
    assert plain.fingerprint != mixed.fingerprint


def test_end_tokens_and_sampling_defaults_come_from_the_file(tmp_path):
    stated = {"tokenizer.ggml.eos_token_id": 7, "tokenizer.ggml.eot_token_id": 9}
    stated |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}
    config = plan(write_gguf(tiny_checkpoint(), tmp_path / "model.gguf", metadata=stated))
    assert config.eos_token_ids == (7, 9, 0, 2)  # then <|endoftext|> and <|im_end|>, by their names
    assert config.sampling_defaults == {"temperature": 0.7, "top_k": 20}


def test_a_split_model_is_found_from_any_part_and_from_its_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "my models").mkdir()
    first = write_gguf(tiny_checkpoint(), folder / "model.gguf", "Q8_0", split=True)
    whole = write_gguf(tiny_checkpoint(), tmp_path / "whole.GGUF", "Q8_0")
    (folder / "mmproj-F16.gguf").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    for typed in (first, "~/my models/", "model-00002-of-00003.gguf", "."):
        assert plan(typed).folder == str(first)
    head = Matrix("layers.1.self_attn.v_proj", range(32), range(64))
    from_parts, from_whole = (checkpoint_weights(open_checkpoint("", path), "").matrix(head) for path in (first, whole))
    np.testing.assert_array_equal(dequantize(from_parts), dequantize(from_whole))

    first.with_name("model-00003-of-00003.gguf").unlink()
    with pytest.raises(StartError, match=r"model-00003-of-00003\.gguf is missing"):
        plan(first)
    with pytest.raises(StartError, match="named as part 1 of 1 says that it is part 1 of 3"):
        plan(first.rename(folder / "renamed.gguf"))
    with pytest.raises(StartError, match=r"several GGUF models.*renamed\.gguf"):
        plan(folder)
    with pytest.raises(StartError, match=r"there is no file models/absent\.gguf"):
        plan("models/absent.gguf")


def test_a_warm_start_imports_no_heavy_package(tmp_path):
    path = write_gguf(tiny_checkpoint(), tmp_path / "model.gguf", "Q4_0")
    prepare_tokenizer(plan(path))
    program = f"""
import sys
from llm_engine.text.tokenizer import prepare_tokenizer
from llm_engine.planning.plan import EngineOptions, plan_engine
prepare_tokenizer(plan_engine(EngineOptions({str(path)!r}, device="cpu")))
print(*sorted({{"torch", "transformers", "gguf"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
