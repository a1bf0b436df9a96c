"""The table of architectures: the families that our own decoder runs, by their `model_type`."""

from llm_engine.families import deepseek, dense, experts, gemma4, granite, lfm2, mamba2, nemotron_h, qwen3_5
from llm_engine.families.family import Family

_BIDIRECTIONAL = "use_bidirectional_attention"
_GEMMA3_UNLESS = (_BIDIRECTIONAL, "attn_logit_softcapping")
_GEMMA3 = (dense.gemma, dense.norms_add_one, dense.head_norms)
_QWEN3 = Family((dense.head_norms,))
_QWEN3_MOE = Family((experts.experts, dense.head_norms))
_LFM2 = (lfm2.names, lfm2.short_convolutions)
_GRANITE_MOE = (dense.granite, experts.granite)
_DEEPSEEK = (deepseek.latent_attention, experts.deepseek)
_QWEN3_5 = Family((qwen3_5.gated_delta, experts.experts), layer_types=qwen3_5.LAYER_TYPES)
_GEMMA4 = Family(
    (
        dense.gemma,
        dense.head_norms,
        gemma4.wide_heads,
        gemma4.shared_kv,
        gemma4.experts_beside_mlp,
        gemma4.layer_inputs_and_factors,
    )
)

FAMILIES = {
    "llama": Family(),
    "mistral": Family((dense.window_on_every_layer,)),
    "ministral": Family(),
    "qwen2": Family(),
    **dict.fromkeys(("qwen3", "qwen3_vl", "qwen3_vl_text"), _QWEN3),
    **dict.fromkeys(("idefics3", "smolvlm"), Family(text_models=("llama",))),
    "ministral3": Family((dense.window_on_every_layer, dense.query_scaling)),
    "mistral3": Family(text_models=("mistral", "ministral3", "mistral4")),
    "phi3": Family((dense.phi3,)),
    "smollm3": Family((dense.layers_without_rotation,)),
    "granite": Family((dense.granite,)),
    "olmo2": Family((dense.post_norms_only, dense.norms_across_heads)),
    "olmo3": Family((dense.post_norms_only, dense.norms_across_heads)),
    "qwen2_moe": Family((experts.experts, experts.windows_by_layer_type)),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe", "qwen3_vl_moe_text"), _QWEN3_MOE),
    "mixtral": Family((experts.experts, experts.mixtral, dense.window_on_every_layer)),
    "olmoe": Family((experts.experts, dense.norms_across_heads), unless=("clip_qkv",)),
    "gpt_oss": Family((experts.experts, experts.gpt_oss)),
    "glm4_moe": Family((experts.glm,)),
    "minimax_m2": Family((experts.experts, experts.minimax, dense.norms_across_heads)),
    "gemma2": Family((dense.gemma, dense.norms_add_one, dense.attention_softcap), unless=(_BIDIRECTIONAL,)),
    "gemma3_text": Family(_GEMMA3, unless=_GEMMA3_UNLESS),
    "gemma3": Family(_GEMMA3, unless=(*_GEMMA3_UNLESS, "final_logit_softcapping")),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _GEMMA4),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_next": Family((*_QWEN3_5.departures, qwen3_5.projections_by_head), layer_types=qwen3_5.LAYER_TYPES),
    "lfm2": Family(_LFM2, layer_types=("full_attention", "conv"), eps_setting="norm_eps"),
    "lfm2_moe": Family((*_LFM2, lfm2.mixtures), layer_types=("full_attention", "conv"), eps_setting="norm_eps"),
    "lfm3": Family(
        (*_LFM2, lfm2.lfm3), layer_types=("full_attention", "sliding_attention", "conv"), eps_setting="norm_eps"
    ),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "sarvam_mla"), Family(_DEEPSEEK)),
    "kimi_k25": Family(text_models=("deepseek_v3",)),
    "mistral4": Family((dense.query_scaling, *_DEEPSEEK)),
    "youtu": Family((deepseek.latent_attention,)),
    "granitemoe": Family(_GRANITE_MOE),
    "granitemoeshared": Family((*_GRANITE_MOE, granite.shared_mlp)),
    "granitemoehybrid": Family(
        (*_GRANITE_MOE, granite.shared_mlp, granite.mamba_layers), layer_types=mamba2.LAYER_TYPES
    ),
    "nemotron_h": Family(
        (nemotron_h.one_operation_per_layer, nemotron_h.feed_forwards),
        unless=("moe_latent_size",),
        layer_types=nemotron_h.LAYER_TYPES,
        eps_setting="layer_norm_epsilon",
    ),
}
