"""An encoder gives on a GPU what it gives on a CPU."""

from contextlib import closing

import numpy as np
import pytest
import torch

from llm_engine.config import EngineOptions
from llm_engine.core.engine import Engine
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from tests.support.encoders import encoder_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def outputs_on(device, folder):
    inputs = [
        EngineRequest("", list(range(5, end)), Sampling(0), pool_from=0, second_type_from=3) for end in (6, 20, 50)
    ]
    with closing(Engine(plan_engine(EngineOptions(str(folder), device=device)))) as engine:
        return np.array([np.frombuffer(each.embedding, "<f4") for each in engine.generate(inputs)])


@pytest.mark.parametrize(
    ("model_type", "auto_class"), [("bert", "AutoModelForSequenceClassification"), ("modernbert", "AutoModel")]
)
def test_an_encoder_gives_the_cpus_results(model_type, auto_class):
    folder = encoder_checkpoint(model_type, auto_class)
    np.testing.assert_allclose(outputs_on("cuda", folder), outputs_on("cpu", folder), atol=1e-4)
