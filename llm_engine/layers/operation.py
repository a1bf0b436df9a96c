"""What every kind of layer tells the rest of the engine."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from llm_engine.cache.spec import CacheSpec
from llm_engine.layers.parts import GatedMLP, Linear, Matrix, Norm, Parameter, Shard, Weight

T = TypeVar("T")
Terms = dict[str, Any]


class Operation(msgspec.Struct, frozen=True, kw_only=True, dict=True, tag=True, omit_defaults=True):
    """What a sublayer computes, such as attention or an MLP. It maps [tokens, hidden_size] to that shape.

    Its fields describe the whole model's layer. Its weights are the parts of them that the `shard` holds.
    """

    title: ClassVar[str]  # for messages to the user
    replicated: ClassVar[bool] = False  # Each rank computes the whole result, and not a part to be summed.
    # The optional fields that its GPU kernels follow, so that a new one is not supported until it is named here.
    cuda_options: ClassVar[tuple[str, ...] | None] = None  # None: a model with this layer runs in plain torch

    layer: int
    hidden_size: int
    shard: Shard = Shard()

    @property
    def weights(self) -> tuple[Weight | None, ...]:
        """Its norms and linear layers, in the order in which a step reads them."""
        raise NotImplementedError

    @property
    def terms(self) -> Terms:
        """All that shapes its arithmetic, for the fingerprint. These names are stored, and never change.

        The lists of all layers are joined, other values must agree between layers, and None or empty ones are left out.
        """
        raise NotImplementedError

    @property
    def cache(self) -> CacheSpec | None:
        """What it keeps for a sequence, on all ranks together."""
        return None

    @property
    def query_heads(self) -> int:
        """The heads with which this rank attends to paged KV."""
        return 0

    @property
    def mlps(self) -> tuple[GatedMLP, ...]:
        """Its feed-forward networks, whose weights tell the quantiser which inputs are large."""
        return ()

    @property
    def expert_stacks(self) -> tuple[tuple[Linear, ...], ...]:
        """Linear layers of one shape, of which each token takes a few. A GPU holds each of these sets in one tensor."""
        return ()

    @property
    def unquantized(self) -> tuple[Matrix, ...]:
        """The small matrices whose errors would do most harm, and which `--quantization` leaves as floats."""
        return ()

    @property
    def tables(self) -> tuple[Linear, ...]:
        """The weights whose rows are looked up by token, and not multiplied."""
        return ()

    @property
    def idle_weights(self) -> tuple[Linear, ...]:
        """As many of its weights as one token leaves unread."""
        return ()

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(f"layers.{self.layer}.{name}", size)

    def _parameter(self, name: str, shape: tuple[int, ...], *rows: range) -> Parameter:
        return Parameter.of(f"layers.{self.layer}.{name}", shape, *rows)

    def _input_matrix(self, name: str, outputs: range) -> Matrix:
        """Return these rows of a matrix that reads the residual stream."""
        return Matrix(f"layers.{self.layer}.{name}", outputs, range(self.hidden_size))

    def _output_linear(self, name: str, inputs: range) -> Linear:
        """Return these columns of a matrix that writes to the residual stream. The ranks' results are summed."""
        hidden = range(self.hidden_size)
        return Linear((Matrix(f"layers.{self.layer}.{name}", hidden, inputs, adds_bias=self.shard.rank == 0),))


def unless(usual: T, value: T) -> T | None:
    """Return a term that is left out of the fingerprint where it has its usual value."""
    return None if value == usual else value


@cache
def implementation(kind: type[Operation], backend: Literal["cpu", "torch", "cuda"]) -> Any:
    """Return the module beside a kind's `spec.py` that computes it. Without a `cuda.py`, a GPU takes `torch.py`."""
    folder = kind.__module__.removesuffix(".spec")
    if backend == "cuda" and not find_spec(f"{folder}.cuda"):
        backend = "torch"
    return import_module(f"{folder}.{backend}")
