"""This is the one description of a decoder: its layers, and the checkpoint's tensors that each is made of.

The checks of a checkpoint, the sizes, the sharding, the packed weights, the compiled program and the torch module all
follow from it. Names are those of Transformers, without the checkpoint's prefix and the final `.weight`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from llm_engine.cache.layout import KVLayout
from llm_engine.config import DecoderSpec, EngineConfig, Shard
from llm_engine.layers.gated_delta.spec import describe_gated_delta
from llm_engine.layers.layer_inputs.spec import (
    LayerInputs,
    describe_input_gate,
    describe_layer_inputs,
    describe_shared_attention,
)
from llm_engine.layers.moe.spec import describe_experts
from llm_engine.layers.parts import LayerParts, Operation, Parameter
from llm_engine.layers.parts import Linear as Linear
from llm_engine.layers.parts import Matrix as Matrix
from llm_engine.layers.parts import Norm as Norm


@dataclass(frozen=True)
class Attention:
    """Attention mixes tokens. The KV layout gives the layer's window and its place in the pool."""

    layer: int
    qkv: Linear  # If it has only two parts, the keys serve as values too.
    query_norm: Norm | None
    key_norm: Norm | None
    rotary: int  # an index into the spec's `rotaries`
    scale: float
    softcap: float | None
    out: Linear
    gated: bool = False  # In `qkv` a gate follows each query head, and its sigmoid multiplies that head's output.
    norms_across_heads: tuple[Norm, ...] = ()  # of the queries and of the keys, each with the weights of all ranks
    sinks: Parameter | None = None  # a score for each head, which takes a share of every softmax and adds no value

    @property
    def weights(self) -> tuple[Norm | Linear | None, ...]:
        return self.qkv, *self.norms_across_heads, self.query_norm, self.key_norm, self.sinks, self.out


@dataclass(frozen=True)
class DenseMLP:
    """A gated feed-forward network works on each token alone."""

    gate_up: Linear
    out: Linear

    @property
    def weights(self) -> tuple[Norm | Linear | None, ...]:
        return self.gate_up, self.out


@dataclass(frozen=True)
class Sublayer:
    """A sublayer adds `output_norm(operation(input_norm(x)))` to the residual stream `x`.

    Under tensor parallelism each rank computes a part of the operation's result, and the parts are summed.
    """

    input_norm: Norm | None
    operation: Operation
    output_norm: Norm | None
    summed: bool = True  # False where each rank computes the whole result
    held: bool = False  # Its result is not added to `x`, but kept for the next sublayer.
    joint_norm: Norm | None = None  # Its result joins the one that is held, and this norm of their sum is added.
    stream_factor: Norm | None = None  # This one number multiplies `x` afterwards.

    @property
    def weights(self) -> tuple[Norm | Linear | None, ...]:
        return self.input_norm, *self.operation.weights, self.output_norm, self.joint_norm, self.stream_factor


@dataclass(frozen=True)
class Layer:
    """A layer mixes the tokens, and then transforms each by itself."""

    mixer: Sublayer
    feed_forward: Sublayer
    more: tuple[Sublayer, ...] = ()

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return self.mixer, self.feed_forward, *self.more


