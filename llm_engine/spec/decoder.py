"""This is the one description of a decoder: its layers, and the checkpoint's tensors that each is made of.

The checks of a checkpoint, the sizes, the sharding, the packed weights, the compiled program and the torch module all
follow from it. Names are those of Transformers, without the checkpoint's prefix and the final `.weight`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from llm_engine.spec.config import Activation, DecoderSpec, EngineConfig, Shard
from llm_engine.spec.layout import KVLayout


@dataclass(frozen=True)
class Norm:
    """An RMS norm has one weight for each of its `size` inputs."""

    name: str
    size: int


@dataclass(frozen=True)
class Matrix:
    """A rank holds these rows and columns of one of the checkpoint's matrices, which are [outputs, inputs]."""

    name: str
    outputs: range
    inputs: range
    adds_bias: bool = True  # False where the ranks' results are summed and another rank adds it

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), len(self.inputs)


@dataclass(frozen=True)
class Linear:
    """A linear layer multiplies one input by its parts. With an activation, it returns `activation(gate) * up`."""

    parts: tuple[Matrix, ...]
    activation: Activation | None = None

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def inputs(self) -> int:
        return len(self.parts[0].inputs)

    @property
    def outputs(self) -> int:
        return sum(len(part.outputs) for part in self.parts) // (2 if self.activation else 1)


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

    @property
    def weights(self) -> tuple[Norm | Linear | None, ...]:
        return self.qkv, self.query_norm, self.key_norm, self.out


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

    input_norm: Norm
    operation: Attention | DenseMLP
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
            shapes |= {each.name: (each.size,)} if isinstance(each, Norm) else {p.name: p.shape for p in each.parts}
        return shapes


def decoder_of(config: EngineConfig) -> Decoder:
    """Describe the part of the model that the rank with this config computes."""
    assert config.decoder is not None, "this model runs through Transformers"
    return describe_decoder(config.decoder, config.layout, config.vocab_size, config.shard)


def describe_decoder(spec: DecoderSpec, layout: KVLayout, vocab_size: int, shard: Shard) -> Decoder:
    """Expand a spec into layers. The spec and the layout count only the heads and columns of this shard."""
    dim, hidden, first_rank = layout.head_dim, range(spec.hidden_size), shard.rank == 0
    queries = range(shard.first_head * dim, (shard.first_head + spec.heads) * dim)
    keys = range(shard.first_kv_head * dim, (shard.first_kv_head + layout.kv_heads) * dim)
    columns = range(shard.first_column, shard.first_column + spec.intermediate_size)

    def layer(index: int) -> Layer:
        def norm(name: str, size: int = spec.hidden_size) -> Norm:
            return Norm(f"layers.{index}.{name}", size)

        def split_by_output(name: str, outputs: range) -> Matrix:
            return Matrix(f"layers.{index}.{name}_proj", outputs, hidden)

        def split_by_input(name: str, inputs: range) -> Linear:
            return Linear((Matrix(f"layers.{index}.{name}_proj", hidden, inputs, adds_bias=first_rank),))

        qkv = {"self_attn.q": queries, "self_attn.k": keys, "self_attn.v": keys}
        attention = Attention(
            layer=index,
            qkv=Linear(tuple(split_by_output(name, outputs) for name, outputs in qkv.items())),
            query_norm=norm("self_attn.q_norm", dim) if spec.qk_norm else None,
            key_norm=norm("self_attn.k_norm", dim) if spec.qk_norm else None,
            rotary=spec.layer_rotaries[index],
            scale=spec.attention_scale,
            softcap=spec.attention_softcap,
            out=split_by_input("self_attn.o", queries),
        )
        gate_up = Linear((split_by_output("mlp.gate", columns), split_by_output("mlp.up", columns)), spec.activation)
        mlp = DenseMLP(gate_up, split_by_input("mlp.down", columns))
        before_attention, after_attention = norm("input_layernorm"), norm("post_attention_layernorm")
        if not spec.sandwich_norms:
            return Layer(Sublayer(before_attention, attention, None), Sublayer(after_attention, mlp, None))
        return Layer(
            Sublayer(before_attention, attention, after_attention),
            Sublayer(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        )

    embedding, head = (Linear((Matrix(name, range(vocab_size), hidden),)) for name in ("embed_tokens", "lm_head"))
    return Decoder(
        embedding=embedding,
        layers=tuple(map(layer, range(len(spec.layer_rotaries)))),
        norm=Norm("norm", spec.hidden_size),
        head=(embedding if spec.tied_embeddings else head) if first_rank else None,
    )
