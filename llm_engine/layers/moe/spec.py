"""A mixture of experts (MoE) is a feed-forward operation in which each token takes only a few of many MLPs.

It sums the results of each token's `top_k` best experts, weighted by the softmax of the router's logits. Under tensor
parallelism every rank has the whole router, and some columns of every expert.
"""

from functools import cached_property

from llm_engine.layers.operation import Operation, Terms, unless
from llm_engine.layers.parts import Activation, GatedMLP, Linear, Matrix, Parameter, Weight


class MixtureOfExperts(Operation, frozen=True):
    title = "mixtures of experts"
    cuda_options = ("shared_size", "module", "router_name", "projections")
    graph_obstacle = "A mixture of experts runs without CUDA graphs, with separate products for each expert."

    count: int
    top_k: int
    size: int  # the columns of one expert
    dense_size: int  # the config's `intermediate_size`, which only the fingerprint reads
    activation: Activation
    renormalize: bool  # The softmax is over the chosen experts alone.
    shared_size: int = 0  # the columns of an expert that every token takes too, times the sigmoid of its gate
    scaled_router: bool = False  # The router norms the residual stream itself, and has a factor for each expert.
    module: str = "mlp"
    router_name: str = "gate"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def _name(self, name: str) -> str:
        return f"{self.module}.{name}" if self.module else name

    def _expert(self, name: str, size: int) -> GatedMLP:
        columns = self.shard.columns(size, whole_groups=True)
        gate, up, down = (self._name(f"{name}.{projection}") for projection in self.projections)
        gate_up = Linear((self._input_matrix(gate, columns), self._input_matrix(up, columns)), self.activation)
        return GatedMLP(gate_up, self._output_linear(down, columns))

    @cached_property
    def experts(self) -> tuple[GatedMLP, ...]:
        return tuple(self._expert(f"experts.{number}", self.size) for number in range(self.count))

    @cached_property
    def shared(self) -> GatedMLP | None:
        return self._expert("shared_expert", self.shared_size) if self.shared_size else None

    @cached_property
    def router(self) -> Linear:
        """It gives a logit for each expert, and then the gate of the shared one."""
        logits = self._input_matrix(self._name(self.router_name), range(self.count))
        shared_gate = self._input_matrix(self._name("shared_expert_gate"), range(1))
        return Linear((logits, shared_gate) if self.shared else (logits,))

    @cached_property
    def router_norm(self) -> Parameter | None:
        """Its result is divided by the root of the hidden size."""
        return self._parameter("router.scale", (self.hidden_size,)) if self.scaled_router else None

    @cached_property
    def expert_factors(self) -> Parameter | None:
        return self._parameter("router.per_expert_scale", (self.count,)) if self.scaled_router else None

    @property
    def weights(self) -> tuple[Weight | None, ...]:
        gate_ups, outs = zip(*self.experts, strict=True)
        return self.router_norm, self.expert_factors, self.router, *(self.shared or ()), *gate_ups, *outs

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
            "shared_size": unless(0, self.shared_size),
            "beside_mlp": self.scaled_router or None,
            "module": unless("mlp", self.module),
            "router": unless("gate", self.router_name),
            "projections": unless(("gate_proj", "up_proj", "down_proj"), self.projections),
        }
        return {"intermediate_size": self.dense_size, "activation": self.activation, "experts": experts}
