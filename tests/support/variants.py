"""Arguments of `tiny_checkpoint` for the settings that real checkpoints vary."""

from tests.support.checkpoints import VOCAB_SIZE


def _rope(rope_type, **parameters):
    return {"rope_type": rope_type, "rope_theta": 10000.0, **parameters}


_SHORT = {"original_max_position_embeddings": 64}

TUNED_VARIANTS = {
    "llama3-rotary": {
        "rope_parameters": _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT)
    },
    "linear-rotary": {"rope_parameters": _rope("linear", factor=4.0)},
    "yarn-rotary": {"rope_parameters": _rope("yarn", factor=32.0, **_SHORT)},
    "biases-shards-float16": {"attention_bias": True, "mlp_bias": True, "max_shard_size": "40KB", "dtype": "float16"},
    "odd-sizes-tied-bfloat16": {
        "hidden_size": 51,
        "intermediate_size": 77,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 10,
        "vocab_size": 389,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
    "qwen2-windows": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "gemma3-two-rotaries": {
        "family": "gemma3_text",
        "final_logit_softcapping": 10.0,
        "rope_parameters": {"full_attention": _rope("linear", factor=8.0), "sliding_attention": _rope("default")},
    },
}

FALLBACK_VARIANTS = {  # by the word that the note at start must hold
    "relu": {"hidden_act": "relu"},
    "dynamic": {"rope_parameters": _rope("dynamic", factor=2.0)},
    "final_logit_softcapping": {"family": "gemma3", "final_logit_softcapping": 10.0},
    "gpt2": {"family": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "stablelm": {"family": "stablelm", "intermediate_size": 32, "num_key_value_heads": 2},  # rotates part of a head
    # This family states its windows only through its masks.
    "gelu": {"family": "qwen2_moe", "hidden_act": "gelu"},
}
# No size fills a vector, a pair or a panel, and a window spans several blocks.
AWKWARD = {
    "family": "gemma3_text",
    "hidden_size": 75,
    "intermediate_size": 101,
    "vocab_size": VOCAB_SIZE + 3,
    "num_attention_heads": 5,
    "num_key_value_heads": 1,
    "head_dim": 70,
    "sliding_window": 37,
    "attention_bias": True,
}
