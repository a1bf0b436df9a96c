"""The weights that every layer is made of.

Names are those of Transformers, without the checkpoint's prefix and the final `.weight`.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from llm_engine.spec.formats import GROUP

Activation = Literal["silu", "gelu_tanh", "relu2", "swiglu_oai"]
# The last is `gate * sigmoid(alpha * gate) * (up + 1)`, with the gate clamped from above, and the up from both sides.
SWIGLU_ALPHA = 1.702
SWIGLU_LIMIT = 7.0


def is_gated(activation: str | None) -> bool:
    """Tell whether an activation takes a gate and an up. The squared ReLU takes an up alone."""
    return activation not in (None, "relu2")


@dataclass(frozen=True)
class Norm:
    """An RMS norm, with one weight for each of its `size` inputs."""

    name: str
    size: int


@dataclass(frozen=True)
class Parameter(Norm):
    """Any other small tensor, held as a norm's weight is: flat, in float32. Its name is whole, with any `.weight`."""

    shape: tuple[int, ...]  # in the checkpoint
    rows: tuple[range, ...]  # the parts of its first dimension that a rank holds, one after another

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], *rows: range) -> "Parameter":
        """Return these rows of a tensor, or all of it."""
        rows = rows or (range(shape[0]),)
        return cls(name, sum(map(len, rows)) * math.prod(shape[1:]), shape, rows)


@dataclass(frozen=True)
class Matrix:
    """The rows and columns that a rank holds of one of the checkpoint's matrices, which are [outputs, inputs]."""

    name: str
    outputs: range
    inputs: range
    adds_bias: bool = True  # False where the ranks' results are summed and another rank adds it

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.outputs), len(self.inputs)


@dataclass(frozen=True)
class Linear:
    """A linear layer multiplies one input by its parts.

    With an activation, its parts are a gate and an up, and it returns `activation(gate) * up`. If that is not gated,
    its one part is the up, and it returns `activation(up)`.
    """

    parts: tuple[Matrix, ...]
    activation: Activation | None = None

    @property
    def name(self) -> str:
        return self.parts[0].name

    @property
    def inputs(self) -> int:
        return len(self.parts[0].inputs)

    @property
    def gated(self) -> bool:
        return is_gated(self.activation)

    @property
    def outputs(self) -> int:
        rows = sum(len(part.outputs) for part in self.parts)
        return rows // 2 if self.gated else rows


Weight = Norm | Linear


class GatedMLP(NamedTuple):
    gate_up: Linear  # just the up, if its activation is not gated
    out: Linear


@dataclass(frozen=True)
class Shard:
    """One rank among those of tensor parallelism. By default it is the whole model."""

    rank: int = 0
    degree: int = 1
    first_kv_head: int = 0
    quantized: bool = False

    def heads(self, count: int) -> range:
        """Return this rank's heads. With more ranks than heads, several hold the same one."""
        first = count * self.rank // self.degree
        return range(first, first + max(1, count // self.degree))

    def columns(self, count: int, whole_groups: bool) -> range:
        """Return this rank's columns of an MLP. Quantised weights can be cut only between groups."""
        unit = GROUP if whole_groups and count >= self.degree * GROUP else 1
        units = math.ceil(count / unit)
        first = units * self.rank // self.degree * unit
        end = units * (self.rank + 1) // self.degree * unit
        return range(min(first, count), min(end, count))


def channels_of(heads: range, width: int, offset: int = 0) -> range:
    """Return the rows of a matrix that these heads take, if each has `width` and the first head starts at `offset`."""
    return range(offset + heads.start * width, offset + heads.stop * width)
