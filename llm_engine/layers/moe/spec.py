"""A mixture of experts (MoE) is a feed-forward operation in which each token takes only a few of many MLPs."""

from dataclasses import dataclass
from typing import NamedTuple

from llm_engine.config import Shard
from llm_engine.layers.parts import LayerParts, Linear, Norm, Parameter
from llm_engine.spec.formats import GROUP


class Expert(NamedTuple):
    """An expert is a gated MLP."""

    gate_up: Linear
    out: Linear


@dataclass(frozen=True)
class MixtureOfExperts:
    """It sums the results of each token's `top_k` best experts, weighted by the softmax of the router's logits.

    Under tensor parallelism every rank has the whole router, and some columns of every expert.
    """

    router: Linear  # gives a logit for each expert; a second part gives the gate of the shared one
    experts: tuple[Expert, ...]
    top_k: int
    renormalize: bool  # The softmax is over the chosen experts alone.
    shared: Expert | None  # Every token takes it, times the sigmoid of its gate.
    router_norm: Norm | None = None  # The router then reads the residual stream: so normed, over the root of its size.
    factors: Norm | None = None  # one for each expert's weight

    @property
    def weights(self) -> tuple[Norm | Linear | None, ...]:
        gate_ups, outs = zip(*self.experts, strict=True)
        return self.router_norm, self.factors, *self.dense_weights, *gate_ups, *outs

    @property
    def dense_weights(self) -> tuple[Linear, ...]:
        """Return the layers that every token goes through."""
        return self.router, *(self.shared or ())

    @property
    def idle_weights(self) -> tuple[Linear, ...]:
        """Return the layers of as many experts as one token leaves unread."""
        return tuple(linear for expert in self.experts[self.top_k :] for linear in expert)


def describe_experts(parts: LayerParts) -> MixtureOfExperts | None:
    """Return this rank's part of the layer's experts, or None if the layer has a dense MLP."""
    spec = parts.spec.experts
    if spec is None or parts.index not in spec.layers:
        return None

    module = f"{spec.module}." if spec.module else ""

    def of_router(name: str, size: int) -> Parameter | None:
        whole = Parameter.cut(f"layers.{parts.index}.router.{name}", (size,), (range(size),))
        return whole if spec.beside_mlp else None

    def expert(name: str, size: int) -> Expert:
        columns = _own_columns(size, parts.shard)
        gate, up, down = (f"{module}{name}.{projection}" for projection in spec.projections)
        gate_up = Linear(tuple(parts.split_by_output(each, columns) for each in (gate, up)), parts.spec.activation)
        return Expert(gate_up, parts.split_by_input(down, columns))

    logits = {spec.router: spec.count} | ({"shared_expert_gate": 1} if spec.shared_size else {})
    return MixtureOfExperts(
        router=Linear(tuple(parts.split_by_output(f"{module}{name}", range(n)) for name, n in logits.items())),
        experts=tuple(expert(f"experts.{number}", spec.size) for number in range(spec.count)),
        top_k=spec.top_k,
        renormalize=spec.renormalize,
        shared=expert("shared_expert", spec.shared_size) if spec.shared_size else None,
        router_norm=of_router("scale", parts.spec.hidden_size),
        factors=of_router("per_expert_scale", spec.count),
    )


def _own_columns(size: int, shard: Shard) -> range:
    """Ranks take whole groups of columns if there are enough, since quantised weights can be cut only there."""
    unit = GROUP if size >= shard.degree * GROUP else 1
    return range(*(min(size, -(-size // unit) * rank // shard.degree * unit) for rank in (shard.rank, shard.rank + 1)))
