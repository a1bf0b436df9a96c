"""Attention mixes tokens through the keys and values of the earlier ones. Ranks split its heads."""

from functools import cached_property
from typing import NamedTuple

from llm_engine.cache.spec import KV
from llm_engine.layers.operation import Operation, Terms
from llm_engine.layers.parts import Linear, Matrix, Norm, Parameter, Weight, channels_of


class QueryScaling(NamedTuple):
    """A query at the position p is multiplied by `1 + beta * log(1 + p // period)`."""

    beta: float
    period: int


class Attention(Operation, frozen=True):
    title = "attention"
    cuda_options = (
        *("window", "softcap", "head_norms", "norms_across_heads", "query_scaling"),
        *("fused", "module", "out_name"),
    )

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: int  # an index into the decoder's `rotaries`
    window: int | None = None
    softcap: float | None = None
    head_norms: tuple[str, str] | None = None  # the names of the norms of each query and key head, before the rotation
    norms_across_heads: bool = False  # One norm covers all the query heads, and another all the key heads.
    value_norms: bool = False  # Each value head is normed, without a weight.
    query_scaling: QueryScaling | None = None
    gates: bool = False  # A gate follows each query head in the projection. Its sigmoid multiplies the head's output.
    head_gates: str | None = None  # the name of a matrix that gives one such gate for all the channels of each head
    sinks: bool = False  # Each head has one more score, which takes a part of every softmax and adds no value.
    keys_as_values: bool = False  # Unless there is a window, the key projection gives the values too.
    shared_kv: int | None = None  # It has only queries, and reads the KV of this earlier layer.
    fused: bool = False  # One matrix holds the queries, the keys and then the values.
    module: str = "self_attn"
    out_name: str = "o_proj"

    @property
    def query_rows(self) -> range:
        """This rank's channels among those of all the query heads."""
        return channels_of(self.shard.heads(self.heads), self.head_dim)

    @property
    def key_rows(self) -> range:
        return channels_of(self.shard.heads(self.kv_heads), self.head_dim)

    @property
    def _fused_offsets(self) -> tuple[int, int]:
        """Where the keys and the values begin in a fused matrix."""
        return self.heads * self.head_dim, (self.heads + self.kv_heads) * self.head_dim

    @cached_property
    def qkv(self) -> Linear:
        """The projection, whose parts are the queries, and then the keys and the values if it has them."""
        rows = [("q_proj", channels_of(self.query_rows, 2) if self.gates else self.query_rows)]
        if self.shared_kv is None:
            rows.append(("k_proj", self.key_rows))
        if self.shared_kv is None and (self.window or not self.keys_as_values):
            rows.append(("v_proj", self.key_rows))
        if self.fused:
            keys_and_values = (channels_of(self.key_rows, 1, offset) for offset in self._fused_offsets)
            rows = [("qkv_proj", own) for own in (self.query_rows, *keys_and_values)]
        return Linear(tuple(self._input_matrix(f"{self.module}.{name}", own) for name, own in rows))

    @cached_property
    def head_gate(self) -> Linear | None:
        if not self.head_gates:
            return None
        return Linear((self._input_matrix(f"{self.module}.{self.head_gates}", self.shard.heads(self.heads)),))

    @cached_property
    def query_norm(self) -> Norm | None:
        return self._norm(f"{self.module}.{self.head_norms[0]}", self.head_dim) if self.head_norms else None

    @cached_property
    def key_norm(self) -> Norm | None:
        if self.head_norms and self.shared_kv is None:
            return self._norm(f"{self.module}.{self.head_norms[1]}", self.head_dim)
        return None

    @cached_property
    def wide_norms(self) -> tuple[Norm, ...]:
        """The norms across the query heads and across the key heads. Each has the weights of all ranks."""
        queries = self._norm(f"{self.module}.q_norm", self.heads * self.head_dim)
        keys = self._norm(f"{self.module}.k_norm", self.kv_heads * self.head_dim)
        return (queries, keys) if self.norms_across_heads else ()

    @cached_property
    def sink_scores(self) -> Parameter | None:
        return (
            self._parameter(f"{self.module}.sinks", (self.heads,), self.shard.heads(self.heads)) if self.sinks else None
        )

    @cached_property
    def out(self) -> Linear:
        return self._output_linear(f"{self.module}.{self.out_name}", self.query_rows)

    @property
    def weights(self) -> tuple[Weight | None, ...]:
        return self.qkv, *self.wide_norms, self.query_norm, self.key_norm, self.sink_scores, self.head_gate, self.out

    @property
    def unquantized(self) -> tuple[Matrix, ...]:
        return self.head_gate.parts if self.head_gate else ()

    @property
    def cache(self) -> KV | None:
        return KV(self.kv_heads, self.head_dim, self.window) if self.shared_kv is None else None

    @property
    def query_heads(self) -> int:
        return len(self.shard.heads(self.heads))

    @property
    def terms(self) -> Terms:
        """The heads and the window are among the terms of the cache."""
        beta, period = self.query_scaling or (None, None)
        first_key, first_value = self._fused_offsets
        return {
            "attention_scale": self.scale,
            "layer_rotaries": [self.rotary],
            "attention_softcap": self.softcap,
            "qk_norm": self.head_norms is not None,
            "qk_norm_sizes": tuple(norm.size for norm in self.wide_norms) or None,
            "value_norm": self.value_norms or None,
            "query_scaling": {"beta": beta, "period": period},
            "gated_attention": self.gates or None,
            "head_gates": True if self.head_gates else None,
            "attention_sinks": self.sinks or None,
            "keys_as_values": self.keys_as_values or None,
            "kv_sources": [] if self.shared_kv is None else [self.shared_kv],
            "fused_rows": {"keys": first_key, "values": first_value} if self.fused else {},
        }
