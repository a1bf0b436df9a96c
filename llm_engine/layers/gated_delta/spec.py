"""A gated delta layer mixes tokens through recurrent state, as in Qwen3.5 and Qwen3-Next.

Queries, keys and values pass a short causal convolution and SiLU, and queries and keys are scaled to unit length. Each
value head then keeps a matrix S, which every token changes and reads:

    S = decay * S;  S += key x beta * (value - key . S);  output = query . S / sqrt(key_dim)

The output is normed, and multiplied by the SiLU of a gate. A rank has the heads that go with its KV heads.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from llm_engine.cache.spec import State, StateTensor
from llm_engine.layers.operation import Operation, Terms
from llm_engine.layers.parts import Linear, Matrix, Parameter, Weight, channels_of

UNIT_EPS = 1e-6  # is added to the squared length of a query or a key


@dataclass(frozen=True)
class DeltaShape:
    """The heads that go with one KV head of the model's attention, and their sizes."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int

    @property
    def values_per_key(self) -> int:
        """How many value heads share one key head."""
        return self.value_heads // self.key_heads

    @property
    def value_channels(self) -> int:
        """The channels of all the value heads of one key head."""
        return self.values_per_key * self.value_dim

    @property
    def channels(self) -> int:
        """The convolution's channels for one key head: its query, its key and its values."""
        return 2 * self.key_dim + self.value_channels

    @property
    def strip_size(self) -> int:
        """A matrix is stored in strips of this many value channels."""
        return math.gcd(self.value_dim, 32)


class Stride(NamedTuple):
    """Key head h has its part of a projection's output from the column `start + h * step` on."""

    start: int
    step: int


class Columns(NamedTuple):
    """Where the projection puts each of its results. All but the first two are for the value heads."""

    query: Stride
    key: Stride
    value: Stride
    gate: Stride
    beta: Stride
    decay: Stride


class GatedDelta(Operation, frozen=True):
    title = "gated delta layers"

    kv_heads: int
    shape: DeltaShape
    grouped_by_head: bool = False  # The projections are fused into two, whose rows are grouped by key head.

    @property
    def key_heads(self) -> int:
        """How many this rank has."""
        return len(self._own_heads)

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.shape.values_per_key

    @property
    def _all_heads(self) -> int:
        return self.kv_heads * self.shape.key_heads

    @property
    def _own_heads(self) -> range:
        return self.shard.heads(self._all_heads)

    def _rows(self, width: int, after: int = 0) -> range:
        """Return this rank's rows of a part of a tensor. Both sizes are for one key head; `after` is what precedes."""
        return channels_of(self._own_heads, width, self._all_heads * after)

    @property
    def _qkv_rows(self) -> tuple[range, ...]:
        dim = self.shape.key_dim
        return self._rows(dim), self._rows(dim, after=dim), self._rows(self.shape.value_channels, after=2 * dim)

    @cached_property
    def projection(self) -> Linear:
        shape, gates = self.shape, self.shape.values_per_key
        if self.grouped_by_head:
            rows = [("ba", self._rows(2 * gates)), ("qkvz", self._rows(shape.channels + shape.value_channels))]
        else:
            qkv_rows = self._qkv_rows if self.shard.degree > 1 else [self._rows(shape.channels)]
            rows = [("b", self._rows(gates)), ("a", self._rows(gates)), ("z", self._rows(shape.value_channels))]
            rows += [("qkv", own) for own in qkv_rows]
        return Linear(tuple(self._input_matrix(f"linear_attn.in_proj_{name}", own) for name, own in rows))

    @cached_property
    def columns(self) -> Columns:
        shape, gates, dim = self.shape, self.shape.values_per_key, self.shape.key_dim
        if self.grouped_by_head:
            first, width = self.key_heads * 2 * gates, shape.channels + shape.value_channels
            query, key, value, gate = (Stride(first + at, width) for at in (0, dim, 2 * dim, shape.channels))
            beta, decay = Stride(0, 2 * gates), Stride(gates, 2 * gates)
        else:
            widths = gates, gates, shape.value_channels, dim, dim, shape.value_channels
            strides = (Stride(self.key_heads * sum(widths[:place]), width) for place, width in enumerate(widths))
            beta, decay, gate, query, key, value = strides
        return Columns(query, key, value, gate, beta, decay)

    @cached_property
    def conv(self) -> Parameter:
        """[the channels of all queries, then of the keys, then of the values; conv_size]"""
        shape = self._all_heads * self.shape.channels, 1, self.shape.conv_size
        return self._parameter("linear_attn.conv1d.weight", shape, *self._qkv_rows)

    @cached_property
    def conv_order(self) -> list[list[int]]:
        """The row of `conv` for each channel of each key head, [key heads, channels]."""
        dim, count = self.shape.key_dim, self.key_heads
        parts = (dim, 0), (dim, count * dim), (self.shape.value_channels, 2 * count * dim)
        heads = [range(head, head + 1) for head in range(count)]
        return [[row for width, first in parts for row in channels_of(head, width, first)] for head in heads]

    @cached_property
    def log_rate(self) -> Parameter:
        """For each value head, `decay = exp(-exp(log_rate) * softplus(its column + decay_bias))`."""
        return self._of_value_heads("A_log")

    @cached_property
    def decay_bias(self) -> Parameter:
        return self._of_value_heads("dt_bias")

    def _of_value_heads(self, name: str) -> Parameter:
        count = self.shape.values_per_key
        return self._parameter(f"linear_attn.{name}", (self._all_heads * count,), self._rows(count))

    @cached_property
    def norm(self) -> Parameter:
        """Unlike the model's other norms, it has no offset."""
        return self._parameter("linear_attn.norm.weight", (self.shape.value_dim,))

    @cached_property
    def out(self) -> Linear:
        return self._output_linear("linear_attn.out_proj", self._rows(self.shape.value_channels))

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.projection, self.conv, self.log_rate, self.decay_bias, self.norm, self.out

    @property
    def unquantized(self) -> tuple[Matrix, ...]:
        """Errors in the few rows that give the decay and beta would add up in the state."""
        return tuple(part for part in self.projection.parts if len(part.outputs) <= 2 * self.value_heads)

    @property
    def cache(self) -> State:
        """The convolution's last inputs, oldest first, and the matrices."""
        shape = self.shape
        inputs = shape.key_heads, shape.conv_size - 1, shape.channels
        matrices = shape.value_heads, shape.value_dim // shape.strip_size, shape.key_dim, shape.strip_size
        return State(self.kv_heads, (StateTensor("inputs", inputs), StateTensor("matrices", matrices)))

    @property
    def terms(self) -> Terms:
        state = {
            "key_heads": self.shape.key_heads,
            "value_heads": self.shape.value_heads,
            "key_dim": self.shape.key_dim,
            "value_dim": self.shape.value_dim,
            "conv_size": self.shape.conv_size,
        }
        return {
            "recurrent_layers": [self.layer],
            "layer_rotaries": [0],  # Version 1 has an entry for every layer.
            "projections_by_head": self.grouped_by_head or None,
            "state": state,
        }
