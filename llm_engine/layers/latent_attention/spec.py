"""Latent attention caches one short vector for each token, from which all its keys and values could be expanded.

They never are. A head's query is multiplied by its key matrix and attends to the latents themselves, and its value
matrix multiplies their weighted sum. This is the absorbed form. Ranks split the heads, and each computes the latents.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from llm_engine.cache.spec import Latent
from llm_engine.layers.attention.spec import QueryScaling
from llm_engine.layers.latent_attention.heads import EXPANSION, HeadView, head_names, head_views
from llm_engine.layers.operation import Operation, Terms
from llm_engine.layers.parts import Linear, Matrix, Norm, Weight, channels_of


class Expansion(NamedTuple):
    """A layer's `kv_b_proj`, which the decoder holds only as its views."""

    shape: tuple[int, int]
    views: dict[str, HeadView]


class LatentAttention(Operation, frozen=True):
    title = "latent attention"

    heads: int
    rank: int  # the channels of a latent
    query_rank: int | None  # those of the queries' own bottleneck, if they have one
    key_dim: int  # the channels of a query or a key that do not turn
    rotary_dim: int  # those that do. All heads share this part of the key.
    value_dim: int
    scale: float
    rotary: int  # an index into the decoder's `rotaries`
    interleaved: bool  # The two channels that turn together are neighbours, and not half the rotary part apart.
    norm_eps: float  # of the two bottlenecks' norms
    query_scaling: QueryScaling | None = None

    @property
    def module(self) -> str:
        return f"layers.{self.layer}.self_attn"

    @property
    def query_rows(self) -> range:
        """This rank's channels among those of all the query heads."""
        return channels_of(self.shard.heads(self.heads), self.key_dim + self.rotary_dim)

    @cached_property
    def down(self) -> Linear:
        """The projection whose parts are the queries or their bottleneck, and the latent with the rotary key."""
        if self.query_rank:
            queries = self._input_matrix("self_attn.q_a_proj", range(self.query_rank))
        else:
            queries = self._input_matrix("self_attn.q_proj", self.query_rows)
        return Linear((queries, self._input_matrix("self_attn.kv_a_proj_with_mqa", range(self.cache.head_dim))))

    @cached_property
    def latent_norm(self) -> Norm:
        return self._norm("self_attn.kv_a_layernorm", self.rank)

    @cached_property
    def query_norm(self) -> Norm | None:
        return self._norm("self_attn.q_a_layernorm", self.query_rank) if self.query_rank else None

    @cached_property
    def query_up(self) -> Linear | None:
        if not self.query_rank:
            return None
        return Linear((Matrix(f"{self.module}.q_b_proj", self.query_rows, range(self.query_rank)),))

    @cached_property
    def head_keys(self) -> tuple[Linear, ...]:
        """For each of this rank's heads, the matrix that turns its query into one for the latents."""
        return tuple(_whole(name, self.rank, self.key_dim) for name, _ in self._head_names)

    @cached_property
    def head_values(self) -> tuple[Linear, ...]:
        """For each of this rank's heads, the matrix that turns a sum of latents into its output."""
        return tuple(_whole(name, self.value_dim, self.rank) for _, name in self._head_names)

    @property
    def _head_names(self) -> list[tuple[str, str]]:
        return [head_names(self.module, head) for head in self.shard.heads(self.heads)]

    @cached_property
    def out(self) -> Linear:
        return self._output_linear("self_attn.o_proj", channels_of(self.shard.heads(self.heads), self.value_dim))

    @property
    def weights(self) -> tuple[Weight | None, ...]:
        projections = self.down, self.latent_norm, self.query_norm, self.query_up
        return *projections, *self.head_keys, *self.head_values, self.out

    @property
    def cache(self) -> Latent:
        return Latent(kv_heads=1, head_dim=self.rank + self.rotary_dim, rank=self.rank)

    @property
    def query_heads(self) -> int:
        return len(self.shard.heads(self.heads))

    @property
    def terms(self) -> Terms:
        """The heads are among the terms of the cache."""
        beta, period = self.query_scaling or (None, None)
        return {
            "attention_scale": self.scale,
            "layer_rotaries": [self.rotary],
            "query_scaling": {"beta": beta, "period": period},
            "latent_attention": {
                "rank": self.rank,
                "query_rank": self.query_rank,
                "key_dim": self.key_dim,
                "value_dim": self.value_dim,
                "interleaved": self.interleaved,
                "norm_eps": self.norm_eps,
            },
        }


def expansions(operations: Iterable[Operation]) -> dict[str, Expansion]:
    """Return the expansion of each latent layer among these, by its name."""
    return {
        f"{layer.module}.{EXPANSION}": Expansion(
            (layer.heads * (layer.key_dim + layer.value_dim), layer.rank),
            head_views(layer.module, layer.heads, layer.key_dim, layer.value_dim),
        )
        for layer in operations
        if isinstance(layer, LatentAttention)
    }


def _whole(name: str, outputs: int, inputs: int) -> Linear:
    return Linear((Matrix(name, range(outputs), range(inputs)),))
