import numpy as np
import pytest

from llm_engine.config import EngineOptions
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from tests.support.checkpoints import tiny_checkpoint
from tests.support.stepping import model_logprobs


@pytest.mark.parametrize(
    ("family", "backend", "path"),
    [("llama", None, "tuned"), ("qwen2", "reference", "torch"), ("gpt2", None, "fallback")],
)
def test_a_loaded_model_keeps_its_weights_when_their_file_is_overwritten(own_checkpoint, family, backend, path):
    folder = own_checkpoint(family=family)
    config = plan_engine(EngineOptions(str(folder), dtype="float32", attention_backend=backend, num_blocks=64), 1)
    assert config.path == path
    model, prompts = load_model(config, CoreShare(1)), [[5, 6, 7, 8]]
    before = model_logprobs(model, config, prompts, chunk=4)
    (folder / "model.safetensors").write_bytes((tiny_checkpoint(family, seed=1) / "model.safetensors").read_bytes())
    np.testing.assert_array_equal(model_logprobs(model, config, prompts, chunk=4), before)
