"""All that the runner and the KV transfers know of a model. The sampler stays behind this seam."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from llm_engine.sampling.sampler import LogitTask
from llm_engine.sampling.selection import Floats
from llm_engine.spec.batch import Batch, Ints, KVPool
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Token

AllReduce = Callable[[Any], None]
"""It replaces a float32 array or tensor by its sum over the ranks of a worker, once all of them have called it."""


class Model(Protocol):
    """A model owns its weights, its KV pool and its sampler, which all live on one device."""

    @property
    def kv(self) -> KVPool: ...

    @property
    def progress(self) -> int:
        """It changes at each attention layer, so that another thread can tell a slow step from a hung one."""

    def step(self, batch: Batch, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
        """Write the batch's KV, and answer each task from its row of the batch's logits."""

    def forward(self, batch: Batch) -> Floats:
        """Write the batch's KV, and return its logits or, from an embedding model, its last hidden states."""

    def close(self) -> None: ...


class NextStep(NamedTuple):
    """A decode step whose tokens are those that the step before it draws."""

    batch: Batch  # Its `token_ids` are placeholders.
    sources: list[int]  # for each of its sequences, the task of the step before that draws its token


class Overlap(Protocol):
    """An overlap keeps a device busy with the next step while the host handles the tokens of this one."""

    def step(
        self, batch: Batch | None, tasks: Sequence[LogitTask], following: NextStep | None
    ) -> list[Token | RequestError]:
        """Do as `Model.step` does, and launch `following` too. Without a batch, answer from the last `following`.

        On return the batch's KV is written, but that of `following` may not be until the next call returns.
        """


@runtime_checkable
class OverlappingModel(Protocol):
    """A model with this attribute may be able to launch a decode step ahead."""

    @property
    def overlap(self) -> Overlap | None: ...


class AdaptableModel(Model, Protocol):
    """A model that takes LoRA adapters loads each when a batch first names it."""

    def drop_adapters(self, adapter_ids: Collection[str]) -> None:
        """Free the memory and the files of these adapters. No step may be under way."""


class UpdatableModel(Model, Protocol):
    """A model whose weights are floats can take new ones."""

    def write_weights(self, tensors: Mapping[str, Any]) -> None:
        """Copy these whole torch tensors, which have been checked, over its weights. No step may be under way."""


class RecurrentModel(Model, Protocol):
    """A model whose layout has recurrent state cannot compute a token twice, so it holds tentative tokens back."""

    def accept(self, counts: Ints) -> None:
        """Take the first `counts[i]` tentative tokens of the last step's sequence i into its state."""
