"""Per-layer embeddings in plain torch."""

from torch import Tensor

from llm_engine.backends.torch.step import ACTIVATIONS, TorchStep
from llm_engine.layers.layer_inputs.spec import LayerInputGate, LayerInputs


def run_prelude(inputs: LayerInputs, step: TorchStep) -> Tensor:
    """Return the inputs of all layers, [tokens, layers * size]."""
    projected = step.linear(inputs.projection, step.residual).float() * inputs.hidden_size**-0.5
    normed = step.norm(projected.unflatten(1, (-1, inputs.size)), inputs.norm).flatten(1)
    return (normed + step.look_up(inputs.embedding) * inputs.size**0.5) * 0.5**0.5


def run(gate: LayerInputGate, step: TorchStep, x: Tensor) -> Tensor:
    own_input = step.prelude_results[gate.inputs][:, gate.channels]
    return step.linear(gate.out, ACTIVATIONS[gate.activation](step.linear(gate.gate, x), own_input))
