"""Write a SmolLM2 checkpoint as a bf16 GGUF file, so that llama.cpp runs the same weights."""

import json
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.yardstick.model import Model


def write_gguf(model: Model, target: Path) -> None:
    config = json.loads((model.folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling") or "rope_theta" not in config:
        raise RuntimeError(f"only checkpoints like SmolLM2's can be written as GGUF, and {model.name} is not one")
    out = gguf.GGUFWriter(target, "llama")
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(model.hidden_size)
    out.add_block_count(model.layers)
    out.add_feed_forward_length(model.intermediate_size)
    out.add_head_count(model.heads)
    out.add_head_count_kv(model.kv_heads)
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    _add_tokenizer(out, model.folder)
    _add_weights(out, model)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_tokenizer(out: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    out.add_add_bos_token(False)
    out.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def _add_weights(out: gguf.GGUFWriter, model: Model) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.layers)
    for name, weight in load_file(model.folder / "model.safetensors").items():
        if name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp rotates neighbouring pairs, where Transformers rotates the two halves of a head.
            weight = weight.view(-1, 2, model.head_dim // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        name = names[name.removesuffix(".weight")] + ".weight"
        if weight.dim() == 1:
            out.add_tensor(name, weight.float().numpy())
        else:
            out.add_tensor(name, weight.bfloat16().view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
