"""These are the ways in which Gemma 4 departs from Llama."""

from llm_engine.cache.layout import WideHeads
from llm_engine.config import ExpertsSpec, LayerInputsSpec
from llm_engine.families.family import Draft, NotTuned
from llm_engine.spec.errors import StartError

_VECTOR_CHANNELS = 16  # Heads of two sizes take turns in a block, so neither may leave padding in its pages.


def norms_and_scales(draft: Draft) -> Draft:
    """Gemma 4 norms its values too, and ends each layer with a factor. Its norms do not add one."""
    config = draft.config
    if config.use_bidirectional_attention == "all":
        raise NotTuned("the setting use_bidirectional_attention")
    return draft.with_spec(
        sandwich_norms=True,
        qk_norm=True,
        value_norm=True,
        layer_scalars=True,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


def wide_heads(draft: Draft) -> Draft:
    """The full attention layers have larger heads, perhaps fewer KV heads, and perhaps one matrix for K and V."""
    attentions, heads = [layer.self_attn for layer in draft.skeleton.layers], draft.shape.heads
    shapes = {(each.is_sliding, each.head_dim, heads // each.num_key_value_groups) for each in attentions}
    if len(shapes) != len({each.is_sliding for each in attentions}):
        raise NotTuned("layers of one type with different heads")
    (_, wide_dim, wide_count), (_, dim, count) = min(shapes), max(shapes)
    draft = draft.with_spec(keys_as_values=draft.config.attention_k_eq_v).with_shape(head_dim=dim, kv_heads=count)
    if (wide_dim, wide_count) == (dim, count):
        return draft
    if count % wide_count or wide_dim <= dim or dim % _VECTOR_CHANNELS or wide_dim % _VECTOR_CHANNELS:
        raise NotTuned(f"{wide_count} KV heads of size {wide_dim} beside {count} of size {dim}")
    return draft.with_shape(wide=WideHeads(wide_dim, count // wide_count))


def shared_kv(draft: Draft) -> Draft:
    """The last layers have no KV. Each reads that of the last layer of its type which has, and may have a wider MLP."""
    config, windows = draft.config, draft.shape.layer_windows
    own = len(windows) - config.num_kv_shared_layers
    last_of_type = {window: layer for layer, window in enumerate(windows[:own])}
    return draft.with_shape(layer_windows=windows[:own]).with_spec(
        kv_sources=tuple(last_of_type[window] for window in windows[own:]),
        double_mlps=tuple(range(own, len(windows))) if config.use_double_wide_mlp else (),
    )


def layer_inputs(draft: Draft) -> Draft:
    config = draft.config
    if not (size := getattr(draft.skeleton, "hidden_size_per_layer_input", 0)):
        return draft
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise NotTuned("tokens that have no per-layer input")
    return draft.with_spec(layer_inputs=LayerInputsSpec(size, config.vocab_size_per_layer_input))


def experts_beside_mlp(draft: Draft) -> Draft:
    config = draft.config
    if not hasattr(draft.skeleton.layers[0], "experts"):
        return draft
    if not 1 <= config.top_k_experts <= config.num_experts:
        raise StartError(
            f"config.json of {draft.checkpoint.name} gives each token {config.top_k_experts:,} of "
            f"{config.num_experts:,} experts; use the config that belongs to these weights"
        )
    experts = ExpertsSpec(
        layers=tuple(range(config.num_hidden_layers)),
        count=config.num_experts,
        top_k=config.top_k_experts,
        size=config.moe_intermediate_size,
        renormalize=True,
        module="",
        router="router.proj",
        beside_mlp=True,
    )
    return draft.with_spec(experts=experts)
