"""The attention backends are registered here by name, and only the chosen one is imported."""

from pkgutil import resolve_name

from llm_engine.attention.base import Attention
from llm_engine.parallel.cores import CoreShare
from llm_engine.spec.config import Backend, EngineConfig

_BACKENDS: dict[Backend, str] = {
    "reference": "llm_engine.attention.reference:ReferenceAttention",
    "cpu": "llm_engine.attention.cpu:CpuAttention",
    "triton": "llm_engine.attention.triton:TritonAttention",
    "flash": "llm_engine.attention.flash:FlashAttention",
}


def open_attention(config: EngineConfig, heads: int, cores: CoreShare) -> Attention:
    """Build the config's backend, with its KV pool, for a model of `heads` query heads."""
    return resolve_name(_BACKENDS[config.backend])(config, heads, cores)
