"""Every kind of layer is made of these parts. Their names are those of a checkpoint, as `decoder` explains."""

import math
from dataclasses import dataclass
from typing import Protocol

from llm_engine.cache.layout import KVLayout
from llm_engine.config import Activation, DecoderSpec, Shard


@dataclass(frozen=True)
class Norm:
    """An RMS norm has one weight for each of its `size` inputs."""

    name: str
    size: int

    def offset(self, spec: DecoderSpec) -> float:
        """Return what is added to the checkpoint's values."""
        return spec.norm_offset


@dataclass(frozen=True)
class Parameter(Norm):
    """Any other small tensor is held as a norm's weight is: flat, in float32. Its name is whole, with any `.weight`."""

    shape: tuple[int, ...]  # in the checkpoint
    rows: tuple[range, ...]  # the parts of its first dimension that a rank holds, one after another

    @classmethod
    def cut(cls, name: str, shape: tuple[int, ...], rows: tuple[range, ...]) -> "Parameter":
        return cls(name, sum(map(len, rows)) * math.prod(shape[1:]), shape, rows)

    def offset(self, spec: DecoderSpec) -> float:
        return 0.0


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


class Operation(Protocol):
    """An operation is what a sublayer computes, such as attention or an MLP."""

    @property
    def weights(self) -> tuple[Norm | Linear | None, ...]:
        """Return its norms and linear layers, in the order in which a step reads them."""


@dataclass(frozen=True)
class LayerParts:
    """This names the parts of one layer on one rank. The spec and the layout count only that rank's share."""

    index: int
    spec: DecoderSpec
    layout: KVLayout
    shard: Shard

    def norm(self, name: str, size: int | None = None) -> Norm:
        """Return a norm, by default one over the residual stream."""
        return Norm(f"layers.{self.index}.{name}", size or self.spec.hidden_size)

    def split_by_output(self, name: str, outputs: range) -> Matrix:
        """Return these rows of a matrix that reads the residual stream."""
        return Matrix(f"layers.{self.index}.{name}", outputs, range(self.spec.hidden_size))

    def split_by_input(self, name: str, inputs: range) -> Linear:
        """Return these columns of a matrix that writes to the residual stream. The ranks' results are summed."""
        hidden = range(self.spec.hidden_size)
        return Linear((Matrix(f"layers.{self.index}.{name}", hidden, inputs, adds_bias=self.shard.rank == 0),))
