"""Arguments of `tiny_checkpoint` for the dense families that depart from Llama in more than their settings."""

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 64.0, "original_max_position_embeddings": 32}

DENSE_FAMILIES = {
    "smollm3": _GATED | {"no_rope_layer_interval": 2},
    "granite": _GATED
    | {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 1.5},
    "olmo2": _GATED,
    "olmo3": _GATED
    | {
        "sliding_window": 8,
        "layer_types": [_SLIDING, _FULL],
        "rope_parameters": {_SLIDING: {"rope_type": "default", "rope_theta": 500.0}, _FULL: _YARN},
    },
    "ministral3": _GATED
    | {"head_dim": 16, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
}
