"""This is the one description of a decoder: its layers, and the checkpoint's tensors that each is made of.

The checks of a checkpoint, the sizes, the sharding, the packed weights, the compiled program and the torch module all
follow from it. Names are those of Transformers, without the checkpoint's prefix and the final `.weight`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llm_engine.spec.config import DecoderSpec, EngineConfig, Shard
from llm_engine.spec.experts import describe_experts
from llm_engine.spec.gated_delta import describe_gated_delta
from llm_engine.spec.layout import KVLayout
from llm_engine.spec.parts import LayerParts, Operation, Parameter
from llm_engine.spec.parts import Linear as Linear
from llm_engine.spec.parts import Matrix as Matrix
from llm_engine.spec.parts import Norm as Norm


@dataclass(frozen=True)
class Attention:
    """Attention mixes tokens. The KV layout gives the layer's window and its place in the pool."""

    layer: int
    qkv: Linear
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


@dataclass(frozen=True)
class Layer:
    """A layer mixes the tokens, and then transforms each by itself."""

    mixer: Sublayer
    feed_forward: Sublayer


@dataclass(frozen=True)
class Decoder:
    """A decoder embeds its tokens, runs its layers, and makes logits of the normed result."""

    embedding: Linear
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear | None  # the embedding itself if they are tied; None on a rank that does not sample

    @property
    def sublayers(self) -> list[Sublayer]:
        return [each for layer in self.layers for each in (layer.mixer, layer.feed_forward)]

    def weights(self) -> Iterator[Norm | Linear]:
        """Yield each norm and linear layer once, in the order in which a step streams through them."""
        for sublayer in self.sublayers:
            yield from filter(None, (sublayer.input_norm, *sublayer.operation.weights, sublayer.output_norm))
        yield from filter(None, dict.fromkeys((self.norm, self.head, self.embedding)))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each weight by its name. Biases are left out: a checkpoint may have any or none."""
        shapes: dict[str, tuple[int, ...]] = {}
        for each in self.weights():
            if isinstance(each, Norm):
                shapes[each.name] = each.shape if isinstance(each, Parameter) else (each.size,)
            else:
                shapes |= {part.name: part.shape for part in each.parts}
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
    return Layer(Sublayer(before_mixer, mixer, after_mixer), Sublayer(before, feed_forward, after))


def describe_attention(parts: LayerParts) -> Attention:
    spec, shard, dim = parts.spec, parts.shard, parts.layout.head_dim
    queries = range(shard.first_head * dim, (shard.first_head + spec.heads) * dim)
    keys = range(shard.first_kv_head * dim, (shard.first_kv_head + parts.layout.kv_heads) * dim)
    with_gates = range(2 * queries.start, 2 * queries.stop) if spec.gated_attention else queries
    qkv = {"self_attn.q_proj": with_gates, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    heads = range(shard.first_head, shard.first_head + spec.heads)
    sinks = Parameter.cut(f"layers.{parts.index}.self_attn.sinks", (spec.heads * shard.degree,), (heads,))
    return Attention(
        layer=parts.index - sum(index < parts.index for index in spec.recurrent_layers),
        qkv=Linear(tuple(parts.split_by_output(name, outputs) for name, outputs in qkv.items())),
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
    columns = range(parts.shard.first_column, parts.shard.first_column + parts.spec.intermediate_size)
    gate_up = tuple(parts.split_by_output(name, columns) for name in ("mlp.gate_proj", "mlp.up_proj"))
    return DenseMLP(Linear(gate_up, parts.spec.activation), parts.split_by_input("mlp.down_proj", columns))


# Each function returns None for a layer that is not of its kind, and the first that returns an operation wins.
_MIXERS: tuple[Callable[[LayerParts], Operation | None], ...] = (describe_gated_delta, describe_attention)
_FEED_FORWARDS: tuple[Callable[[LayerParts], Operation | None], ...] = (describe_experts, describe_mlp)
