"""Read a GGUF file as if it were a Llama's. Where it states nothing, the values are those that llama.cpp assumes."""

from collections.abc import Collection, Iterable
from reprlib import repr as short_repr
from typing import Any

from llm_engine.checkpoint.gguf.draft import FULL, KV_HEADS, MLP_SIZE, SLIDING, Draft, Weight, parameter
from llm_engine.checkpoint.gguf.metadata import Count, Metadata, Positive, Size
from llm_engine.checkpoint.gguf.model import ROPE_DIVISORS

ROTARY_DIM = "rope.dimension_count"
ATTENTION_FACTOR = "rope.scaling.attn_factor"
YARN_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_HEADS = "attention.head_count"
_RMS_EPS, _EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_YARN_SETTINGS = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


def read_as_llama(model_type: str, hparams: Metadata, vocab_size: int, tensors: Collection[str]) -> Draft:
    """Return the draft that an architecture's departures start from."""
    blocks = hparams.get("block_count", Count)
    if blocks > len(tensors):
        raise hparams.damaged(f"it claims {blocks:,} layers, but has {len(tensors):,} tensors")
    layers = blocks - hparams.integer("nextn_predict_layers", 0, blocks - 1, default=0)
    draft = Draft(hparams, tensors, [[] for _ in range(layers)])
    draft.ignored += [f"blk.{index}." for index in range(layers, blocks)]  # These predict further tokens.

    hidden = hparams.get("embedding_length", Count)
    heads = _largest(draft, _HEADS, Count)
    kv_heads = _largest(draft, KV_HEADS, Size, heads)
    head_dim = hparams.get("attention.key_length", Count, hidden // heads)
    if not kv_heads:
        raise hparams.unsupported("no layer with attention", "use a model with some")
    if heads % kv_heads or head_dim % 2 or not head_dim:
        raise hparams.damaged(f"it claims {heads:,} attention heads of size {head_dim:,} and {kv_heads:,} KV heads")
    has_experts = bool(hparams.get("expert_count", int, 0))
    mlp_size = _largest(draft, MLP_SIZE, Size, 0)
    draft.settings = {
        "model_type": model_type,
        "vocab_size": vocab_size,
        "hidden_size": hidden,
        "intermediate_size": mlp_size or hparams.get(f"expert_{MLP_SIZE}" if has_experts else MLP_SIZE, Count),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": hparams.get("context_length", Count),
        "rms_norm_eps": hparams.get(_EPS if hparams.has(_EPS) and not hparams.has(_RMS_EPS) else _RMS_EPS, Positive),
        "rope_parameters": _rope_parameters(hparams.under("rope")),
        "tie_word_embeddings": "output.weight" not in tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    _add_weights(draft)

    if has_experts:
        draft.unfollowed["expert_count"] = f"a mixture of experts in the architecture {hparams.prefix.rstrip('.')}"
    if hparams.get(ROTARY_DIM, Count, head_dim) != head_dim:
        draft.unfollowed[ROTARY_DIM] = f"a {ROTARY_DIM} other than its head size of {head_dim:,}"
    for key, neutral in {ATTENTION_FACTOR: 1.0, YARN_MULTIPLIER: 0.0}.items():
        if hparams.get(key, float, neutral) != neutral:
            draft.unfollowed[key] = "a rotary scaling with an attention factor of its own"
    return draft


def attention_weights(hidden: int, heads: int, kv_heads: int, head_dim: int) -> list[Weight]:
    return [
        Weight("attn_q", "self_attn.q_proj", (heads * head_dim, hidden)),
        Weight("attn_k", "self_attn.k_proj", (kv_heads * head_dim, hidden)),
        Weight("attn_v", "self_attn.v_proj", (kv_heads * head_dim, hidden)),
        Weight("attn_output", "self_attn.o_proj", (hidden, heads * head_dim)),
    ]


def mlp_weights(module: str, hidden: int, size: int, ending: str = "", experts: int = 0) -> list[Weight]:
    """Return the matrices of a gated MLP, whose stored names have this ending."""
    shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
    return [Weight(f"ffn_{n}{ending}", f"{module}.{n}_proj", shape, stacked=experts) for n, shape in shapes.items()]


def read_window(hparams: Metadata) -> int:
    """Return the size of the sliding window, or 0 if there is none."""
    return hparams.integer("attention.sliding_window", 0, default=0)


def layer_types(is_sliding: Iterable[bool]) -> list[str]:
    return [SLIDING if sliding else FULL for sliding in is_sliding]


def unscaled_rope(hparams: Metadata, key: str) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": hparams.get(key, Positive, 10000.0)}


def _largest(draft: Draft, key: str, kind: Any, *default: int) -> int:
    """Return a size that is the same in all of a Llama's layers."""
    sizes = draft.for_each_layer(key, kind, *default)
    if len(set(sizes)) > 1:
        draft.unfollowed[key] = f"layers that differ in their {key}"
    return max(sizes)


def _add_weights(draft: Draft) -> None:
    settings, hidden = draft.settings, draft.hidden_size
    heads = settings["num_attention_heads"], settings["num_key_value_heads"]
    draft.add([Weight("attn_norm", "input_layernorm", (hidden,))])
    draft.add(attention_weights(hidden, *heads, settings["head_dim"]))
    draft.add([Weight("ffn_norm", "post_attention_layernorm", (hidden,))])
    draft.add(mlp_weights("mlp", hidden, settings["intermediate_size"]))
    draft.outer.append(Weight("token_embd", "embed_tokens", (settings["vocab_size"], hidden)))
    draft.outer.append(Weight("output_norm", "norm", (hidden,)))
    if not settings["tie_word_embeddings"]:
        draft.outer.append(Weight("output", "lm_head", (settings["vocab_size"], hidden)))
    if "rope_freqs.weight" in draft.tensors:
        draft.outer.append(parameter("rope_freqs.weight", ROPE_DIVISORS, settings["head_dim"] // 2))


def _rope_parameters(rope: Metadata) -> dict[str, Any]:
    parameters = unscaled_rope(rope, "freq_base")
    scaling = rope.under("scaling")
    kind = scaling.get("type", str, "linear")
    factor = scaling.get("factor", Positive, None) or rope.get("scale_linear", Positive, 1.0)
    if kind not in ("none", "linear", "yarn"):
        raise rope.unsupported(f"the rotary scaling {short_repr(kind)}")
    if kind == "none" or factor == 1:
        return parameters
    parameters |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        parameters["original_max_position_embeddings"] = scaling.get("original_context_length", Count)
        for key, name in _YARN_SETTINGS.items():
            if value := scaling.get(key, Positive, None):
                parameters[name] = value
        if scaling.has("yarn_truncate"):
            parameters["truncate"] = scaling.get("yarn_truncate", bool)
    return parameters
