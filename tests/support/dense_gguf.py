"""This writes the checkpoints of `dense_families` as GGUF files, in the way of llama.cpp's converter."""

import json
import math

import gguf
import numpy as np
from safetensors.numpy import load_file

from tests.support.gguf_files import tokenizer_metadata, write_file

_ARCHITECTURES = {"olmo3": "olmo2", "ministral3": "mistral3", "gemma4_text": "gemma4", "gemma4_unified_text": "gemma4"}
_INTERLEAVED = ("smollm3", "granite", "mistral3")
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_YARN = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}


def write_dense_gguf(folder, path, types="F32", **replaced):
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    stated = {key: config.get(name) for key, name in _SETTINGS.items()} | {"rope.freq_base": rope["rope_theta"]}
    stated |= {key: float(config[name]) for key, name in _GRANITE.items() if name in config}
    tensors = _tensors(folder, config, architecture)
    if rope["rope_type"] == "yarn":
        stated |= {key: rope.get(name) for key, name in _YARN.items()}
    if architecture in ("olmo2", "gemma4") and "layer_types" in config:
        stated["attention.sliding_window_pattern"] = [each == "sliding_attention" for each in config["layer_types"]]
    if rope["rope_type"] == "longrope":
        original = config["original_max_position_embeddings"]
        stated["rope.scaling.original_context_length"] = original
        stated["rope.scaling.attn_factor"] = math.log(config["max_position_embeddings"], original) ** 0.5
        stated["rope.dimension_count"] = 2 * len(rope["long_factor"])
        tensors |= {f"rope_factors_{n}.weight": np.float32(rope[f"{n}_factor"]) for n in ("long", "short")}
    if architecture == "gemma4":
        stated |= _gemma4_settings(config)
        wide = stated["attention.key_length"]
        tensors["rope_freqs.weight"] = np.float32([1.0] * (wide // 8) + [1e30] * (3 * wide // 8))
    values = {f"{architecture}.{key}": value for key, value in (stated | replaced).items()}
    return write_file(path, architecture, values | tokenizer_metadata(folder), tensors, types)


def _gemma4_settings(config):
    full = next(iter(config["per_layer_config"].values()))
    own_kv = config["num_hidden_layers"] - config["num_kv_shared_layers"]
    stated = {"attention.key_length": full["head_dim"], "attention.key_length_swa": config["head_dim"]}
    if config["use_double_wide_mlp"]:
        doubled = [layer >= own_kv for layer in range(config["num_hidden_layers"])]
        stated["feed_forward_length"] = [config["intermediate_size"] << each for each in doubled]
    if "num_key_value_heads" in full:
        heads = {"full_attention": full["num_key_value_heads"], "sliding_attention": config["num_key_value_heads"]}
        stated["attention.head_count_kv"] = [heads[each] for each in config["layer_types"]]
    return stated


def _tensors(folder, config, architecture):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    scales = {"scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}
    tensors = {}
    for name, weight in sorted(load_file(folder / "model.safetensors").items()):
        words = name.split(".")
        if architecture in _INTERLEAVED and (count := heads.get(words[-2])):
            weight = weight.reshape(count, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
        if words[-1] in scales:
            tensors[f"blk.{words[2]}.{scales[words[-1]]}"] = weight
        else:
            tensors[names.get_name(name.removesuffix(".weight")) + ".weight"] = weight
    return tensors
