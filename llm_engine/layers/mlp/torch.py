"""The MLP in plain torch."""

from torch import Tensor

from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.mlp.spec import MLP


def run(mlp: MLP, step: TorchStep, x: Tensor) -> Tensor:
    return step.linear(mlp.out, step.linear(mlp.gate_up, x))
