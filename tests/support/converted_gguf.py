"""This writes hybrid models, scored mixtures and latent attention as GGUF files, in the way of llama.cpp's converter.

The gguf package gives the tensors' names.
"""

import json
import re
import shutil
from functools import cache

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import _new_folder
from tests.support.gguf_files import tokenizer_metadata, write_file

_ARCHITECTURES = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "glm4_moe_lite"), "deepseek2"),
    "granitemoehybrid": "granitehybrid",
    "granitemoeshared": "granitemoe",
    "glm4_moe": "glm4moe",
    "minimax_m2": "minimax-m2",
    "lfm2_moe": "lfm2moe",
    "qwen3_next": "qwen3next",
}
_SETTINGS = {  # Each takes the first of these that the config has.
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": (
        "shared_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size"
    ),
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "mamba_d_conv conv_kernel linear_conv_kernel_dim",
    "ssm.state_size": "mamba_d_state ssm_state_size linear_key_head_dim",
    "ssm.group_count": "mamba_n_groups n_groups linear_num_key_heads",
    "ssm.time_step_rank": "mamba_n_heads mamba_num_heads linear_num_value_heads",
}
_ROPE = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_RESPELLED = {  # before a name is looked up
    r"\.dt_bias$": ".dt_proj.bias",
    r"mixer\.dt_proj": "mixer.dt",
    r"correction_bias$": "correction.bias",
    r"expert_bias$": "expert_bias.bias",
    r"\.\w+\.experts\.w1": ".mlp.experts.gate_proj",
    r"\.\w+\.experts\.(w3|up_proj)": ".mlp.experts.up_proj",
    r"\.\w+\.experts\.(w2|down_proj)": ".mlp.experts.down_proj",
}
_LFM3_NAMES = {  # The package's release is older than this family.
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.gate_proj": "attn_gate",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
}
_FP4_VALUES = np.float32([-6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6])


def convert(folder):
    """Return the architecture of a checkpoint with the published names, its settings and its tensors."""
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    if "E" in config.get("hybrid_override_pattern", ""):
        architecture = "nemotron_h_moe"
    elif architecture == "granitehybrid" and "mamba" not in config["layer_types"]:
        architecture = "granitemoe" if config["num_local_experts"] else "granite"
    weights = _stacked(load_file(folder / "model.safetensors"))
    tensors = {}
    for name, weight in weights.items():
        for part_name, part in _rearranged(name, weight, config):
            tensors[_stored_name(part_name, architecture)] = np.ascontiguousarray(part)
    if architecture == "lfm3":
        pairs = config["head_dim"] // 2
        rotated = int(pairs * config["rope_parameters"]["full_attention"]["partial_rotary_factor"])
        tensors["rope_freqs.weight"] = np.float32([1.0] * rotated + [1e30] * (pairs - rotated))
    return architecture, _settings(config, architecture, tensors), tensors


def write_converted(folder, path, types="F32", edit=None, architecture=None, **replaced):
    """`edit(settings, tensors)` may change both in place. `replaced` are settings too, and a None removes one."""
    usual_architecture, settings, tensors = convert(folder)
    architecture = architecture or usual_architecture
    if edit:
        edit(settings, tensors)
    values = {f"{architecture}.{key}": value for key, value in (settings | replaced).items()}
    return write_file(path, architecture, values | tokenizer_metadata(folder), tensors, types)


def with_exact_values(folder, target):
    """Copy a checkpoint, rounded so that MXFP4 holds every block of its matrices exactly, along any axis."""
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if weight.ndim > 1:
            step = np.float32(2 ** np.round(np.log2(np.abs(weight).mean() / 2)))
            weights[name] = step * _FP4_VALUES[np.abs(weight[..., None] / step - _FP4_VALUES).argmin(-1)]
    save_file(weights, shutil.copytree(folder, target) / "model.safetensors", {"format": "pt"})
    return target


@cache
def with_score_biases(folder):
    """Copy a checkpoint, with biases for its experts' scores. Those of a new model are zero."""
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("e_score_correction_bias")]:
        weights[name] = np.linspace(-0.2, 0.2, len(weights[name]), dtype=np.float32)
    target = shutil.copytree(folder, _new_folder("biased"), dirs_exist_ok=True)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


