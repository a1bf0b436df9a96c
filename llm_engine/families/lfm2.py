"""The ways in which LFM2 departs from Llama: most of its mixers are short convolutions, and its names differ."""

from llm_engine.families.family import VECTOR_CHANNELS, DecoderDraft, NotTuned
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.mlp.spec import MLP
from llm_engine.layers.parts import Norm
from llm_engine.layers.short_conv.spec import ShortConv


def names(draft: DecoderDraft) -> DecoderDraft:
    mlp_size = draft.skeleton.layers[0].feed_forward.w1.out_features  # The config's may yet be adjusted.
    draft = draft.with_each(MLP, size=mlp_size, module="feed_forward", projections=("w1", "w3", "w2"))
    draft = draft.with_each(Attention, head_norms=("q_layernorm", "k_layernorm"), out_name="out_proj")
    draft = draft.with_norms(("operator_norm", None), ("ffn_norm", None))
    return draft.with_decoder(norm=Norm("embedding_norm", draft.decoder.hidden_size))


def short_convolutions(draft: DecoderDraft) -> DecoderDraft:
    config = draft.config

    def mixer(attention: Attention) -> Attention | ShortConv:
        if config.layer_types[attention.layer] != "conv":
            return attention
        if attention.head_dim % VECTOR_CHANNELS or config.hidden_size % attention.kv_heads or config.conv_L_cache < 2:
            raise NotTuned("short convolutions with these heads or this length")
        size, layer = config.conv_L_cache, attention.layer
        return ShortConv(attention.kv_heads, size, config.conv_bias, layer=layer, hidden_size=config.hidden_size)

    return draft.replacing(Attention, mixer)
