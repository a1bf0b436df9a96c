"""Tiny checkpoints of the Granites with experts or Mamba-2 layers, and of Nemotron-H, as they are published."""

import json
import math
import shutil
from functools import cache

from tests.support.checkpoints import _new_folder, tiny_checkpoint

_GRANITE = {
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_HYBRID = _GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "shared_intermediate_size": 96,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 4,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
_NEMOTRON = {
    "hybrid_override_pattern": "M-M*-",
    "num_hidden_layers": 5,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 96,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "n_groups": 4,
    "ssm_state_size": 16,
    "chunk_size": 16,
}
_NEMOTRON_EXPERTS = {
    "hybrid_override_pattern": "MEM*E",
    "n_routed_experts": 6,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 1.5,
}
MAMBA_FAMILIES = {  # Granite has one group for all its KV heads, and Nemotron-H several for each.
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "granite_hybrid": ("granitemoehybrid", _HYBRID),
    "granite_hybrid_moe": ("granitemoehybrid", _HYBRID | _EXPERTS),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "nemotron_h_moe": ("nemotron_h", _NEMOTRON | _NEMOTRON_EXPERTS),
}


def mamba_checkpoint(name, dtype="float32", **changes):
    """`name` is one of `MAMBA_FAMILIES`, and `changes` are as `tiny_checkpoint` takes them."""
    family, settings = MAMBA_FAMILIES[name]
    return _as_published(tiny_checkpoint(family, dtype, **settings | changes))


@cache
def _as_published(source):
    """Transformers now saves the layers' types under new names, and infinity as an object."""
    import torch
    from safetensors.torch import load_file, save_file

    folder = _new_folder("mamba")
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith("A_log"):  # Heads remember for hundreds of tokens, for a few, or not at all.
            tensors[name] = tensor + torch.linspace(-6, 3, len(tensor), dtype=tensor.dtype)
        elif name.endswith("e_score_correction_bias"):
            tensors[name] = torch.linspace(-0.2, 0.2, len(tensor), dtype=tensor.dtype)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config = json.loads((folder / "config.json").read_text())
    if limits := config.get("time_step_limit"):
        config["time_step_limit"] = [math.inf if isinstance(limit, dict) else limit for limit in limits]
    if types := config.pop("layers_block_type", None):
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        config |= {"hybrid_override_pattern": "".join(map(letters.get, types)), "num_hidden_layers": len(types)}
    elif types := config.get("layer_types"):
        config["layer_types"] = ["mamba" if each == "linear_attention" else "attention" for each in types]
    (folder / "config.json").write_text(json.dumps(config))
    return folder
