"""How our decoder is split among the ranks of a worker: by attention heads, and by the MLP's columns."""

from dataclasses import replace

from llm_engine.planning.facts import ModelFacts
from llm_engine.spec.config import EngineConfig, Shard
from llm_engine.spec.errors import StartError
from llm_engine.spec.layout import KVLayout


def possible_degrees(heads: int, kv_heads: int) -> list[int]:
    """Each rank needs as many query heads as the others, and whole KV heads: several, or a copy of one."""
    return [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]


def check_degree(model: str, facts: ModelFacts, degree: int) -> None:
    heads, kv_heads = facts.attention.heads, facts.attention.kv_heads
    if facts.decoder is None and degree > 1:
        raise StartError(
            f"{model} runs through Transformers, since the tuned decoder does not cover {facts.fallback_reason}, "
            "and that path has no tensor parallelism; the only possible degree is 1"
        )
    if degree not in (possible := possible_degrees(heads, kv_heads)):
        raise StartError(
            f"a tensor-parallel degree of {degree} cannot split the {heads} attention heads and {kv_heads} KV heads "
            f"of {model}; choose from {', '.join(map(str, possible))}"
        )


def rank_parameters(facts: ModelFacts, degree: int) -> int:
    """At most how many weights one rank holds. Embeddings are not split, nor is a KV head."""
    if facts.decoder is None or degree == 1:
        return facts.parameters
    spec, shape = facts.decoder, facts.attention
    embeddings = facts.vocab_size * spec.hidden_size * (1 if spec.tied_embeddings else 2)
    kv = 2 * len(shape.layer_windows) * shape.kv_heads * shape.head_dim * spec.hidden_size
    return embeddings + kv // min(degree, shape.kv_heads) + (facts.parameters - embeddings - kv) // degree


def rank_layout(layout: KVLayout, degree: int) -> KVLayout:
    return replace(layout, kv_heads=max(1, layout.kv_heads // degree))


def shard_config(config: EngineConfig, rank: int, degree: int) -> EngineConfig:
    """One rank's part of the model, described as a narrower model."""
    if degree == 1:
        return config
    spec, layout = config.decoder, config.layout
    assert spec is not None
    first_column, end_column = (spec.intermediate_size * each // degree for each in (rank, rank + 1))
    return replace(
        config,
        decoder=replace(spec, heads=spec.heads // degree, intermediate_size=end_column - first_column),
        layout=rank_layout(layout, degree),
        shard=Shard(rank, degree, spec.heads * rank // degree, layout.kv_heads * rank // degree, first_column),
    )


def held_kv_heads(config: EngineConfig) -> range:
    """The KV heads of a rank's config, by their numbers in the whole model."""
    return range(config.shard.first_kv_head, config.shard.first_kv_head + config.layout.kv_heads)
