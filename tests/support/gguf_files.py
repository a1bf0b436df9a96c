"""These functions write a tiny checkpoint as a GGUF file, in the way of llama.cpp's converter."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType
from safetensors.numpy import load_file, save_file

ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "mixtral": "llama", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}
_KEPT = re.compile(r"gate_inp|bias|conv1d|\.conv\.|norm|ssm_[ad]$")  # llama.cpp leaves these in float32
# These are the places of the float16 scales in a block of each type that the gguf package cannot write.
SCALE_BYTES = {
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "IQ4_NL": (0,),
    "IQ4_XS": (0,),
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    "Q1_0": (0,),
    "IQ1_M": (),
    "NVFP4": (),
}


def encode(weight, type_name):
    """Return a matrix as GGUF stores it. A type that the package cannot write gets random codes and small scales."""
    kind = GGMLQuantizationType[type_name]
    if type_name not in SCALE_BYTES:
        return gguf.quantize(weight, kind)
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    random = np.random.default_rng(weight.view(np.uint32).flat[:4])
    blocks = random.integers(0, 256, (weight.size // block, block_bytes), np.uint8)
    for start in SCALE_BYTES[type_name]:
        blocks[:, start : start + 2] = random.uniform(-2e-4, 2e-4, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if type_name == "IQ1_M":
        blocks[:, 55] &= 0x9F  # The highest four bits of its scale lie here.
    if type_name == "NVFP4":
        blocks[:, :4] &= 0x1F
    return blocks.reshape(*weight.shape[:-1], -1)


def write_gguf(folder, path, types="F32", metadata=None, tensors=None, split=False) -> Path:
    """Write a float32 checkpoint, and return the first file. `types` is one type, or several that are used in turn.

    `metadata` and `tensors` are written over the checkpoint's own, and a None removes one.
    """
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    stated = (metadata or {}).get("general.architecture", architecture)
    values = {f"{stated}.{key}": value for key, value in _settings(config).items()}
    values |= tokenizer_metadata(folder) | (metadata or {})
    tensors = _tensors(folder, config, architecture) | (tensors or {})
    return write_file(path, values.pop("general.architecture", architecture), values, tensors, types, split)


def write_file(path, architecture, values, tensors, types, split=False) -> Path:
    """Write these settings and tensors, but for those that are None."""
    out = gguf.GGUFWriter(path, architecture, split_max_tensors=8 * split)
    for key, value in values.items():
        if value is not None:
            out.add_key_value(key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value))
    types = types.split()
    for index, (name, weight) in enumerate(tensors.items()):
        if weight is not None:
            type_name = types[index % len(types)] if weight.ndim > 1 and not _KEPT.search(name) else "F32"
            if weight.shape[-1] % gguf.GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][0]:
                type_name = "BF16"
            out.add_tensor(name, encode(weight, type_name), raw_dtype=GGMLQuantizationType[type_name])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return out.format_shard_names(Path(path))[0]


def write_dequantized(folder, path, target) -> Path:
    """Copy a Qwen checkpoint, with the values that the gguf package reads from the file that was made of it."""
    reader, weights = gguf.GGUFReader(path), load_file(folder / "model.safetensors")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, len(weights))
    values = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    weights = {name: np.array(values[names.get_name(name, try_suffixes=(".weight", ".bias"))]) for name in weights}
    save_file(weights, shutil.copytree(folder, target) / "model.safetensors")
    return target


def tokenizer_metadata(folder, pre="gpt-2"):
    """Return what a GGUF file says of a checkpoint's byte-level tokenizer."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(TokenType.CONTROL if t in special else TokenType.NORMAL) for t in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": vocabulary[settings["bos_token"]],
        "tokenizer.ggml.eos_token_id": vocabulary[settings["eos_token"]],
        "tokenizer.chat_template": settings["chat_template"],
    }


def _settings(config):
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    settings = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config.get("head_dim"),
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.sliding_window": config.get("sliding_window"),
        "attn_logit_softcapping": config.get("attn_logit_softcapping"),
        "final_logit_softcapping": config.get("final_logit_softcapping"),
        "expert_count": config.get("num_experts", config.get("num_local_experts")),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return settings


def _stack_experts(weights):
    """The converter makes one tensor of each projection of a layer's experts."""
    stacked = {}
    for name, weight in sorted(weights.items()):  # There are fewer than ten experts.
        if apart := re.fullmatch(r"(.*experts)\.\d\.(.*)", name):
            stacked.setdefault(".".join(apart.groups()), []).append(weight)
        elif fused := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name):  # gpt-oss
            values, kinds = weight if fused[3] else weight.swapaxes(1, 2), fused[2].split("_")
            for first, kind in enumerate(kinds):
                stacked[f"{fused[1]}.{kind}_proj.{'bias' if fused[3] else 'weight'}"] = values[:, first :: len(kinds)]
        else:
            stacked[name + ".weight" * name.endswith("sinks")] = weight.squeeze()
    return {name: np.ascontiguousarray(each) for name, each in stacked.items()}


def _tensors(folder, config, architecture):
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper().replace("-", "_")], config["num_hidden_layers"]
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {}
    for name, weight in sorted(_stack_experts(load_file(folder / "model.safetensors")).items()):
        if architecture == "llama" and (count := heads.get(name.split(".")[-2])):
            weight = weight.reshape(count, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight + 1
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = weight
    if (rope := config["rope_parameters"]).get("rope_type") == "llama3":
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, config["head_dim"], 2) / config["head_dim"])
        turns, low = rope["original_max_position_embeddings"] / wavelengths, rope["low_freq_factor"]
        kept = np.clip((turns - low) / (rope["high_freq_factor"] - low), 0, 1)
        tensors["rope_freqs.weight"] = (1 / ((1 - kept) / rope["factor"] + kept)).astype(np.float32)
    return tensors
