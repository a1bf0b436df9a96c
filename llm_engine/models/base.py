"""This is all that the runner and the KV transfers know of a model. The sampler stays behind this seam."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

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
        """This count changes at least once a layer, so that another thread can tell a slow step from a hung one."""

    def step(self, batch: Batch, tasks: Sequence[LogitTask]) -> list[Token | RequestError]:
        """Write the batch's KV, and answer each task from its row of the batch's logits."""

    def forward(self, batch: Batch) -> Floats:
        """Write the batch's KV, and return its logits or, from an embedding model, its last hidden states."""

    def close(self) -> None: ...


class RecurrentModel(Model, Protocol):
    """A model whose layout has recurrent state cannot compute a token twice, so it holds tentative tokens back."""

    def accept(self, counts: Ints) -> None:
        """Take the first `counts[i]` tentative tokens of the last step's sequence i into its state."""
