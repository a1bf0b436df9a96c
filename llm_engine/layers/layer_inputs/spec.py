"""Each layer of a Gemma 4 has an input of its own (a per-layer embedding, PLE), which a gate adds to the stream."""

from functools import cached_property

from llm_engine.layers.operation import Operation, Terms
from llm_engine.layers.parts import Activation, Linear, Matrix, Norm, Weight


class LayerInputs(Operation, frozen=True):
    """The prelude that finds the inputs. Both its matrices hold those of all layers in turn.

    An input is the token's row of `embedding`, plus the normed `projection` of its main embedding, over root two.
    """

    title = "per-layer embeddings"

    layers: int
    size: int
    vocab_size: int

    @cached_property
    def embedding(self) -> Linear:
        return Linear((Matrix("embed_tokens_per_layer", range(self.vocab_size), range(self.layers * self.size)),))

    @cached_property
    def projection(self) -> Linear:
        return Linear((Matrix("per_layer_model_projection", range(self.layers * self.size), range(self.hidden_size)),))

    @cached_property
    def norm(self) -> Norm:
        return Norm("per_layer_projection_norm", self.size)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.embedding, self.projection, self.norm

    @property
    def tables(self) -> tuple[Linear, ...]:
        return (self.embedding,)

    @property
    def terms(self) -> Terms:
        return {"layer_inputs": {"size": self.size, "vocab_size": self.vocab_size}}


class LayerInputGate(Operation, frozen=True):
    """It returns `out(activation(gate(x)) * the layer's input)`."""

    title = "per-layer embeddings"
    replicated = True

    inputs: LayerInputs
    activation: Activation

    @property
    def channels(self) -> slice:
        """Where the layer's input lies among those of all layers."""
        return slice(self.layer * self.inputs.size, (self.layer + 1) * self.inputs.size)

    @cached_property
    def gate(self) -> Linear:
        return Linear((self._input_matrix("per_layer_input_gate", range(self.inputs.size)),))

    @cached_property
    def out(self) -> Linear:
        return self._output_linear("per_layer_projection", range(self.inputs.size))

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.gate, self.out

    @property
    def terms(self) -> Terms:
        return {"activation": self.activation}
