"""Turn a GGUF file's hyperparameters into a Transformers config, and list the tensors that must go with it.

Where the file states nothing, the values are those that llama.cpp assumes for the architecture.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from reprlib import repr as short_repr
from typing import Any, NamedTuple

from llm_engine.checkpoint.gguf.metadata import Count, Metadata, Positive
from llm_engine.checkpoint.gguf.model import Tiling

SLIDING, FULL = "sliding_attention", "full_attention"
_YARN_SETTINGS = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


@dataclass(frozen=True)
class Architecture:
    """A family of models, as GGUF knows it."""

    model_type: str
    interleaved_rotation: bool = False  # Neighbouring rows of the queries and keys rotate together.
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
    """A tensor that the file calls `stored_name`, and Transformers calls `name`. Both lack the final `suffix`."""

    stored_name: str
    name: str
    shape: tuple[int, ...]
    interleaved: bool = False
    tiling: Tiling | None = None
    suffix: str = ".weight"

    def in_layer(self, index: int) -> "Weight":
        return self._replace(stored_name=f"blk.{index}.{self.stored_name}", name=f"layers.{index}.{self.name}")


def find_architecture(metadata: Metadata) -> tuple[Architecture, Metadata]:
    """Return the file's architecture and its hyperparameters, or raise `StartError` if it cannot be run."""
    name = metadata.get("general.architecture", str)
    if metadata.get("general.type", str, "model") == "adapter":
        raise metadata.unsupported("an adapter and no whole model", "merge it into its base model first")
    if name not in ARCHITECTURES:
        remedy = f"use one of {', '.join(ARCHITECTURES)}, or the model's safetensors checkpoint"
        raise metadata.unsupported(f"the architecture {short_repr(name)}", remedy)
    hparams = metadata.under(name)
    architecture = ARCHITECTURES[name]
    if hparams.get("expert_count", int, 0) and not architecture.experts and name != "gemma4":
        if name != "llama":
            raise metadata.unsupported(f"a mixture of experts in the architecture {name}")
        architecture = replace(architecture, experts=True)
    if not hparams.get("attention.causal", bool, True):
        raise metadata.unsupported("attention in both directions", "use a decoder-only model")
    return architecture, hparams


