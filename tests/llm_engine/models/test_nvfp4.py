"""A mixture of experts in NVFP4 runs packed, on both decoders and across ranks."""

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, random_prompt
from tests.support.quantized_checkpoints import compressed_fp4, modelopt, write_quantized
from tests.support.rounding import TOLERANCE, RoundedModel


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "backend"), [(modelopt("NVFP4"), "cpu"), (compressed_fp4("NVFP4"), "reference")])
def test_two_ranks_give_the_logprobs_of_transformers_with_the_same_values(tmp_path, scheme, backend):
    source, prompt = tiny_checkpoint("qwen3_moe", head_dim=16, moe_intermediate_size=64), random_prompt(40)
    quantized, exact = write_quantized(source, tmp_path, scheme)
    with LocalCluster(quantized, prefill_tp=2, decode_tp=2, attention_backend=backend, device="cpu") as cluster:
        reply = cluster.submit(prompt, 4, logprobs=0, prompt_logprobs=0).result()
    assert cluster.config.quantization == "nvfp4"
    assert RoundedModel(cluster.config, exact).reply_error(prompt, reply) < TOLERANCE
