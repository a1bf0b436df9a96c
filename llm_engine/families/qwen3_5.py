"""The ways in which Qwen3.5 and Qwen3-Next depart from Llama: most of their layers are recurrent."""

from llm_engine.families import dense
from llm_engine.families.family import DecoderDraft, NotTuned, check_recurrent_layer
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.gated_delta.spec import DeltaShape, GatedDelta
from llm_engine.layers.mlp.spec import MLP

LAYER_TYPES = ("full_attention", "linear_attention")


def gated_delta(draft: DecoderDraft) -> DecoderDraft:
    """Gated delta layers stand between those of attention, which is gated too. The norms add one."""
    config = draft.config

    def mixer(attention: Attention) -> Attention | GatedDelta:
        if config.layer_types[attention.layer] != "linear_attention":
            return attention
        key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
        kv_heads, conv_size = attention.kv_heads, config.linear_conv_kernel_dim
        if key_heads % kv_heads or value_heads % key_heads:
            raise NotTuned(f"{key_heads} and {value_heads} recurrent key and value heads with {kv_heads} KV heads")
        check_recurrent_layer("gated delta layers", attention.head_dim, conv_size, draft.each(MLP)[0].activation)
        dims = config.linear_key_head_dim, config.linear_value_head_dim
        shape = DeltaShape(key_heads // kv_heads, value_heads // kv_heads, *dims, conv_size)
        return GatedDelta(kv_heads, shape, layer=attention.layer, hidden_size=attention.hidden_size)

    return dense.norms_add_one(dense.head_norms(draft)).with_each(Attention, gates=True).replacing(Attention, mixer)


def projections_by_head(draft: DecoderDraft) -> DecoderDraft:
    return draft.with_each(GatedDelta, grouped_by_head=True)
