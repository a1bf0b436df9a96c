"""Random checkpoints of the dense families that depart from Llama in more than their settings."""

import json
import shutil
from functools import cache

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import WINDOW, tiny_checkpoint

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 64.0, "original_max_position_embeddings": 32}
_GEMMA4 = _GATED | {
    "family": "gemma4_text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 20.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 384,
}

DENSE_FAMILIES = {
    "phi3": _GATED | {"sliding_window": WINDOW},
    "phi4-mini": _GATED
    | {
        "family": "phi3",
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "original_max_position_embeddings": 128,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.5, 2.0],
            "long_factor": [1.0, 2.0, 4.0, 8.0, 12.0, 16.0],
        },
    },
    "smollm3": _GATED | {"num_hidden_layers": 4},
    "granite": _GATED
    | {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 1.5},
    "olmo2": _GATED,
    "olmo3": _GATED
    | {
        "sliding_window": WINDOW,
        "layer_types": [_SLIDING, _FULL],
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            _FULL: _YARN | {"rope_theta": 500.0},
        },
    },
    "ministral3": _GATED
    | {"head_dim": 16, "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    "gemma4-e2b": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4-26b": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL],
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 96,
    },
    "gemma4-12b": {name: value for name, value in _GEMMA4.items() if "per_layer" not in name}
    | {
        "family": "gemma4_unified_text",
        "layer_types": [_SLIDING, _FULL],
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    },
}


def dense_checkpoint(name, **changes):
    """A checkpoint of one of `DENSE_FAMILIES`. It is shared, so copy it before altering it."""
    folder = tiny_checkpoint(**{"family": name} | DENSE_FAMILIES[name] | changes)
    return _with_gemma4_factors(folder) if name.startswith("gemma4") else folder


def multimodal(folder, target, model_type, prefix, head="lm_head.", **settings):
    """Copy a checkpoint into the layout of a published one that also has a vision tower."""
    shutil.copytree(folder, target)
    text = json.loads((folder / "config.json").read_text())
    quantization = {name: text.pop(name) for name in ["quantization_config"] if name in text}
    config = {"model_type": model_type, "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}
    (target / "config.json").write_text(json.dumps(config | quantization | settings))
    tensors = {
        prefix + name.removeprefix("model.") if name.startswith("model.") else head + "weight": tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | {"vision_tower.patch_conv.weight": torch.ones(4, 3, 2, 2)}, target / "model.safetensors")
    return target


@cache
def _with_gemma4_factors(folder):
    """The layer scalars are buffers, which stay at one. Gemma 4's norms add nothing, and it does not scale scores."""
    tensors, random = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 1.2, generator=random)
        elif tensor.ndim == 1:
            tensor += 0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
