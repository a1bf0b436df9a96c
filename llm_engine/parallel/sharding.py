"""Tensor parallelism splits the decoder among a worker's ranks: by attention heads, and by the MLP's columns."""

from dataclasses import replace

from llm_engine.cache.layout import KVLayout
from llm_engine.config import DecoderSpec, EngineConfig, Shard
from llm_engine.layers.graph import Decoder, describe_decoder
from llm_engine.model_facts import ModelFacts
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import GROUP


def possible_degrees(heads: int, kv_heads: int) -> list[int]:
    """Each rank needs as many query heads as the others, and whole KV heads: several, or a copy of one."""
    return [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]


def check_degree(model: str, facts: ModelFacts, degree: int) -> None:
    """Raise `StartError` unless the model can be split among `degree` ranks."""
    heads, kv_heads = facts.attention.heads, facts.attention.kv_heads
    if facts.decoder is None and degree > 1:
        raise StartError(
            f"{model} runs through Transformers, since the tuned decoder does not cover {facts.fallback_reason}, "
            "and that path has no tensor parallelism; the only possible degree is 1"
        )
    possible = possible_degrees(heads, kv_heads)
    if (wide := facts.attention.wide) and wide.spans > 1:  # A block has no room for copies of these heads.
        kv_heads //= wide.spans
        possible = [n for n in possible if kv_heads % n == 0]
    if facts.attention.state and kv_heads % degree:
        raise StartError(
            f"a tensor-parallel degree of {degree} cannot split the recurrent state of {model}, which goes with its "
            f"{kv_heads} KV heads; choose from {', '.join(str(n) for n in possible if kv_heads % n == 0)}"
        )
    if degree not in possible:
        raise StartError(
            f"a tensor-parallel degree of {degree} cannot split the {heads} attention heads and {kv_heads} KV heads "
            f"of {model}; choose from {', '.join(map(str, possible))}"
        )


def rank_decoder(facts: ModelFacts, rank: int = 0, degree: int = 1) -> Decoder:
    """Describe one rank's part of a model that our own decoder runs. By default, that is the whole model."""
    assert facts.decoder is not None
    whole_layout = facts.attention.layout(facts.stored_dtype)
    spec, layout, shard = _split(facts.decoder, whole_layout, rank, degree, bool(facts.weight_formats))
    return describe_decoder(spec, layout, facts.vocab_size, shard)


def rank_layout(layout: KVLayout, degree: int) -> KVLayout:
    """Return the layout of one rank's pool."""
    return replace(layout, kv_heads=max(1, layout.kv_heads // degree))


def shard_config(config: EngineConfig, rank: int, degree: int) -> EngineConfig:
    """Describe one rank's part of the model as a narrower model."""
    if degree == 1:
        return config
    assert config.decoder is not None
    spec, layout, shard = _split(config.decoder, config.layout, rank, degree, bool(config.weight_formats))
    return replace(config, decoder=spec, layout=layout, shard=shard)


def held_kv_heads(config: EngineConfig) -> range:
    """Return the KV heads of a rank's config, by their numbers in the whole model."""
    return range(config.shard.first_kv_head, config.shard.first_kv_head + config.layout.kv_heads)


def _split(
    spec: DecoderSpec, layout: KVLayout, rank: int, degree: int, quantized: bool
) -> tuple[DecoderSpec, KVLayout, Shard]:
    """Return the spec, the KV layout and the shard of one rank among `degree`."""
    columns = spec.intermediate_size
    unit = GROUP if quantized and columns >= degree * GROUP else 1
    first_column, end_column = (min(columns, -(-columns // unit) * each // degree * unit) for each in (rank, rank + 1))
    return (
        replace(spec, heads=spec.heads // degree, intermediate_size=end_column - first_column),
        rank_layout(layout, degree),
        Shard(rank, degree, spec.heads * rank // degree, layout.kv_heads * rank // degree, first_column),
    )
