"""The attention backends are registered here by name, and only the chosen one is imported."""

from pkgutil import resolve_name

from llm_engine.backends.torch.attention.base import Attention
from llm_engine.config import Backend, EngineConfig
from llm_engine.parallel.cores import CoreShare

_BACKENDS: dict[Backend, str] = {
    "reference": "llm_engine.backends.torch.attention.reference:ReferenceAttention",
    "cpu": "llm_engine.backends.torch.attention.cpu:CpuAttention",
    "triton": "llm_engine.backends.cuda.triton_attention:TritonAttention",
    "flash": "llm_engine.backends.cuda.flash_attention:FlashAttention",
}


def open_attention(config: EngineConfig, heads: int, cores: CoreShare) -> Attention:
    """Build the config's backend, with its KV pool, for a model of `heads` query heads."""
    return resolve_name(_BACKENDS[config.backend])(config, heads, cores)