@dataclass(frozen=True)
class Decoder:
    """A decoder embeds its tokens, runs its layers, and makes logits of the normed result."""

    embedding: Linear
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear | None  # the embedding itself if they are tied; None on a rank that does not sample
    layer_inputs: LayerInputs | None = None

    @property
    def sublayers(self) -> list[Sublayer]:
        return [each for layer in self.layers for each in layer.sublayers]

    def weights(self) -> Iterator[Norm | Linear]:
        """Yield each norm and linear layer once, in the order in which a step streams through them."""
        for each in filter(None, (self.layer_inputs, *self.sublayers)):
            yield from filter(None, each.weights)
        yield from filter(None, dict.fromkeys((self.norm, self.head, self.embedding)))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each weight of a whole decoder by its name. A checkpoint may also have any biases."""
        shapes: dict[str, tuple[int, ...]] = {}
        for each in self.weights():
            if isinstance(each, Norm):
                shapes[each.name] = each.shape if isinstance(each, Parameter) else (each.size,)
            else:
                for part in each.parts:  # Several parts may be rows of one matrix.
                    shapes[part.name] = max((part.outputs.stop, part.inputs.stop), shapes.get(part.name, ()))
        return shapes


def decoder_of(config: EngineConfig) -> Decoder:
    """Describe the part of the model that the rank with this config computes."""
    assert config.decoder is not None, "this model runs through Transformers"
    return describe_decoder(config.decoder, config.layout, config.vocab_size, config.shard)


def describe_decoder(spec: DecoderSpec, layout: KVLayout, vocab_size: int, shard: Shard) -> Decoder:
    """Expand a spec into layers. The spec and the layout count only the heads and columns of this shard."""
    hidden = range(spec.hidden_size)
    embedding, head = (Linear((Matrix(name, range(vocab_size), hidden),)) for name in ("embed_tokens", "lm_head"))
    return Decoder(
        embedding=embedding,
        layers=tuple(_layer(LayerParts(index, spec, layout, shard)) for index in range(len(spec.layer_rotaries))),
        norm=Norm("norm", spec.hidden_size),
        head=(embedding if spec.tied_embeddings else head) if shard.rank == 0 else None,
        layer_inputs=describe_layer_inputs(spec),
    )


def _layer(parts: LayerParts) -> Layer:
    mixer, feed_forward = (
        next(filter(None, (describe(parts) for describe in kinds))) for kinds in (_MIXERS, _FEED_FORWARDS)
    )
    before_mixer, after_mixer = parts.norm("input_layernorm"), parts.norm("post_attention_layernorm")
    if not parts.spec.sandwich_norms:
        return Layer(Sublayer(before_mixer, mixer, None), Sublayer(after_mixer, feed_forward, None))
    before, after = parts.norm("pre_feedforward_layernorm"), parts.norm("post_feedforward_layernorm")
    if not parts.spec.input_norms:
        return Layer(Sublayer(None, mixer, after_mixer), Sublayer(None, feed_forward, after))
    sublayers = [Sublayer(before_mixer, mixer, after_mixer), Sublayer(before, feed_forward, after)]
    if parts.spec.experts and parts.spec.experts.beside_mlp:
        before_experts = parts.norm("pre_feedforward_layernorm_2")
        sublayers[1:] = [
            Sublayer(before, describe_mlp(parts), parts.norm("post_feedforward_layernorm_1"), held=True),
            Sublayer(before_experts, feed_forward, parts.norm("post_feedforward_layernorm_2"), joint_norm=after),
        ]
    if gate := describe_input_gate(parts):
        sublayers.append(Sublayer(None, gate, parts.norm("post_per_layer_input_norm"), summed=False))
    if parts.spec.layer_scalars:
        factor = Parameter.cut(f"layers.{parts.index}.layer_scalar", (1,), (range(1),))
        sublayers[-1] = replace(sublayers[-1], stream_factor=factor)
    return Layer(sublayers[0], sublayers[1], tuple(sublayers[2:]))


def describe_attention(parts: LayerParts) -> Attention:
    spec, shard = parts.spec, parts.shard
    layer = parts.index - sum(index < parts.index for index in spec.recurrent_layers)
    own = parts.layout.for_layer(layer)
    dim, first_kv_head = own.head_dim, shard.first_kv_head * own.kv_heads // parts.layout.kv_heads
    queries = range(shard.first_head * dim, (shard.first_head + spec.heads) * dim)
    keys = range(first_kv_head * dim, (first_kv_head + own.kv_heads) * dim)
    with_gates = range(2 * queries.start, 2 * queries.stop) if spec.gated_attention else queries
    qkv = [("q_proj", with_gates), ("k_proj", keys), ("v_proj", keys)]
    if fused := spec.fused_rows:
        qkv = [("qkv_proj", rows) for rows in (queries, _moved(keys, fused.keys), _moved(keys, fused.values))]
    if spec.keys_as_values and parts.layout.layer_windows[layer] is None:
        del qkv[2]
    heads = range(shard.first_head, shard.first_head + spec.heads)
    sinks = Parameter.cut(f"layers.{parts.index}.self_attn.sinks", (spec.heads * shard.degree,), (heads,))
    return Attention(
        layer=layer,
        qkv=Linear(tuple(parts.split_by_output(f"self_attn.{name}", rows) for name, rows in qkv)),
        query_norm=parts.norm("self_attn.q_norm", dim) if spec.qk_norm else None,
        key_norm=parts.norm("self_attn.k_norm", dim) if spec.qk_norm else None,
        rotary=spec.layer_rotaries[parts.index],
        scale=spec.attention_scale,
        softcap=spec.attention_softcap,
        out=parts.split_by_input("self_attn.o_proj", queries),
        gated=spec.gated_attention,
        sinks=sinks if spec.attention_sinks else None,
        norms_across_heads=tuple(
            parts.norm(f"self_attn.{kind}_norm", size)
            for kind, size in zip("qk", spec.qk_norm_sizes or (), strict=False)
        ),
    )


def describe_mlp(parts: LayerParts) -> DenseMLP:
    spec, first = parts.spec, parts.shard.first_column
    times = 2 if parts.index in spec.double_mlps else 1
    columns = range(times * first, times * (first + spec.intermediate_size))
    names = [("gate_proj", columns), ("up_proj", columns)]
    if fused := spec.fused_rows:
        names = [("gate_up_proj", columns), ("gate_up_proj", _moved(columns, fused.ups))]
    gate_up = tuple(parts.split_by_output(f"mlp.{name}", rows) for name, rows in names)
    return DenseMLP(Linear(gate_up, spec.activation), parts.split_by_input("mlp.down_proj", columns))


def _moved(rows: range, distance: int) -> range:
    return range(rows.start + distance, rows.stop + distance)


# Each function returns None for a layer that is not of its kind, and the first that returns an operation wins.
_MIXERS: tuple[Callable[[LayerParts], Operation | None], ...] = (
    describe_gated_delta,
    describe_shared_attention,
    describe_attention,
)
_FEED_FORWARDS: tuple[Callable[[LayerParts], Operation | None], ...] = (describe_experts, describe_mlp)