def _settings(config, architecture, tensors):
    stated = {key: next((config[n] for n in names.split() if n in config), None) for key, names in _SETTINGS.items()}
    ropes = config.get("rope_parameters") or {}
    rope = ropes.get("full_attention", ropes)
    stated |= {key: rope.get(name) for key, name in _ROPE.items()}
    if rope.get("rope_type") == "yarn":
        stated |= {"rope.scaling.type": "yarn", "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"]}
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    stated["rope.dimension_count"] = int(head_dim * ropes.get("partial_rotary_factor", 1))
    layers = range(config["num_hidden_layers"])
    blocks = 1 + max(int(name.split(".")[1]) for name in tensors if name.startswith("blk."))
    stated |= {"block_count": blocks, "nextn_predict_layers": blocks - len(layers)}
    if architecture.startswith(("granite", "nemotron", "lfm")) and config["model_type"] != "granitemoe":
        has_attention = [f"blk.{index}.attn_q.weight" in tensors for index in layers]
        stated["attention.head_count_kv"] = [config["num_key_value_heads"] if each else 0 for each in has_attention]
    if "ssm_out" in "".join(tensors):
        stated["ssm.inner_size"] = next(each.shape[1] for name, each in tensors.items() if "ssm_out" in name)
    if architecture in ("granitehybrid", "nemotron_h", "nemotron_h_moe"):
        stated["rope.scaling.finetuned"] = False
        stated["rope.dimension_count"] = config["hidden_size"] // config["num_attention_heads"]
    if pattern := config.get("hybrid_override_pattern"):
        sizes = {"-": config["intermediate_size"], "E": config["moe_intermediate_size"]}
        stated["feed_forward_length"] = [sizes.get(letter, 0) for letter in pattern]
        stated["expert_count"] = config["n_routed_experts"] if "E" in pattern else None
    if architecture == "lfm2":
        stated["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    if architecture == "lfm3":
        stated["attention.sliding_window_pattern"] = [each == "sliding_attention" for each in config["layer_types"]]
        stated["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    if architecture == "qwen3next":
        stated["attention.recurrent_layers"] = [each == "linear_attention" for each in config["layer_types"]]
    if "kv_lora_rank" in config:
        stated |= _latent_settings(config)
    return stated


def _latent_settings(config):
    rank, rotary_dim = config["kv_lora_rank"], config["qk_rope_head_dim"]
    stated = {
        "attention.head_count_kv": 1,
        "attention.key_length": rank + rotary_dim,
        "attention.value_length": rank,
        "attention.key_length_mla": config["qk_nope_head_dim"] + rotary_dim,
        "attention.value_length_mla": config["v_head_dim"],
        "rope.dimension_count": rotary_dim,
        "expert_gating_func": {"deepseek_v2": 1, "deepseek_v3": 2}.get(config["model_type"]),
    }
    if "mlp_layer_types" in config:
        stated["leading_dense_block_count"] = config["mlp_layer_types"].count("dense")
    return stated


def _stacked(weights):
    """Make one tensor of each projection of a layer's experts. There are fewer than ten."""
    stacked = {}
    for name, weight in sorted(weights.items()):
        if apart := re.fullmatch(r"(.*experts)\.\d\.(.*)", name):
            stacked.setdefault(".".join(apart.groups()), []).append(weight)
        else:
            stacked[name] = weight
    return {name: np.asarray(each) for name, each in stacked.items()}


def _rearranged(name, weight, config):
    """Yield the tensors that the converter makes of one, under names that the package knows."""
    family, layer = config["model_type"], re.match(r"(\w+\.layers\.\d+\.)?", name)[0]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}.get(name.split(".")[-2])
    if heads and family.startswith(("granite", "nemotron")):
        yield name, weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
    elif name.endswith(("input_linear.weight", "output_linear.weight")):
        shared = "mlp.shared_experts" if config["num_local_experts"] else "mlp"
        module, kinds = (
            shared if "shared_mlp" in name else "mlp.experts",
            ["gate", "up"] if "input" in name else ["down"],
        )
        for kind, part in zip(kinds, np.split(weight, len(kinds), axis=-2), strict=True):
            yield f"{layer}{module}.{kind}_proj.weight", part
    elif name.endswith("kv_b_proj.weight"):
        by_head = weight.reshape(config["num_attention_heads"], -1, weight.shape[1])
        keys, values = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
        yield name.replace("kv_b", "k_b"), keys.swapaxes(1, 2)
        yield name.replace("kv_b", "v_b"), values
    elif name.endswith("in_proj_qkvz.weight"):
        by_head, dim = (
            weight.reshape(config["linear_num_key_heads"], -1, weight.shape[1]),
            config["linear_key_head_dim"],
        )
        queries, keys, rest = np.split(by_head, [dim, 2 * dim], axis=1)
        *qkv, gates = (each.reshape(-1, weight.shape[1]) for each in (queries, keys, *np.split(rest, 2, axis=1)))
        yield name.replace("qkvz", "qkv"), np.concatenate(qkv)
        yield name.replace("qkvz", "z"), gates
    elif name.endswith(("A_log", ".D")):
        values = -np.exp(weight) if name.endswith("A_log") else weight
        yield name, values if family == "qwen3_next" else values[:, None]
    elif name.endswith(("mamba.norm.weight", "mixer.norm.weight")):
        yield name, weight.reshape(config.get("mamba_n_groups") or config["n_groups"], -1)
    elif name.endswith("norm.weight") and family == "qwen3_next" and "linear_attn" not in name:
        yield name, weight + 1
    elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        yield f"{name}.weight", weight
    elif not name.startswith("mtp."):
        yield name, weight.squeeze(1) if name.endswith(("conv1d.weight", "conv.conv.weight")) else weight


def _stored_name(name, architecture):
    for pattern, spelling in _RESPELLED.items():
        name = re.sub(pattern, spelling, name)
    if ".mlp.experts." in name:
        name = name.replace("backbone.", "model.")
    if architecture == "lfm3":
        if own := re.fullmatch(rf"model\.layers\.(\d+)\.({'|'.join(_LFM3_NAMES)})\.weight", name):
            return f"blk.{own[1]}.{_LFM3_NAMES[own[2]]}.weight"
        if name == "model.embedding_norm.weight":
            return "output_norm.weight"
    known = {title: kind for kind, title in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known.get(architecture, gguf.MODEL_ARCH.LFM2), 8)
    stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
    assert stored_name, name
    return stored_name
