"""Every attention backend has this interface."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from llm_engine.spec.batch import Batch, KVPool

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class FedBatch(Batch):
    """A batch that takes its tokens from the device, where the host has not yet seen them. `StepBuffer` can load it."""

    drawn_ids: "Tensor" = field(kw_only=True)  # [tokens], in place of `token_ids`


class Attention(Protocol):
    """A backend owns the KV pool. It is built as `Backend(config, heads, cores)`, with the count of query heads."""

    @property
    def kv(self) -> KVPool: ...

    def begin(self, batch: Batch) -> None:
        """Work out what all the layers of a step share."""

    def attend(self, layer: int, q: "Tensor", k: "Tensor", v: "Tensor", scale: float, cap: float | None) -> "Tensor":
        """Write `k` and `v` into the pool, then attend causally within the layer's window.

        `q` and the result are [tokens, heads, head_dim]; `k` and `v` are [tokens, kv_heads, head_dim].
        `cap` soft-caps the scaled scores.
        """

    def close(self) -> None: ...
