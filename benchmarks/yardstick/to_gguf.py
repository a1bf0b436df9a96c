"""Write SmolLM2 or a Granite with experts as a bf16 GGUF file, so that llama.cpp runs the same weights."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

from benchmarks.yardstick.model import Model

_PRE_TOKENIZERS = {"llama": "smollm", "granitemoe": "refact"}  # by the model type, which names the architecture too
_STACKED_EXPERTS = {"input_linear": ("ffn_gate_exps", "ffn_up_exps"), "output_linear": ("ffn_down_exps",)}


def write_gguf(model: Model, target: Path) -> None:
    config = json.loads((model.folder / "config.json").read_text())
    architecture = config["model_type"]
    if architecture not in _PRE_TOKENIZERS or config.get("rope_scaling") or "rope_theta" not in config:
        raise RuntimeError(
            f"{model.name} cannot be written as GGUF; use a model like SmolLM2 or Granite 3.1's mixtures"
        )
    out = gguf.GGUFWriter(target, architecture)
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
    if architecture == "granitemoe":
        _add_granite_settings(out, model, config)
    _add_tokenizer(out, model.folder, _PRE_TOKENIZERS[architecture])
    _add_weights(out, model)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def _add_granite_settings(out: gguf.GGUFWriter, model: Model, config: dict[str, Any]) -> None:
    out.add_expert_count(model.experts)
    out.add_expert_used_count(model.active_mlps)
    out.add_attention_scale(config["attention_multiplier"])
    out.add_embedding_scale(config["embedding_multiplier"])
    out.add_residual_scale(config["residual_multiplier"])
    out.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(out: gguf.GGUFWriter, folder: Path, pre_tokenizer: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | special
    tokens = sorted(vocabulary, key=vocabulary.get)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(pre_tokenizer)
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    out.add_add_bos_token(False)
    out.add_chat_template(json.loads((folder / "tokenizer_config.json").read_text())["chat_template"])


def _add_weights(out: gguf.GGUFWriter, model: Model) -> None:
    for name, weight in _weights(model):
        name += ".weight"
        if weight.dim() == 1 or "ffn_gate_inp" in name:  # llama.cpp's converter keeps routers in float32 too.
            out.add_tensor(name, weight.float().numpy())
        else:
            data = weight.bfloat16().contiguous().view(torch.uint8).numpy()
            out.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.BF16)


def _weights(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the weights under llama.cpp's names, and in its order of rows."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.layers)
    for name, weight in load_file(model.folder / "model.safetensors").items():
        path = name.split(".")
        if path[-2] in ("q_proj", "k_proj"):
            # llama.cpp rotates neighbouring pairs, where Transformers rotates the two halves of a head.
            weight = weight.view(-1, 2, model.head_dim // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        if parts := _STACKED_EXPERTS.get(path[-2]):
            yield from zip((f"blk.{path[2]}.{part}" for part in parts), weight.chunk(len(parts), dim=1), strict=True)
        else:
            yield names[name.removesuffix(".weight")], weight
