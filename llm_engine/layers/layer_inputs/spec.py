"""Gemma 4 has two operations of its own: attention to an earlier layer's KV, and a gate on an input for each layer."""

from dataclasses import dataclass

from llm_engine.config import Activation, DecoderSpec
from llm_engine.layers.parts import LayerParts, Linear, Matrix, Norm


@dataclass(frozen=True)
class SharedAttention:
    """This attention has only queries. It reads the keys and values that an earlier `layer` has stored."""

    layer: int
    query: Linear
    query_norm: Norm
    rotary: int  # an index into the spec's `rotaries`
    scale: float
    out: Linear

    @property
    def weights(self) -> tuple[Norm | Linear, ...]:
        return self.query, self.query_norm, self.out


@dataclass(frozen=True)
class LayerInputs:
    """Each layer has an input of its own (a per-layer embedding, PLE). Both matrices hold those of all layers in turn.

    The input is the token's row of `embedding`, plus the normed `projection` of its main embedding, over root two.
    """

    embedding: Linear
    projection: Linear
    norm: Norm

    @property
    def weights(self) -> tuple[Norm | Linear, ...]:
        return self.embedding, self.projection, self.norm


@dataclass(frozen=True)
class LayerInputGate:
    """This operation returns `out(activation(gate(x)) * the layer's input)`. Every rank computes all of it."""

    channels: range  # where the layer's input lies among those of all layers
    gate: Linear
    activation: Activation
    inputs: LayerInputs
    out: Linear

    @property
    def weights(self) -> tuple[Linear, ...]:
        return self.gate, self.out


def describe_shared_attention(parts: LayerParts) -> SharedAttention | None:
    """Return this rank's part of the layer's attention, or None if the layer has KV of its own."""
    spec, shard = parts.spec, parts.shard
    if (place := parts.index - len(spec.layer_rotaries) + len(spec.kv_sources)) < 0:
        return None
    dim = parts.layout.for_layer(source := spec.kv_sources[place]).head_dim
    queries = range(shard.first_head * dim, (shard.first_head + spec.heads) * dim)
    return SharedAttention(
        layer=source,
        query=Linear((parts.split_by_output("self_attn.q_proj", queries),)),
        query_norm=parts.norm("self_attn.q_norm", dim),
        rotary=spec.layer_rotaries[parts.index],
        scale=spec.attention_scale,
        out=parts.split_by_input("self_attn.o_proj", queries),
    )


def describe_layer_inputs(spec: DecoderSpec) -> LayerInputs | None:
    if not (sizes := spec.layer_inputs):
        return None
    channels = range(len(spec.layer_rotaries) * sizes.size)
    return LayerInputs(
        embedding=Linear((Matrix("embed_tokens_per_layer", range(sizes.vocab_size), channels),)),
        projection=Linear((Matrix("per_layer_model_projection", channels, range(spec.hidden_size)),)),
        norm=Norm("per_layer_projection_norm", sizes.size),
    )


def describe_input_gate(parts: LayerParts) -> LayerInputGate | None:
    if not (inputs := describe_layer_inputs(parts.spec)):
        return None
    size = inputs.norm.size
    return LayerInputGate(
        channels=range(parts.index * size, (parts.index + 1) * size),
        gate=Linear((parts.split_by_output("per_layer_input_gate", range(size)),)),
        activation=parts.spec.activation,
        inputs=inputs,
        out=parts.split_by_input("per_layer_projection", range(size)),
    )
