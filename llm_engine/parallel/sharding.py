"""Tensor parallelism splits the decoder among a worker's ranks. Each layer's spec says how."""

from dataclasses import replace

from llm_engine.cache.spec import Latent
from llm_engine.config import EngineConfig
from llm_engine.layers.parts import Shard
from llm_engine.model_facts import ModelFacts
from llm_engine.spec.errors import StartError


def possible_degrees(facts: ModelFacts) -> list[int]:
    """Return the degrees at which each rank has as many query heads as the others, and its part of every cache."""
    layout = facts.layout
    # A block has no room for copies of heads that are fewer than those of its pages.
    fewest_heads = min(kv.kv_heads for kv in layout.kv.values())
    limit = facts.query_heads if fewest_heads == layout.kv_heads else fewest_heads
    degrees = [degree for degree in range(1, limit + 1) if facts.query_heads % degree == 0]
    return [degree for degree in degrees if all(cache.can_split(degree) for cache in facts.caches if cache)]


def check_degree(model: str, facts: ModelFacts, degree: int) -> None:
    """Raise `StartError` unless the model can be split among `degree` ranks."""
    if degree == 1:
        return
    if facts.decoder is None:
        raise StartError(
            f"{model} runs through Transformers, since the tuned decoder does not cover {facts.fallback_reason}, "
            "and that path has no tensor parallelism; the only possible degree is 1"
        )
    if degree in (possible := possible_degrees(facts)):
        return
    kv_heads = min(cache.kv_heads for cache in facts.caches if cache)
    parts = f"the {facts.query_heads} attention heads and {kv_heads} KV heads of {model}"
    if isinstance(facts.layout.page, Latent):
        parts = f"the {facts.query_heads} attention heads of {model}"
    if not all(state.can_split(degree) for state in facts.layout.state.values()):
        parts = f"the recurrent state of {model}, which goes with its {kv_heads} KV heads"
    raise StartError(
        f"a tensor-parallel degree of {degree} cannot split {parts}; choose from {', '.join(map(str, possible))}"
    )


def shard_config(config: EngineConfig, rank: int, degree: int) -> EngineConfig:
    """Return the config of one rank."""
    if degree == 1:
        return config
    shard = Shard(rank, degree, config.layout.kv_heads * rank // degree, bool(config.weight_formats))
    return replace(config, decoder=config.graph.for_shard(shard), layout=config.layout.split(degree), shard=shard)


def held_kv_heads(config: EngineConfig) -> range:
    """Return the KV heads of a rank's config, by their numbers in the whole model."""
    return range(config.shard.first_kv_head, config.shard.first_kv_head + config.layout.kv_heads)
