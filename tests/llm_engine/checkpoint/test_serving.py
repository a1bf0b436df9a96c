"""Quantised files are served with a hand-off, and agree with Transformers on the values that they stand for."""

import pytest

from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gguf_files import write_dequantized, write_gguf
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.quantized_checkpoints import awq, block_fp8, compressed, gptq, write_quantized
from tests.support.rounding import TOLERANCE, RoundedModel

SCHEMES = {
    "W8A8": compressed("int-quantized", strategy="channel"),
    "AWQ": awq(32),
    "GPTQ-desc_act": gptq(sym=False, desc_act=True),
    "block-FP8": block_fp8([48, 64]),
}
SLOW = pytest.mark.slow


def check_served(model, exact, backend):
    prompt = random_prompt(40)
    with LocalCluster(model, device="cpu", dtype="float32", attention_backend=backend) as cluster:
        reply = cluster.submit(prompt, 4, logprobs=0, prompt_logprobs=0).result()
    assert reply.route.transferred_tokens > 0
    assert reply.route.recomputed_tokens == 0
    assert RoundedModel(cluster.config, exact).reply_error(prompt, reply) < TOLERANCE


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=SLOW), "reference"])
def test_a_gguf_file_of_mixed_types_is_served(tmp_path, backend):
    source = tiny_checkpoint("qwen3", hidden_size=256, intermediate_size=256, head_dim=64)
    path = write_gguf(source, tmp_path / "model.gguf", "Q4_K Q6_K F16")
    check_served(path, write_dequantized(source, path, tmp_path / "exact"), backend)


@pytest.mark.parametrize(
    ("scheme", "backend"),
    [pytest.param("GPTQ-desc_act", "cpu", marks=SLOW), *((name, "reference") for name in SCHEMES)],
)
def test_a_quantised_safetensors_checkpoint_is_served(tmp_path, scheme, backend):
    check_served(*write_quantized(tiny_checkpoint("qwen2"), tmp_path, SCHEMES[scheme]), backend)


def test_reordered_columns_cannot_be_split_among_ranks(tmp_path):
    quantized, _ = write_quantized(tiny_checkpoint(), tmp_path, SCHEMES["GPTQ-desc_act"])
    with pytest.raises(StartError, match=r"degree of 2 cannot split the quantised layers\.0\.self_attn\.o_proj"):
        plan_engine(EngineOptions(str(quantized), device="cpu", decode_tp=2), workers=3)
