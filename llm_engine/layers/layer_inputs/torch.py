"""This module computes Gemma 4's own operations in torch."""

from torch import Tensor

from llm_engine.backends.torch.step import ACTIVATIONS, TorchStep, rotate
from llm_engine.layers.layer_inputs.spec import LayerInputGate, LayerInputs, SharedAttention


def run_shared_attention(step: TorchStep, attention: SharedAttention, x: Tensor) -> Tensor:
    q = step.linear(attention.query, x)[0].unflatten(-1, (step.spec.heads, -1))
    q = rotate(step.norm(q, attention.query_norm), *step.turns[attention.rotary]).to(step.dtype)
    mixed = step.attend(attention.layer, q, None, None, attention.scale, None)
    return step.linear(attention.out, mixed.flatten(1))[0]


def find_layer_inputs(step: TorchStep, inputs: LayerInputs, rows: Tensor, embedded: Tensor) -> Tensor:
    """Return the inputs of all layers, from the tokens' `rows` of their table and the main embedding."""
    size = inputs.norm.size
    projected = step.linear(inputs.projection, embedded)[0].float() * step.spec.hidden_size**-0.5
    return (step.norm(projected.unflatten(1, (-1, size)), inputs.norm).flatten(1) + rows * size**0.5) * 0.5**0.5


def run_input_gate(step: TorchStep, gate: LayerInputGate, x: Tensor) -> Tensor:
    assert step.layer_inputs is not None
    own = step.layer_inputs[:, gate.channels.start : gate.channels.stop]
    return step.linear(gate.out, ACTIVATIONS[gate.activation](step.linear(gate.gate, x)[0], own))[0]
