"""The one description of a decoder: an embedding, a tuple of sublayers, and a head.

The checks of a checkpoint, the sizes, the shards, the packed weights and the fingerprint follow from it, and each
backend walks it once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Union

import msgspec

from llm_engine import layers
from llm_engine.cache.spec import CacheSpec
from llm_engine.layers.operation import Operation
from llm_engine.layers.parts import Linear, Matrix, Norm, Parameter, Shard, Weight

if TYPE_CHECKING:
    AnyOperation = Operation
else:  # A decoder travels as JSON, and msgspec reads that by the union of all kinds.
    for folder in iter_modules(layers.__path__):
        if folder.ispkg:
            import_module(f"{layers.__name__}.{folder.name}.spec")
    AnyOperation = Union[*sorted(Operation.__subclasses__(), key=repr)]


@dataclass(frozen=True)
class Rotary:
    """One rotary position embedding (RoPE), with any scaling already applied."""

    inverse_frequencies: tuple[float, ...]  # float32 values; twice as many leading channels of a head turn
    scale: float = 1.0  # multiplies cos and sin

    @classmethod
    def none(cls, head_dim: int) -> "Rotary":
        """Return what stands for no position embedding (NoPE): a rotation whose frequencies are all zero."""
        return cls((0.0,) * (head_dim // 2))


@dataclass(frozen=True)
class LongRope:
    """With this rotation in place of a decoder's first, sequences can have this many tokens."""

    rotary: Rotary
    tokens: int


@dataclass(frozen=True)
class Branch:
    """A branch computes `output_norm(operation(input_norm(x)))` from the residual stream `x`.

    Under tensor parallelism each rank computes a part of the operation's result, and the parts are summed.
    """

    input_norm: Norm | None
    operation: AnyOperation
    output_norm: Norm | None = None


@dataclass(frozen=True)
class Sublayer:
    """A sublayer adds `scale` times its result to the residual stream, and may then multiply the stream by a factor.

    The result is that of its one branch, or the `joint_norm` of the sum of several that stand side by side.
    """

    branches: tuple[Branch, ...]
    joint_norm: Norm | None = None
    scale: float = 1.0
    factor_name: str | None = None  # of a tensor that holds one number

    @property
    def factor(self) -> Parameter | None:
        return Parameter.of(self.factor_name, (1,)) if self.factor_name else None


@dataclass(frozen=True)
class Decoder:
    """A decoder embeds its tokens, runs its sublayers, and makes logits of the normed result."""

    hidden_size: int
    vocab_size: int
    sublayers: tuple[Sublayer, ...]
    norm: Norm
    norm_eps: float  # of every norm
    rotaries: tuple[Rotary, ...]  # Layers share them, so that a step finds each one's angles once.
    norm_offset: float = 0.0  # is added to the checkpoint's weight of every norm
    embedding_scale: float = 1.0
    preludes: tuple[AnyOperation, ...] = ()  # read the embedding, and keep their results for later layers
    tied_embeddings: bool = False
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    long_rope: LongRope | None = None
    weight_prefix: str = "model."  # what stands before "layers.0" in the checkpoint's names
    has_head: bool = True  # False on a rank that does not sample

    @cached_property
    def embedding(self) -> Linear:
        return Linear((Matrix("embed_tokens", range(self.vocab_size), range(self.hidden_size)),))

    @cached_property
    def head(self) -> Linear | None:
        name = "embed_tokens" if self.tied_embeddings else "lm_head"
        return Linear((Matrix(name, range(self.vocab_size), range(self.hidden_size)),)) if self.has_head else None

    @cached_property
    def branches(self) -> list[Branch]:
        return [branch for sublayer in self.sublayers for branch in sublayer.branches]

    @cached_property
    def operations(self) -> list[Operation]:
        return [branch.operation for branch in self.branches]

    @property
    def query_heads(self) -> int:
        return max(operation.query_heads for operation in self.operations)

    @property
    def caches(self) -> tuple[CacheSpec | None, ...]:
        """What each layer keeps, on all ranks together."""
        by_layer = {operation.layer: operation.cache for operation in self.operations if operation.cache}
        return tuple(map(by_layer.get, range(self.operations[-1].layer + 1)))

    def weights(self) -> Iterator[Weight]:
        """Yield each norm and linear layer once, in the order in which a step streams through them."""
        for prelude in self.preludes:
            yield from filter(None, prelude.weights)
        for sublayer in self.sublayers:
            for branch in sublayer.branches:
                yield from filter(None, (branch.input_norm, *branch.operation.weights, branch.output_norm))
            yield from filter(None, (sublayer.joint_norm, sublayer.factor))
        yield from filter(None, dict.fromkeys((self.norm, self.head, self.embedding)))

    def offset_of(self, norm: Norm) -> float:
        """Return what is added to the checkpoint's values of a weight."""
        return 0.0 if isinstance(norm, Parameter) else self.norm_offset

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each weight of a whole decoder by its name. A checkpoint may also have any biases."""
        shapes: dict[str, tuple[int, ...]] = {}
        for each in self.weights():
            if isinstance(each, Norm):
                shapes[each.name] = each.shape if isinstance(each, Parameter) else (each.size,)
            else:
                for part in each.parts:  # Several parts may be rows of one matrix.
                    shapes[part.name] = max((part.outputs.stop, part.inputs.stop), shapes.get(part.name, ()))
        return shapes

    def with_branches(self, change: Callable[[Branch], Branch]) -> "Decoder":
        sublayers = (replace(each, branches=tuple(map(change, each.branches))) for each in self.sublayers)
        return replace(self, sublayers=tuple(sublayers))

    def for_shard(self, shard: Shard) -> "Decoder":
        """Return the decoder whose weights are those of one rank."""

        def on_shard(branch: Branch) -> Branch:
            return replace(branch, operation=msgspec.structs.replace(branch.operation, shard=shard))

        return replace(self.with_branches(on_shard), has_head=shard.rank == 0)
