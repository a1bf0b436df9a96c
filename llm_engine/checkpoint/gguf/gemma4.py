"""Gemma 4, whose layers differ in their heads, their MLPs and their KV."""

from collections.abc import Collection, Iterator
from typing import Any

from llm_engine.checkpoint.gguf.architectures import FULL, SLIDING, Weight, layer_types, unscaled_rope
from llm_engine.checkpoint.gguf.dense import Description, ModelFile
from llm_engine.checkpoint.gguf.metadata import Count, Positive
from llm_engine.checkpoint.gguf.model import ROPE_DIVISORS
from llm_engine.checkpoint.safetensors.fused_experts import MAX_EXPERTS


def gemma4(file: ModelFile) -> Description:
    """Read a Gemma 4. For the channels that a full layer does not rotate, the file has huge frequency divisors."""
    hparams = file.hparams
    is_sliding = file.for_each_layer("attention.sliding_window_pattern", bool)
    kv_heads = dict(zip(is_sliding, file.for_each_layer("attention.head_count_kv", Count), strict=True))
    mlp_sizes = file.for_each_layer("feed_forward_length", Count)
    shared_layers = hparams.integer("attention.shared_kv_layers", 0, len(is_sliding) - 1, default=0)
    if is_sliding[-1] or len(set(is_sliding[: len(is_sliding) - shared_layers])) < 2:
        raise hparams.unsupported("an order of window and full layers that no Gemma 4 has")
    settings, _ = file.as_llama({"attention.head_count_kv": kv_heads[True], "feed_forward_length": mlp_sizes[0]})
    settings |= {
        "layer_types": layer_types(is_sliding),
        "sliding_window": hparams.get("attention.sliding_window", Count),
        "head_dim": hparams.get("attention.key_length_swa", Count),
        "global_head_dim": settings["head_dim"],
        "num_global_key_value_heads": kv_heads[False],
        "attention_k_eq_v": f"blk.{is_sliding.index(False)}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": shared_layers,
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": hparams.integer("embedding_length_per_layer_input", 0, default=0),
        "vocab_size_per_layer_input": file.vocab_size,
        "final_logit_softcapping": hparams.get("final_logit_softcapping", Positive, None),
        "rope_parameters": {FULL: settings["rope_parameters"], SLIDING: unscaled_rope(hparams, "rope.freq_base_swa")},
    }
    if experts := hparams.integer("expert_count", 0, MAX_EXPERTS, default=0):
        settings |= {
            "enable_moe_block": True,
            "num_experts": experts,
            "top_k_experts": hparams.integer("expert_used_count", 1, experts),
            "moe_intermediate_size": hparams.get("expert_feed_forward_length", Count),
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
        stored = {name.removeprefix(f"blk.{index}.").removesuffix(".weight") for name in tensors}
        shares_kv = index >= layers - settings["num_kv_shared_layers"]
        sliding = settings["layer_types"][index] == SLIDING
        for weight in (*_attention(settings, sliding, shares_kv, stored), *_feed_forward(settings, shares_kv, stored)):
            yield weight.in_layer(index)


def _attention(settings: dict[str, Any], sliding: bool, shares_kv: bool, stored: Collection[str]) -> Iterator[Weight]:
    hidden = settings["hidden_size"]
    dim = settings["head_dim" if sliding else "global_head_dim"]
    keys_as_values = settings["attention_k_eq_v"] and not sliding
    q_size = settings["num_attention_heads"] * dim
    kv_size = settings["num_global_key_value_heads" if keys_as_values else "num_key_value_heads"] * dim
    yield Weight("attn_norm", "input_layernorm", (hidden,))
    yield Weight("attn_q", "self_attn.q_proj", (q_size, hidden))
    yield Weight("attn_q_norm", "self_attn.q_norm", (dim,))
    yield Weight("attn_output", "self_attn.o_proj", (hidden, q_size))
    yield Weight("post_attention_norm", "post_attention_layernorm", (hidden,))
    kv = [Weight("attn_k", "self_attn.k_proj", (kv_size, hidden)), Weight("attn_k_norm", "self_attn.k_norm", (dim,))]
    if not keys_as_values:
        kv.append(Weight("attn_v", "self_attn.v_proj", (kv_size, hidden)))
    # A layer that shares another's KV needs none of these, but a file may still have them.
    yield from (weight for weight in kv if not shares_kv or weight.stored_name in stored)


def _feed_forward(settings: dict[str, Any], shares_kv: bool, stored: Collection[str]) -> Iterator[Weight]:
    hidden = settings["hidden_size"]
    mlp_size = settings["intermediate_size"] * (2 if shares_kv and settings["use_double_wide_mlp"] else 1)
    yield Weight("ffn_norm", "pre_feedforward_layernorm", (hidden,))
    yield Weight("ffn_gate", "mlp.gate_proj", (mlp_size, hidden))
    yield Weight("ffn_up", "mlp.up_proj", (mlp_size, hidden))
    yield Weight("ffn_down", "mlp.down_proj", (hidden, mlp_size))
    yield Weight("post_ffw_norm", "post_feedforward_layernorm", (hidden,))
    yield Weight("layer_output_scale.weight", "layer_scalar", (1,), suffix="")
    if size := settings["hidden_size_per_layer_input"]:
        yield Weight("inp_gate", "per_layer_input_gate", (size, hidden))
        yield Weight("proj", "per_layer_projection", (hidden, size))
        yield Weight("post_norm", "post_per_layer_input_norm", (hidden,))
    if count := settings.get("num_experts"):
        size = settings["moe_intermediate_size"]
        stacks = {"gate_up": 2 * size} if "ffn_gate_up_exps" in stored else {"gate": size, "up": size}
        for name, rows in stacks.items():
            yield Weight(f"ffn_{name}_exps", f"experts.{name}_proj", (count, rows, hidden))
        yield Weight("ffn_down_exps", "experts.down_proj", (count, hidden, size))
        yield Weight("ffn_down_exps.scale", "router.per_expert_scale", (count,), suffix="")
        yield Weight("ffn_gate_inp", "router.proj", (count, hidden))
        yield Weight("ffn_gate_inp.scale", "router.scale", (hidden,), suffix="")
        yield Weight("pre_ffw_norm_2", "pre_feedforward_layernorm_2", (hidden,))
        yield from (Weight(f"post_ffw_norm_{n}", f"post_feedforward_layernorm_{n}", (hidden,)) for n in (1, 2))
