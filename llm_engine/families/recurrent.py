"""These are the ways in which Qwen3.5 and Qwen3-Next depart from Llama: most of their layers are recurrent."""

from llm_engine.cache.spec import StateShape
from llm_engine.families.family import Draft, NotTuned

LAYER_TYPES = ("full_attention", "linear_attention")
_VECTOR_LANES = 16  # A head of another size is padded in the KV pool, with zeros that a state would overwrite.


def gated_delta(draft: Draft) -> Draft:
    """Gated delta layers stand between those of attention, which is gated too. The norms add one."""
    config, shape = draft.config, draft.shape
    layers = tuple(index for index, kind in enumerate(config.layer_types) if kind == "linear_attention")
    draft = draft.with_spec(qk_norm=True, gated_attention=True, norm_offset=float(not draft.checkpoint.gguf))
    if not layers:
        return draft
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    if key_heads % shape.kv_heads or value_heads % key_heads:
        raise NotTuned(f"{key_heads} and {value_heads} recurrent key and value heads with {shape.kv_heads} KV heads")
    if shape.head_dim % _VECTOR_LANES or config.linear_conv_kernel_dim < 2 or draft.spec.activation != "silu":
        raise NotTuned("recurrent layers with this head size, convolution or activation")
    state = StateShape(
        layers=len(layers),
        key_heads=key_heads // shape.kv_heads,
        value_heads=value_heads // shape.kv_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_size=config.linear_conv_kernel_dim,
    )
    windows = (None,) * (len(config.layer_types) - len(layers))
    return draft.with_spec(recurrent_layers=layers).with_shape(layer_windows=windows, state=state)


def projections_by_head(draft: Draft) -> Draft:
    """Qwen3-Next fuses a gated delta layer's projections into two, whose rows are grouped by key head."""
    return draft.with_spec(projections_by_head=True)
