"""A GGUF file with experts is read as a dense model, and this module then puts the experts in place of its MLPs."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from llm_engine.checkpoint.gguf.architectures import Count, Weight
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.records import StoredTensor
from llm_engine.checkpoint.safetensors.fused_experts import MAX_EXPERTS

_STACKED = re.compile(r"(.*\.experts)\.(\w+_proj\.(?:weight|bias))")
_NOT_RENORMALIZED = ("qwen2_moe", "olmoe")  # No file states this, and llama.cpp goes by the architecture too.


def with_expert_settings(stated: Metadata, settings: dict[str, Any], tensors: Collection[str]) -> dict[str, Any]:
    """Add the settings of the experts. Older files give only the size that a dense MLP would have."""
    count = stated.get("expert_count", Annotated[int, Meta(ge=1, le=MAX_EXPERTS)])
    top_k, dense = stated.get("expert_used_count", Annotated[int, Meta(ge=1, le=count)]), settings["intermediate_size"]
    model_type = "mixtral" if settings["model_type"] in ("llama", "mistral") else settings["model_type"]
    size = stated.get("expert_feed_forward_length", Count, dense // top_k if "qwen" in model_type else dense)
    own = {
        "model_type": model_type,
        "num_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": size,
        "norm_topk_prob": model_type not in _NOT_RENORMALIZED,
    }
    if "blk.0.ffn_up_shexp.weight" in tensors:
        own["shared_expert_intermediate_size"] = stated.get("expert_shared_feed_forward_length", Count, dense)
    if model_type == "gpt_oss":
        own["sliding_window"] = stated.get("attention.sliding_window", Count)
        own["rope_parameters"] = settings["rope_parameters"] | {"truncate": False}
    return settings | own


def with_expert_weights(weights: Iterable[Weight], settings: dict[str, Any]) -> Iterator[Weight]:
    """Replace each matrix of an MLP by the stack of its experts' matrices, and add what else the family has."""
    hidden, model_type = settings["hidden_size"], settings["model_type"]
    count, shared = settings["num_experts"], settings.get("shared_expert_intermediate_size")
    for weight in weights:
        block, _, stored = weight.stored_name.rpartition(".")
        layer, projection = f"layers.{block.removeprefix('blk.')}", weight.name.rpartition(".")[2]
        if stored in ("ffn_gate", "ffn_up", "ffn_down"):
            order = -1 if stored == "ffn_down" else 1
            shape = (settings["moe_intermediate_size"], hidden)[::order]
            yield Weight(f"{block}.{stored}_exps", f"{layer}.mlp.experts.{projection}", (count, *shape))
            if shared:
                name = f"{layer}.mlp.shared_expert.{projection}"
                yield Weight(f"{block}.{stored}_shexp", name, (shared, hidden)[::order])
        elif stored == "ffn_norm" and model_type == "gpt_oss":
            yield weight._replace(stored_name=f"{block}.post_attention_norm")
            heads = settings["num_attention_heads"]
            yield Weight(f"{block}.attn_sinks.weight", f"{layer}.self_attn.sinks", (heads,), suffix="")
        else:
            yield weight
        if stored == "ffn_down":
            router = "router" if model_type == "gpt_oss" else "gate"
            yield Weight(f"{block}.ffn_gate_inp", f"{layer}.mlp.{router}", (count, hidden))
            if shared:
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
        count, rows, *columns = stored.shape
        size_bytes = (stored.end - stored.start) // (count * len(kinds))
        for place, start in enumerate(range(stored.start, stored.end, size_bytes)):
            own = replace(stored, shape=(rows // len(kinds), *columns), start=start, end=start + size_bytes)
            yield f"{stack[1]}.{place // len(kinds)}.{kinds[place % len(kinds)]}", own
