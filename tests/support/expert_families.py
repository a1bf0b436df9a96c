"""Tiny checkpoints of the mixtures that score their experts, of LFM3, and of two families that can see."""

import json
import shutil
from functools import cache

from tests.support.checkpoints import WINDOW, _new_folder, tiny_checkpoint

_DENSE = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
_EXPERTS = _DENSE | {"num_experts_per_tok": 2}
_CONV, _FULL, _SLIDING = "conv", "full_attention", "sliding_attention"
SETTINGS = {
    "glm4_moe": _EXPERTS
    | {"n_routed_experts": 6, "moe_intermediate_size": 96, "n_group": 3, "topk_group": 2}
    | {"routed_scaling_factor": 2.5, "use_qk_norm": True, "attention_bias": True},
    "minimax_m2": _EXPERTS | {"num_local_experts": 6, "partial_rotary_factor": 0.5},
    "lfm2_moe": _EXPERTS
    | {"num_experts": 6, "moe_intermediate_size": 96, "num_dense_layers": 1, "routed_scaling_factor": 1.5}
    | {"num_hidden_layers": 3, "layer_types": [_CONV, _FULL, _CONV]},
    "lfm3": _DENSE | {"num_hidden_layers": 4, "layer_types": [_CONV, _SLIDING, _CONV, _FULL], "sliding_window": WINDOW},
}
_SCORE_BIASES = ("e_score_correction_bias", "expert_bias")


@cache
def published_checkpoint(family, **changes):
    """It has the published names, unless `fused_experts`. The biases of its scores are not zero, as new ones are."""
    import torch

    folder, tensors = _copy(tiny_checkpoint(family, **SETTINGS[family] | changes))
    generator = torch.Generator().manual_seed(0)
    for name in sorted(name for name in tensors if name.endswith(_SCORE_BIASES)):
        tensors[name] = 0.2 * torch.randn(tensors[name].shape, generator=generator)
    if family == "glm4_moe":  # One more layer predicts further tokens.
        tensors |= {name.replace(".1.", ".2.", 1): tensors[name].clone() for name in tensors if "layers.1." in name}
    return _save(folder, tensors)


@cache
def seeing_checkpoint(family, transposed=True):
    """Its text model lies under the published prefix. Transformers makes up the vision tower, which no text reaches."""
    is_qwen, has_experts = family.startswith("qwen3_vl"), family == "qwen3_vl_moe"
    if has_experts:
        source = tiny_checkpoint("qwen3_moe", head_dim=16, fused_experts=True)
    else:
        source = tiny_checkpoint("qwen3" if is_qwen else "llama")
    folder, tensors = _copy(source)
    text = json.loads((folder / "config.json").read_text())
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if is_qwen:
        text["model_type"], pairs = f"{family}_text", text["head_dim"] // 2
        text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
        vision["deepstack_visual_indexes"] = [0]
    settings = {"model_type": family, "text_config": text, "vision_config": vision, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(settings | {"pad_token_id": 0}))
    prefix = "model.language_model." if is_qwen else "model.text_model."
    tensors = {name.replace("model.", prefix): each for name, each in tensors.items()}
    if transposed:
        tensors |= {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
    return _save(folder, tensors)


def _copy(source):
    from safetensors.torch import load_file

    folder = shutil.copytree(source, _new_folder("published"), dirs_exist_ok=True)
    return folder, load_file(source / "model.safetensors")


def _save(folder, tensors):
    from safetensors.torch import save_file

    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
