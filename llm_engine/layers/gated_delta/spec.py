"""A gated delta layer mixes tokens through recurrent state, as in Qwen3.5 and Qwen3-Next.

Queries, keys and values pass a short causal convolution and SiLU, and queries and keys are scaled to unit length. Each
value head then keeps a matrix S, which every token changes and reads:

    S = decay * S;  S += key x beta * (value - key . S);  output = query . S / sqrt(key_dim)

The output is normed, and multiplied by the SiLU of a gate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from llm_engine.cache.spec import StateShape
from llm_engine.layers.parts import LayerParts, Linear, Matrix, Norm, Parameter

UNIT_EPS = 1e-6  # is added to the squared length of a query or a key


class Stride(NamedTuple):
    """Key head h has its share of a projection's output from the column `start + h * step` on."""

    start: int
    step: int


class Columns(NamedTuple):
    """This says where the projection puts each of its results. All but the first two are for the value heads."""

    query: Stride
    key: Stride
    value: Stride
    gate: Stride
    beta: Stride
    decay: Stride


@dataclass(frozen=True)
class GatedDelta:
    """This is one rank's part of a layer: the heads that go with its KV heads."""

    layer: int  # among the recurrent layers
    shape: StateShape
    key_heads: int
    projection: Linear
    columns: Columns
    conv: Parameter  # [all queries' channels, then the keys', then the values'; conv_size]
    log_rate: Parameter  # [value heads]: decay = exp(-exp(log_rate) * softplus(its column + decay_bias))
    decay_bias: Parameter
    norm: Parameter  # [value_dim]; unlike the model's other norms, it has no offset
    out: Linear

    @property
    def weights(self) -> tuple[Norm | Linear | None, ...]:
        return self.projection, self.conv, self.log_rate, self.decay_bias, self.norm, self.out

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.shape.values_per_key

    def conv_order(self) -> np.ndarray:
        """Return the row of `conv` for each channel of each key head, [key heads, channels]."""
        keys = self.key_heads * self.shape.key_dim
        rows = np.split(np.arange(self.key_heads * self.shape.channels), [keys, 2 * keys])
        return np.concatenate([each.reshape(self.key_heads, -1) for each in rows], axis=1)


def describe_gated_delta(parts: LayerParts) -> GatedDelta | None:
    spec, shape = parts.spec, parts.layout.state
    if parts.index not in spec.recurrent_layers or not shape:
        return None
    count, all_heads = (parts.layout.kv_heads * shape.key_heads * n for n in (1, parts.shard.degree))
    first = parts.shard.first_kv_head * shape.key_heads
    keys, gates = shape.key_dim, shape.values_per_key  # each is a width for one key head
    values = gates * shape.value_dim

    def share(width: int, after: int = 0) -> range:
        """Return this rank's rows of a part of a tensor that follows parts of the width `after`."""
        return range(all_heads * after + first * width, all_heads * after + (first + count) * width)

    def matrix(name: str, rows: range) -> Matrix:
        return parts.split_by_output(f"linear_attn.in_proj_{name}", rows)

    def parameter(name: str, whole: tuple[int, ...], *rows: range) -> Parameter:
        return Parameter.cut(f"layers.{parts.index}.linear_attn.{name}", whole, rows)

    channels = (share(keys), share(keys, keys), share(values, 2 * keys))
    if spec.projections_by_head:
        width = shape.channels + values
        matrices = [matrix("ba", share(2 * gates)), matrix("qkvz", share(width))]
        starts = [count * 2 * gates + at for at in (0, keys, 2 * keys, shape.channels)]
        columns = Columns(*(Stride(at, width) for at in starts), *(Stride(at, 2 * gates) for at in (0, gates)))
    else:
        matrices = [matrix("b", share(gates)), matrix("a", share(gates)), matrix("z", share(values))]
        matrices += [matrix("qkv", rows) for rows in (channels if count < all_heads else [share(shape.channels)])]
        widths = (gates, gates, values, keys, keys, values)
        beta, decay, gate, query, key, value = (Stride(count * sum(widths[:i]), w) for i, w in enumerate(widths))
        columns = Columns(query, key, value, gate, beta, decay)
    return GatedDelta(
        layer=spec.recurrent_layers.index(parts.index),
        shape=shape,
        key_heads=count,
        projection=Linear(tuple(matrices)),
        columns=columns,
        conv=parameter("conv1d.weight", (all_heads * shape.channels, 1, shape.conv_size), *channels),
        log_rate=parameter("A_log", (all_heads * gates,), share(gates)),
        decay_bias=parameter("dt_bias", (all_heads * gates,), share(gates)),
        norm=parameter("norm.weight", (shape.value_dim,), range(shape.value_dim)),
        out=parts.split_by_input("linear_attn.out_proj", share(values)),
    )
