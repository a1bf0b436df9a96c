"""A GGUF file with experts gives the answers of the checkpoint that it was made of."""

import numpy as np
import pytest

from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.tokenizer import end_token_ids
from llm_engine.checkpoint.quantization.quantized import MXFP4
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import our_logprobs, plan, their_logprobs
from tests.support.gguf_files import write_gguf

MODELS = {"qwen2_moe": {"use_sliding_window": False}, "qwen3_moe": {}, "mixtral": {}, "olmoe": {}, "gpt_oss": {}}


@pytest.mark.parametrize("family", MODELS)
def test_each_family_computes_what_transformers_does_with_the_original(tmp_path, family):
    source = tiny_checkpoint(family, **MODELS[family])
    config = plan(write_gguf(source, tmp_path / "model.gguf"), "reference")
    np.testing.assert_allclose(our_logprobs(config), their_logprobs(source), atol=1e-3)


def test_quantised_experts_stay_packed_and_a_float32_router_does_not_widen_the_kv(tmp_path):
    config = plan(write_gguf(tiny_checkpoint("gpt_oss"), tmp_path / "model.gguf", "MXFP4"), dtype="auto")
    assert config.weight_formats["layers.1.mlp.experts.5.down_proj"] == MXFP4
    assert config.layout.dtype == "bfloat16"


def test_the_end_of_a_harmony_message_does_not_end_the_answer():
    def ends(*tokens):
        return end_token_ids(Metadata("model", {"tokenizer.ggml.tokens": list(tokens)}), len(tokens))

    assert ends("a", "<|end|>") == [1]
    assert ends("a", "<|end|>", "<|return|>", "<|call|>") == [2, 3]
