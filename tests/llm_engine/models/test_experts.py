import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import worst_error

MODELS = {
    "qwen3_moe": {"family": "qwen3_moe"},
    "qwen3_moe-dense-first-fused": {"family": "qwen3_moe", "mlp_only_layers": [0], "fused_experts": True},
    "qwen2_moe": {"family": "qwen2_moe"},
    "mixtral": {"family": "mixtral"},
    "mixtral-fused": {"family": "mixtral", "fused_experts": True},
    "olmoe": {"family": "olmoe"},
    "gpt_oss": {"family": "gpt_oss"},
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("model", MODELS)
def test_each_family_equals_transformers(model, backend):
    assert worst_error(tiny_checkpoint(**MODELS[model]), backend) < 1e-3
