"""An MLP works on each token alone: `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` without a gate.

Ranks split its columns.
"""

from functools import cached_property

from llm_engine.layers.operation import Operation, Terms
from llm_engine.layers.parts import Activation, GatedMLP, Linear, Weight, channels_of


class MLP(Operation, frozen=True):
    title = "MLPs"
    cuda_options = ("doubled", "fused", "module", "projections")

    size: int
    activation: Activation
    doubled: bool = False  # It has twice `size` columns.
    fused: bool = False  # One matrix holds the gates, and then the ups.
    module: str = "mlp"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # two, if it is fused or has no gate

    @cached_property
    def _columns(self) -> range:
        return channels_of(self.shard.columns(self.size, self.shard.quantized), 2 if self.doubled else 1)

    @cached_property
    def gate_up(self) -> Linear:
        rows = [(name, self._columns) for name in self.projections[:-1]]
        if self.fused:
            rows = [(self.projections[0], channels_of(self._columns, 1, offset)) for offset in (0, self.size)]
        return Linear(tuple(self._input_matrix(f"{self.module}.{name}", own) for name, own in rows), self.activation)

    @cached_property
    def out(self) -> Linear:
        return self._output_linear(f"{self.module}.{self.projections[-1]}", self._columns)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.gate_up, self.out

    @property
    def mlps(self) -> tuple[GatedMLP, ...]:
        return (GatedMLP(self.gate_up, self.out),)

    @property
    def terms(self) -> Terms:
        return {
            "intermediate_size": self.size,
            "activation": self.activation,
            "double_mlps": [self.layer] if self.doubled else [],
            "fused_rows": {"ups": self.size} if self.fused else {},
        }