def read_settings(
    architecture: Architecture, hparams: Metadata, vocab_size: int, tensors: Collection[str]
) -> dict[str, Any]:
    """Return what the model's config.json would hold."""
    hidden = hparams.get("embedding_length", Count)
    heads = hparams.get("attention.head_count", Count)
    kv_heads = hparams.get("attention.head_count_kv", Count, heads)
    head_dim = hparams.get("attention.key_length", Count, hidden // heads)
    layers = hparams.get("block_count", Count)
    if layers > len(tensors):
        raise hparams.damaged(f"it claims {layers:,} layers, but has {len(tensors):,} tensors")
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise hparams.damaged(f"it claims {heads:,} attention heads of size {head_dim:,} and {kv_heads:,} KV heads")
    if hparams.get("rope.dimension_count", Count, head_dim) != head_dim and not architecture.recurrent:
        raise hparams.unsupported(f"a rope.dimension_count other than its head size of {head_dim:,}")
    only_experts = architecture.experts and not hparams.get("feed_forward_length", int, 0)
    mlp_size_key = "expert_feed_forward_length" if only_experts else "feed_forward_length"
    settings = {
        "model_type": architecture.model_type,
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "intermediate_size": hparams.get(mlp_size_key, Count),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": hparams.get("context_length", Count),
        "rms_norm_eps": hparams.get("attention.layer_norm_rms_epsilon", Positive),
        "rope_parameters": _rope_parameters(hparams.under("rope")),
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    if architecture.window_pattern:
        return settings | _gemma_settings(architecture, hparams, settings)
    if (window := read_window(hparams)) and architecture.model_type == "llama":
        return settings | {"model_type": "mistral", "sliding_window": window}
    return settings


def expected_weights(architecture: Architecture, settings: dict[str, Any]) -> Iterator[Weight]:
    """Yield each weight that a model with this config has."""
    hidden, intermediate, head_dim = settings["hidden_size"], settings["intermediate_size"], settings["head_dim"]
    q_size = settings["num_attention_heads"] * head_dim
    kv_size = settings["num_key_value_heads"] * head_dim
    gemma = architecture.window_pattern is not None
    layer = [
        Weight("attn_norm", "input_layernorm", (hidden,)),
        Weight("attn_q", "self_attn.q_proj", (q_size, hidden), architecture.interleaved_rotation),
        Weight("attn_k", "self_attn.k_proj", (kv_size, hidden), architecture.interleaved_rotation),
        Weight("attn_v", "self_attn.v_proj", (kv_size, hidden)),
        Weight("attn_output", "self_attn.o_proj", (hidden, q_size)),
        Weight("ffn_norm", "pre_feedforward_layernorm" if gemma else "post_attention_layernorm", (hidden,)),
        Weight("ffn_gate", "mlp.gate_proj", (intermediate, hidden)),
        Weight("ffn_up", "mlp.up_proj", (intermediate, hidden)),
        Weight("ffn_down", "mlp.down_proj", (hidden, intermediate)),
    ]
    if architecture.qk_norm:
        layer += [Weight(f"attn_{name}", f"self_attn.{name}", (head_dim,)) for name in ("q_norm", "k_norm")]
    if gemma:
        layer.append(Weight("post_attention_norm", "post_attention_layernorm", (hidden,)))
        layer.append(Weight("post_ffw_norm", "post_feedforward_layernorm", (hidden,)))
    yield Weight("token_embd", "embed_tokens", (settings["vocab_size"], hidden))
    for index in range(settings["num_hidden_layers"]):
        yield from (weight.in_layer(index) for weight in layer)
    yield Weight("output_norm", "norm", (hidden,))
    if not settings["tie_word_embeddings"]:
        yield Weight("output", "lm_head", (settings["vocab_size"], hidden))


def read_window(hparams: Metadata) -> int:
    """Return the size of the sliding window, or 0 if there is none."""
    return hparams.integer("attention.sliding_window", 0, default=0)


def layer_types(is_sliding: Iterable[bool]) -> list[str]:
    return [SLIDING if sliding else FULL for sliding in is_sliding]


def unscaled_rope(hparams: Metadata, key: str) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": hparams.get(key, Positive, 10000.0)}


def _rope_parameters(rope: Metadata) -> dict[str, Any]:
    parameters = unscaled_rope(rope, "freq_base")
    scaling = rope.under("scaling")
    kind = scaling.get("type", str, "linear")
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
        for key, name in _YARN_SETTINGS.items():
            if value := scaling.get(key, Positive, None):
                parameters[name] = value
    return parameters


def _gemma_settings(architecture: Architecture, hparams: Metadata, common: dict[str, Any]) -> dict[str, Any]:
    layers = common["num_hidden_layers"]
    is_gemma2 = architecture.model_type == "gemma2"
    window = read_window(hparams) or (4096 if is_gemma2 else 0)
    pattern = hparams.get("attention.sliding_window_pattern", Count | list[bool], architecture.window_pattern)
    is_sliding = [(layer + 1) % pattern != 0 for layer in range(layers)] if isinstance(pattern, int) else pattern
    if len(is_sliding) != layers:
        raise hparams.damaged(f"its sliding_window_pattern is for {len(is_sliding):,} layers, and it has {layers:,}")
    hidden_per_head = common["hidden_size"] // common["num_attention_heads"]
    settings = {
        "layer_types": layer_types(is_sliding) if window else [FULL] * layers,
        "sliding_window": window or common["max_position_embeddings"],
        "query_pre_attn_scalar": hidden_per_head if layers == architecture.layers_of_27b else common["head_dim"],
        "attn_logit_softcapping": hparams.get("attn_logit_softcapping", Positive, 50.0) if is_gemma2 else None,
        "final_logit_softcapping": hparams.get("final_logit_softcapping", Positive, 30.0 if is_gemma2 else None),
    }
    if not is_gemma2:
        sliding_rope = unscaled_rope(hparams, "rope.freq_base_swa")
        settings["rope_parameters"] = {FULL: common["rope_parameters"], SLIDING: sliding_rope}
    return settings
