"""The families with experts, each read as a dense model whose MLPs the experts then replace."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from llm_engine.checkpoint.gguf.architectures import Weight
from llm_engine.checkpoint.gguf.metadata import Count, Metadata
from llm_engine.checkpoint.gguf.model import StoredTensor
from llm_engine.checkpoint.safetensors.fused_experts import MAX_EXPERTS

_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj\.(?:weight|bias))")
_NOT_RENORMALIZED = ("qwen2_moe", "olmoe")  # No file states this, and llama.cpp goes by the architecture too.


def with_expert_settings(hparams: Metadata, settings: dict[str, Any], tensors: Collection[str]) -> dict[str, Any]:
    """Add the settings of the experts. Older files give only the size that a dense MLP would have."""
    num_experts = hparams.integer("expert_count", 1, MAX_EXPERTS)
    top_k = hparams.integer("expert_used_count", 1, num_experts)
    dense = settings["intermediate_size"]
    model_type = "mixtral" if settings["model_type"] in ("llama", "mistral") else settings["model_type"]
    default_size = dense // top_k if "qwen" in model_type else dense
    settings = settings | {
        "model_type": model_type,
        "num_experts": num_experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": hparams.get("expert_feed_forward_length", Count, default_size),
        "norm_topk_prob": model_type not in _NOT_RENORMALIZED,
    }
    if "blk.0.ffn_up_shexp.weight" in tensors:
        settings["shared_expert_intermediate_size"] = hparams.get("expert_shared_feed_forward_length", Count, dense)
    if model_type == "gpt_oss":
        settings["sliding_window"] = hparams.get("attention.sliding_window", Count)
        settings["rope_parameters"] = settings["rope_parameters"] | {"truncate": False}
    return settings


def with_expert_weights(weights: Iterable[Weight], settings: dict[str, Any]) -> Iterator[Weight]:
    """Replace each matrix of an MLP by the stack of its experts' matrices, and add what else the family has."""
    hidden, model_type = settings["hidden_size"], settings["model_type"]
    num_experts, shared_size = settings["num_experts"], settings.get("shared_expert_intermediate_size")
    for weight in weights:
        block, _, stored = weight.stored_name.rpartition(".")
        layer = block.replace("blk", "layers")
        if stored in ("ffn_gate", "ffn_up", "ffn_down"):
            projection = weight.name.rpartition(".")[2]
            shape = _mlp_shape(stored, settings["moe_intermediate_size"], hidden)
            yield Weight(f"{block}.{stored}_exps", f"{layer}.mlp.experts.{projection}", (num_experts, *shape))
            if shared_size:
                name = f"{layer}.mlp.shared_expert.{projection}"
                yield Weight(f"{block}.{stored}_shexp", name, _mlp_shape(stored, shared_size, hidden))
        elif stored == "ffn_norm" and model_type == "gpt_oss":
            yield weight._replace(stored_name=f"{block}.post_attention_norm")
            heads = settings["num_attention_heads"]
            yield Weight(f"{block}.attn_sinks.weight", f"{layer}.self_attn.sinks", (heads,), suffix="")
        else:
            yield weight
        if stored == "ffn_down":
            router = "router" if model_type == "gpt_oss" else "gate"
            yield Weight(f"{block}.ffn_gate_inp", f"{layer}.mlp.{router}", (num_experts, hidden))
            if shared_size:
                yield Weight(f"{block}.ffn_gate_inp_shexp", f"{layer}.mlp.shared_expert_gate", (1, hidden))
        if stored in ("attn_q", "attn_k") and model_type == "olmoe":
            yield Weight(f"{block}.{stored}_norm", weight.name.replace("_proj", "_norm"), weight.shape[:1])


def split_stacks(tensors: dict[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Yield the tensors by their names, with one for each expert in place of a stack."""
    for name, stored in tensors.items():
        if not (stack := _STACKED.fullmatch(name)):
            yield name, stored
            continue
        # In a stack of gates and ups together, each expert's gate comes before its up.
        kinds = ["gate_proj.weight", "up_proj.weight"] if stack[2] == "gate_up_proj.weight" else [stack[2]]
        num_experts, rows, *columns = stored.shape
        size_bytes = (stored.end - stored.start) // (num_experts * len(kinds))
        for index, start in enumerate(range(stored.start, stored.end, size_bytes)):
            piece = replace(stored, shape=(rows // len(kinds), *columns), start=start, end=start + size_bytes)
            expert, kind = divmod(index, len(kinds))
            yield f"{stack[1]}.{expert}.{kinds[kind]}", piece


def _mlp_shape(stored_name: str, intermediate: int, hidden: int) -> tuple[int, int]:
    return (hidden, intermediate) if stored_name == "ffn_down" else (intermediate, hidden)
