"""The short convolution in plain torch."""

from functools import partial

from torch import Tensor

from llm_engine.backends.torch.state import StateTensors
from llm_engine.backends.torch.state_math import convolve
from llm_engine.backends.torch.step import TorchStep
from llm_engine.layers.short_conv.spec import ShortConv


def run(layer: ShortConv, step: TorchStep, x: Tensor) -> Tensor:
    assert step.states
    input_gate, output_gate, values = step.linear(layer.projection, x).float().chunk(3, dim=1)
    convolved = step.states.advance(layer.layer, input_gate * values, partial(_convolve, layer, step))
    return step.linear(layer.out, output_gate * convolved)


def _convolve(
    layer: ShortConv, step: TorchStep, state: StateTensors, new_inputs: Tensor, kept: int
) -> tuple[Tensor, StateTensors]:
    past_inputs = state["inputs"].transpose(1, 2).flatten(2)  # [sequences, size - 1, channels]
    convolved, last_inputs = convolve(past_inputs, new_inputs, step.vector(layer.taps).view(-1, layer.size), kept)
    if layer.bias:
        convolved += step.vector(layer.bias)
    return convolved, {"inputs": last_inputs.unflatten(2, (-1, layer.head_channels)).transpose(1, 2)}
