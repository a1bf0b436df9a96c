"""A mixture of experts (MoE) is a feed-forward operation in which each token takes only a few of many MLPs.

It sums the results of each token's `top_k` best experts, weighted by the softmax of the router's logits, or as its
`Scoring` says. Under tensor parallelism every rank has the whole router, and some columns of every expert.
"""

from functools import cached_property
from typing import Literal, NamedTuple

from llm_engine.layers.operation import Operation, Terms, unless
from llm_engine.layers.parts import Activation, GatedMLP, Linear, Matrix, Parameter, Weight, channels_of, is_gated

Projections = tuple[str, ...]
"""The names of an expert's gate, up and down matrices. Of just two, the first holds any gates, and then the ups."""


class GroupLimit(NamedTuple):
    """The experts form equal groups, in order. A token chooses only within its best groups."""

    groups: int
    top_groups: int
    summed: int  # A group's score is the sum of this many of its best.


class Scoring(NamedTuple):
    """Each expert gets a score from the logits. The best are chosen, and their scores are their weights."""

    function: Literal["softmax", "sigmoid"]
    bias_name: str | None = None  # of a vector that is added to the scores for the choice, but not for the weights
    limit: GroupLimit | None = None
    epsilon: float = 0.0  # is added to the sum by which the weights are renormalised
    scale: float = 1.0  # multiplies the weights at the end


class MixtureOfExperts(Operation, frozen=True):
    title = "mixtures of experts"
    cuda_options = (
        *("scoring", "shared_size", "shared_gate"),
        *("module", "router_name", "projections", "shared_module", "shared_projections"),
    )

    count: int
    top_k: int
    size: int  # the columns of one expert
    dense_size: int  # the config's `intermediate_size`, which only the fingerprint reads
    activation: Activation
    renormalize: bool  # The weights of the chosen experts are divided by their sum.
    scoring: Scoring | None = None  # None: the choice goes by the logits, and the weights by their softmax
    shared_size: int = 0  # the columns of an expert that every token takes too
    shared_gate: bool = True  # The shared expert's result is multiplied by the sigmoid of one more logit.
    scaled_router: bool = False  # The router norms the residual stream itself, and has a factor for each expert.
    module: str = "mlp"
    router_name: str = "gate"
    projections: Projections = ("gate_proj", "up_proj", "down_proj")
    shared_module: str = "mlp.shared_expert"  # It need not lie in `module`.
    shared_projections: Projections | None = None  # if they are not those of the other experts

    def _name(self, name: str) -> str:
        return f"{self.module}.{name}" if self.module else name

    def _expert(self, module: str, projections: Projections, size: int) -> GatedMLP:
        columns = self.shard.columns(size, whole_groups=True)
        *inputs, down = (f"{module}.{projection}" for projection in projections)
        parts = [self._input_matrix(name, columns) for name in inputs]
        if len(inputs) == 1 and is_gated(self.activation):
            parts.append(self._input_matrix(inputs[0], channels_of(columns, 1, size)))
        return GatedMLP(Linear(tuple(parts), self.activation), self._output_linear(down, columns))

    @cached_property
    def experts(self) -> tuple[GatedMLP, ...]:
        modules = (self._name(f"experts.{number}") for number in range(self.count))
        return tuple(self._expert(module, self.projections, self.size) for module in modules)

    @cached_property
    def shared(self) -> GatedMLP | None:
        projections = self.shared_projections or self.projections
        return self._expert(self.shared_module, projections, self.shared_size) if self.shared_size else None

    @cached_property
    def router(self) -> Linear:
        """It gives a logit for each expert, and then any gate of the shared one."""
        logits = self._input_matrix(self._name(self.router_name), range(self.count))
        shared_gate = self._input_matrix(self._name("shared_expert_gate"), range(1))
        return Linear((logits, shared_gate) if self.shared and self.shared_gate else (logits,))

    @cached_property
    def score_bias(self) -> Parameter | None:
        name = self.scoring.bias_name if self.scoring else None
        return self._parameter(self._name(name), (self.count,)) if name else None

    @cached_property
    def router_norm(self) -> Parameter | None:
        """Its result is divided by the root of the hidden size."""
        return self._parameter("router.scale", (self.hidden_size,)) if self.scaled_router else None

    @cached_property
    def expert_factors(self) -> Parameter | None:
        return self._parameter("router.per_expert_scale", (self.count,)) if self.scaled_router else None

    @cached_property
    def expert_stacks(self) -> tuple[tuple[Linear, ...], ...]:
        return tuple(zip(*self.experts, strict=True))

    @property
    def weights(self) -> tuple[Weight | None, ...]:
        gate_ups, outs = self.expert_stacks
        routing = self.router_norm, self.expert_factors, self.router, self.score_bias
        return *routing, *(self.shared or ()), *gate_ups, *outs

    @property
    def mlps(self) -> tuple[GatedMLP, ...]:
        return (*self.experts, self.shared) if self.shared else self.experts

    @property
    def unquantized(self) -> tuple[Matrix, ...]:
        """An error in the router would change the choice of experts."""
        return self.router.parts

    @property
    def idle_weights(self) -> tuple[Linear, ...]:
        return tuple(linear for expert in self.experts[self.top_k :] for linear in expert)

    @property
    def terms(self) -> Terms:
        experts = {
            "layers": [self.layer],
            "count": self.count,
            "top_k": self.top_k,
            "size": self.size,
            "renormalize": self.renormalize,
            "scoring": self.scoring,
            "shared_size": unless(0, self.shared_size),
            "shared_gate": unless(True, self.shared_gate),
            "beside_mlp": self.scaled_router or None,
            "module": unless("mlp", self.module),
            "router": unless("gate", self.router_name),
            "projections": unless(("gate_proj", "up_proj", "down_proj"), self.projections),
        }
        return {"intermediate_size": self.dense_size, "activation": self.activation, "experts": experts}
