"""This module describes a GGUF file of Gemma 4, whose layers differ in their heads, their MLPs and their KV."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any

from msgspec import Meta

from llm_engine.checkpoint.gguf.architectures import Count, Positive, Weight
from llm_engine.checkpoint.gguf.dense import Description, ModelFile
from llm_engine.checkpoint.gguf.records import ROPE_DIVISORS
from llm_engine.checkpoint.safetensors.fused_experts import MAX_EXPERTS

_SLIDING, _FULL = "sliding_attention", "full_attention"


def gemma4(file: ModelFile) -> Description:
    """The file stops some channels of the full layers from turning by dividing their frequencies by a huge number."""
    stated, slides = file.stated, file.for_each_layer("attention.sliding_window_pattern", bool)
    kv_heads = dict(zip(slides, file.for_each_layer("attention.head_count_kv", Count), strict=True))
    columns = file.for_each_layer("feed_forward_length", Count)
    shared = stated.get("attention.shared_kv_layers", Annotated[int, Meta(ge=0, lt=len(slides))], 0)
    if slides[-1] or len(set(slides[: len(slides) - shared])) < 2:
        raise stated.unsupported("an order of window and full layers that no Gemma 4 has")
    settings, _ = file.as_llama({"attention.head_count_kv": kv_heads[True], "feed_forward_length": columns[0]})
    local = {"rope_type": "default", "rope_theta": stated.get("rope.freq_base_swa", Positive, 10000.0)}
    settings |= {
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "sliding_window": stated.get("attention.sliding_window", Count),
        "head_dim": stated.get("attention.key_length_swa", Count),
        "global_head_dim": settings["head_dim"],
        "num_global_key_value_heads": kv_heads[False],
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": columns[-1] != columns[0],
        "hidden_size_per_layer_input": stated.get("embedding_length_per_layer_input", Annotated[int, Meta(ge=0)], 0),
        "vocab_size_per_layer_input": file.vocab_size,
        "final_logit_softcapping": stated.get("final_logit_softcapping", Positive, None),
        "rope_parameters": {_FULL: settings["rope_parameters"], _SLIDING: local},
    }
    if experts := stated.get("expert_count", Annotated[int, Meta(ge=0, le=MAX_EXPERTS)], 0):
        settings |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": stated.get("expert_used_count", Annotated[int, Meta(ge=1, le=experts)]),
            "moe_intermediate_size": stated.get("expert_feed_forward_length", Count),
        }
    return settings, _weights(settings, file.tensors)


def _weights(settings: dict[str, Any], tensors: Collection[str]) -> Iterator[Weight]:
    hidden, vocab_size, layers = settings["hidden_size"], settings["vocab_size"], settings["num_hidden_layers"]
    yield Weight("token_embd", "embed_tokens", (vocab_size, hidden))
    yield Weight("output_norm", "norm", (hidden,))
    yield Weight("rope_freqs.weight", ROPE_DIVISORS, (settings["global_head_dim"] // 2,), suffix="")
    if not settings["tie_word_embeddings"]:
        yield Weight("output", "lm_head", (vocab_size, hidden))
    if size := settings["hidden_size_per_layer_input"]:
        yield Weight("per_layer_token_embd", "embed_tokens_per_layer", (vocab_size, layers * size))
        yield Weight("per_layer_model_proj", "per_layer_model_projection", (layers * size, hidden))
        yield Weight("per_layer_proj_norm", "per_layer_projection_norm", (size,))
    for index in range(layers):
        own = {name.removeprefix(f"blk.{index}.").removesuffix(".weight") for name in tensors}
        shares = index >= layers - settings["num_kv_shared_layers"]
        sliding = settings["layer_types"][index] == _SLIDING
        for each in (*_attention(settings, sliding, shares, own), *_feed_forward(settings, shares, own)):
            yield each._replace(stored_name=f"blk.{index}.{each.stored_name}", name=f"layers.{index}.{each.name}")


def _attention(settings: dict[str, Any], sliding: bool, shares: bool, stored: Collection[str]) -> Iterator[Weight]:
    hidden, dim = settings["hidden_size"], settings["head_dim" if sliding else "global_head_dim"]
    keys_as_values = settings["attention_k_eq_v"] and not sliding
    queries = settings["num_attention_heads"] * dim
    keys = settings["num_global_key_value_heads" if keys_as_values else "num_key_value_heads"] * dim
    yield Weight("attn_norm", "input_layernorm", (hidden,))
    yield Weight("attn_q", "self_attn.q_proj", (queries, hidden))
    yield Weight("attn_q_norm", "self_attn.q_norm", (dim,))
    yield Weight("attn_output", "self_attn.o_proj", (hidden, queries))
    yield Weight("post_attention_norm", "post_attention_layernorm", (hidden,))
    kv = [Weight("attn_k", "self_attn.k_proj", (keys, hidden)), Weight("attn_k_norm", "self_attn.k_norm", (dim,))]
    if not keys_as_values:
        kv.append(Weight("attn_v", "self_attn.v_proj", (keys, hidden)))
    yield from (each for each in kv if not shares or each.stored_name in stored)  # A file may have them unused.


def _feed_forward(settings: dict[str, Any], shares: bool, stored: Collection[str]) -> Iterator[Weight]:
    hidden = settings["hidden_size"]
    columns = settings["intermediate_size"] * (2 if shares and settings["use_double_wide_mlp"] else 1)
    yield Weight("ffn_norm", "pre_feedforward_layernorm", (hidden,))
    yield from (Weight(f"ffn_{each}", f"mlp.{each}_proj", (columns, hidden)) for each in ("gate", "up"))
    yield Weight("ffn_down", "mlp.down_proj", (hidden, columns))
    yield Weight("post_ffw_norm", "post_feedforward_layernorm", (hidden,))
    yield Weight("layer_output_scale.weight", "layer_scalar", (1,), suffix="")
    if size := settings["hidden_size_per_layer_input"]:
        yield Weight("inp_gate", "per_layer_input_gate", (size, hidden))
        yield Weight("proj", "per_layer_projection", (hidden, size))
        yield Weight("post_norm", "post_per_layer_input_norm", (hidden,))
    if count := settings.get("num_experts"):
        size = settings["moe_intermediate_size"]
        for name, rows in (
            {"gate_up": 2 * size} if "ffn_gate_up_exps" in stored else {"gate": size, "up": size}
        ).items():
            yield Weight(f"ffn_{name}_exps", f"experts.{name}_proj", (count, rows, hidden))
        yield Weight("ffn_down_exps", "experts.down_proj", (count, hidden, size))
        yield Weight("ffn_down_exps.scale", "router.per_expert_scale", (count,), suffix="")
        yield Weight("ffn_gate_inp", "router.proj", (count, hidden))
        yield Weight("ffn_gate_inp.scale", "router.scale", (hidden,), suffix="")
        yield Weight("pre_ffw_norm_2", "pre_feedforward_layernorm_2", (hidden,))
        yield from (Weight(f"post_ffw_norm_{n}", f"post_feedforward_layernorm_{n}", (hidden,)) for n in (1, 2))
