"""The ways in which LFM2 departs from Llama: most of its mixers are short convolutions, and its names differ.

LFM2-MoE and LFM3 depart from LFM2 in turn.
"""

from llm_engine.families import dense, experts
from llm_engine.families.family import DecoderDraft, NotTuned, check_recurrent_layer
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.mlp.spec import MLP
from llm_engine.layers.moe.spec import MixtureOfExperts, Scoring
from llm_engine.layers.parts import Norm
from llm_engine.layers.short_conv.spec import ShortConv


def names(draft: DecoderDraft) -> DecoderDraft:
    if hasattr(first_mlp := draft.skeleton.layers[0].feed_forward, "w1"):
        draft = draft.with_each(MLP, size=first_mlp.w1.out_features)  # The config's may yet be adjusted.
    draft = draft.with_each(MLP, module="feed_forward", projections=("w1", "w3", "w2"))
    draft = draft.with_each(Attention, head_norms=("q_layernorm", "k_layernorm"), out_name="out_proj")
    draft = draft.with_norms(("operator_norm", None), ("ffn_norm", None))
    return draft.with_decoder(norm=Norm("embedding_norm", draft.decoder.hidden_size))


def short_convolutions(draft: DecoderDraft) -> DecoderDraft:
    config = draft.config

    def mixer(attention: Attention) -> Attention | ShortConv:
        if config.layer_types[attention.layer] != "conv":
            return attention
        check_recurrent_layer("short convolutions", attention.head_dim, config.conv_L_cache)
        if config.hidden_size % attention.kv_heads:
            raise NotTuned(f"short convolutions of {config.hidden_size} channels with {attention.kv_heads} KV heads")
        size, layer = config.conv_L_cache, attention.layer
        return ShortConv(attention.kv_heads, size, config.conv_bias, layer=layer, hidden_size=config.hidden_size)

    return draft.replacing(Attention, mixer)


def mixtures(draft: DecoderDraft) -> DecoderDraft:
    """After some dense layers come mixtures of experts whose scores are sigmoids."""
    config = draft.config
    bias_name = "expert_bias" if config.use_expert_bias else None
    scoring = Scoring("sigmoid", bias_name, epsilon=1e-6, scale=float(config.routed_scaling_factor))
    return experts.numbered_projections(experts.experts(draft)).with_each(MixtureOfExperts, scoring=scoring)


def lfm3(draft: DecoderDraft) -> DecoderDraft:
    """LFM3 has Qwen3's attention, and may gate each of its heads and norm each operation's result."""
    draft = dense.head_norms(draft).with_each(Attention, out_name="o_proj")
    if draft.config.use_attention_gate:
        # Transformers drops the published name unless it saves in the original format.
        renamed = any(".self_attn.g_proj." in name for name in draft.checkpoint.tensors)
        draft = draft.with_each(Attention, head_gates="g_proj" if renamed else "gate_proj")
    if draft.config.use_sandwich_norm:
        draft = draft.with_norms(("operator_norm", "post_operator_norm"), ("ffn_norm", "post_ffn_norm"))
    return draft
