"""This module turns a GGUF file's settings into a Transformers config, and says which tensors must go with it.

Where the file states nothing, the values are those that llama.cpp assumes for the architecture.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from reprlib import repr as short_repr
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.records import Tiling

Count = Annotated[int, Meta(ge=1, le=2**31)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]


@dataclass(frozen=True)
class Architecture:
    """An architecture is GGUF's name for a family of models."""

    model_type: str
    interleaved_rotation: bool = False  # the rows of queries and keys lie so that neighbours rotate together
    qk_norm: bool = False
    experts: bool = False  # Every model of it has them. A `llama` file may have some too.
    window_pattern: int | None = None  # in a Gemma, the last of so many layers has full attention
    layers_of_27b: int | None = None  # Gemma's 27B models scale attention in their own way, which no file states
    recurrent: bool = False  # most layers are gated delta layers, and only part of each head is rotated


ARCHITECTURES = {
    "llama": Architecture("llama", interleaved_rotation=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3", qk_norm=True),
    "mistral3": Architecture("ministral3", interleaved_rotation=True),
    "smollm3": Architecture("smollm3", interleaved_rotation=True),
    "granite": Architecture("granite", interleaved_rotation=True),
    "olmo2": Architecture("olmo2"),
    "phi3": Architecture("phi3"),
    "qwen2moe": Architecture("qwen2_moe", experts=True),
    "qwen3moe": Architecture("qwen3_moe", qk_norm=True, experts=True),
    "olmoe": Architecture("olmoe", experts=True),
    "gpt-oss": Architecture("gpt_oss", experts=True),
    "qwen35": Architecture("qwen3_5_text", qk_norm=True, recurrent=True),
    "qwen35moe": Architecture("qwen3_5_moe_text", qk_norm=True, experts=True, recurrent=True),
    "gemma2": Architecture("gemma2", window_pattern=2, layers_of_27b=46),
    "gemma3": Architecture("gemma3_text", qk_norm=True, window_pattern=6, layers_of_27b=62),
    "gemma4": Architecture("gemma4_text"),
}


class Weight(NamedTuple):
    """The file calls a weight `stored_name`, and Transformers calls it `name`. Both lack the final `suffix`."""

    stored_name: str
    name: str
    shape: tuple[int, ...]
    interleaved: bool = False
    tiling: Tiling | None = None
    suffix: str = ".weight"


def find_architecture(metadata: Metadata) -> tuple[Architecture, Metadata]:
    """Return the file's architecture and its settings, or raise `StartError` if we cannot run it."""
    name = metadata.get("general.architecture", str)
    if metadata.get("general.type", str, "model") == "adapter":
        raise metadata.unsupported("an adapter and no whole model", "merge it into its base model first")
    if name not in ARCHITECTURES:
        remedy = f"use one of {', '.join(ARCHITECTURES)}, or the model's safetensors checkpoint"
        raise metadata.unsupported(f"the architecture {short_repr(name)}", remedy)
    stated = metadata.under(name)
    architecture = ARCHITECTURES[name]
    if stated.get("expert_count", int, 0) and not architecture.experts and name != "gemma4":
        if name != "llama":
            raise metadata.unsupported(f"a mixture of experts in the architecture {name}")
        architecture = replace(architecture, experts=True)
    if not stated.get("attention.causal", bool, True):
        raise metadata.unsupported("attention in both directions", "use a decoder-only model")
    return architecture, stated


def read_settings(
    architecture: Architecture, stated: Metadata, vocab_size: int, tensors: Collection[str]
) -> dict[str, Any]:
    """Return what the model's config.json would hold."""
    hidden, heads = stated.get("embedding_length", Count), stated.get("attention.head_count", Count)
    kv_heads = stated.get("attention.head_count_kv", Count, heads)
    head_dim, layers = stated.get("attention.key_length", Count, hidden // heads), stated.get("block_count", Count)
    if layers > len(tensors):
        raise stated.damaged(f"it claims {layers:,} layers, but has {len(tensors):,} tensors")
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise stated.damaged(f"it claims {heads:,} attention heads of size {head_dim:,} and {kv_heads:,} KV heads")
    if stated.get("rope.dimension_count", Count, head_dim) != head_dim and not architecture.recurrent:
        raise stated.unsupported(f"a rope.dimension_count other than its head size of {head_dim:,}")
    only_experts = architecture.experts and not stated.get("feed_forward_length", int, 0)
    settings = {
        "model_type": architecture.model_type,
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "intermediate_size": stated.get("expert_" * only_experts + "feed_forward_length", Count),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": stated.get("context_length", Count),
        "rms_norm_eps": stated.get("attention.layer_norm_rms_epsilon", Positive),
        "rope_parameters": _rope_parameters(stated.under("rope")),
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    window = stated.get("attention.sliding_window", Annotated[int, Meta(ge=0)], 0)
    if architecture.window_pattern:
        return settings | _gemma_settings(architecture, stated, settings, window)
    if window and architecture.model_type == "llama":
        return settings | {"model_type": "mistral", "sliding_window": window}
    return settings


def expected_weights(architecture: Architecture, settings: dict[str, Any]) -> Iterator[Weight]:
    """Yield each weight that a model with this config has."""
    hidden, columns, head_dim = settings["hidden_size"], settings["intermediate_size"], settings["head_dim"]
    queries, keys = settings["num_attention_heads"] * head_dim, settings["num_key_value_heads"] * head_dim
    gemma = architecture.window_pattern is not None
    layer = [
        Weight("attn_norm", "input_layernorm", (hidden,)),
        Weight("attn_q", "self_attn.q_proj", (queries, hidden), architecture.interleaved_rotation),
        Weight("attn_k", "self_attn.k_proj", (keys, hidden), architecture.interleaved_rotation),
        Weight("attn_v", "self_attn.v_proj", (keys, hidden)),
        Weight("attn_output", "self_attn.o_proj", (hidden, queries)),
        Weight("ffn_norm", "pre_feedforward_layernorm" if gemma else "post_attention_layernorm", (hidden,)),
        Weight("ffn_gate", "mlp.gate_proj", (columns, hidden)),
        Weight("ffn_up", "mlp.up_proj", (columns, hidden)),
        Weight("ffn_down", "mlp.down_proj", (hidden, columns)),
    ]
    if architecture.qk_norm:
        layer += [Weight(f"attn_{each}_norm", f"self_attn.{each}_norm", (head_dim,)) for each in "qk"]
    if gemma:
        layer.append(Weight("post_attention_norm", "post_attention_layernorm", (hidden,)))
        layer.append(Weight("post_ffw_norm", "post_feedforward_layernorm", (hidden,)))
    yield Weight("token_embd", "embed_tokens", (settings["vocab_size"], hidden))
    for index in range(settings["num_hidden_layers"]):
        for each in layer:
            yield each._replace(stored_name=f"blk.{index}.{each.stored_name}", name=f"layers.{index}.{each.name}")
    yield Weight("output_norm", "norm", (hidden,))
    if not settings["tie_word_embeddings"]:
        yield Weight("output", "lm_head", (settings["vocab_size"], hidden))


def _rope_parameters(rope: Metadata) -> dict[str, Any]:
    parameters = {"rope_type": "default", "rope_theta": rope.get("freq_base", Positive, 10000.0)}
    kind, scaling = rope.get("scaling.type", str, "linear"), rope.under("scaling")
    factor = scaling.get("factor", Positive, None) or rope.get("scale_linear", Positive, 1.0)
    if kind not in ("none", "linear", "yarn"):
        raise rope.unsupported(f"the rotary scaling {short_repr(kind)}")
    if scaling.get("attn_factor", float, 1.0) != 1 or scaling.get("yarn_log_multiplier", float, 0.0):
        raise rope.unsupported("a rotary scaling with an attention factor of its own")
    if kind == "none" or factor == 1:
        return parameters
    parameters |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        parameters["original_max_position_embeddings"] = scaling.get("original_context_length", Count)
        for key, name in {
            "attn_factor": "attention_factor",
            "beta_fast": "beta_fast",
            "beta_slow": "beta_slow",
        }.items():
            if value := scaling.get(f"yarn_{key}", Positive, None):
                parameters[name] = value
    return parameters


def _gemma_settings(
    architecture: Architecture, stated: Metadata, common: dict[str, Any], window: int
) -> dict[str, Any]:
    layers, second = common["num_hidden_layers"], architecture.model_type == "gemma2"
    window = window or (4096 if second else 0)
    slides = stated.get("attention.sliding_window_pattern", Count | list[bool], architecture.window_pattern)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides != 0 for layer in range(layers)]
    if len(slides) != layers:
        raise stated.damaged(f"its sliding_window_pattern is for {len(slides):,} layers, and it has {layers:,}")
    is_27b = layers == architecture.layers_of_27b
    settings = {
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "sliding_window": window or common["max_position_embeddings"],
        "query_pre_attn_scalar": common["hidden_size"] // common["num_attention_heads"]
        if is_27b
        else common["head_dim"],
        "attn_logit_softcapping": stated.get("attn_logit_softcapping", Positive, 50.0) if second else None,
        "final_logit_softcapping": stated.get("final_logit_softcapping", Positive, 30.0 if second else None),
    }
    if second:
        return settings
    local = {"rope_type": "default", "rope_theta": stated.get("rope.freq_base_swa", Positive, 10000.0)}
    return settings | {"rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local}}
