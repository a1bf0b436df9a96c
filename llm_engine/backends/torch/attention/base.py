"""The interface of an attention backend, and the list of them. Only the chosen one is imported."""

from dataclasses import dataclass, field
from pkgutil import resolve_name

from torch import Tensor

from llm_engine.config import Backend, EngineConfig
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.batch import Batch, KVPool

_BACKENDS: dict[Backend, str] = {
    "reference": "llm_engine.backends.torch.attention.reference:ReferenceAttention",
    "cpu": "llm_engine.backends.torch.attention.cpu:CpuAttention",
    "triton": "llm_engine.backends.cuda.triton_attention:TritonAttention",
    "flash": "llm_engine.backends.cuda.flash_attention:FlashAttention",
}


@dataclass(frozen=True)
class FedBatch(Batch):
    """A batch that takes its tokens from the device, where the host has not yet seen them. `StepBuffer` can load it."""

    drawn_ids: Tensor = field(kw_only=True)  # [tokens], in place of `token_ids`


class AttentionBackend:
    """A backend owns the KV pool. It is built as `Backend(config, heads, cores)`, with the count of query heads."""

    kv: KVPool

    def begin(self, batch: Batch) -> None:
        """Work out what all the layers of a step share."""
        raise NotImplementedError

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None) -> Tensor:
        """Write `k` and `v` into the pool, then attend causally within the layer's window.

        `q` and the result are [tokens, heads, head_dim]; `k` and `v` are [tokens, kv_heads, head_dim].
        `cap` soft-caps the scaled scores.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Stop any threads."""


def open_attention(config: EngineConfig, heads: int, cores: CoreShare) -> AttentionBackend:
    """Build the config's backend, with its KV pool, for a model of `heads` query heads."""
    return resolve_name(_BACKENDS[config.backend])(config, heads, cores)
