"""The ways in which the Gemmas depart from Llama."""

from llm_engine.checkpoint.gguf.draft import FULL, KV_HEADS, MLP_SIZE, Draft, Weight, parameter
from llm_engine.checkpoint.gguf.experts import count_experts
from llm_engine.checkpoint.gguf.llama import attention_weights, layer_types, mlp_weights, read_window
from llm_engine.checkpoint.gguf.metadata import Count, Positive

_PATTERN = "attention.sliding_window_pattern"


def gemma2(draft: Draft) -> None:
    _windows(draft, read_window(draft.hparams) or 4096, period=2)
    _attention_scale(draft, layers_of_27b=46)
    draft.settings["attn_logit_softcapping"] = draft.hparams.get("attn_logit_softcapping", Positive, 50.0)
    draft.settings["final_logit_softcapping"] = draft.hparams.get("final_logit_softcapping", Positive, 30.0)


def gemma3(draft: Draft) -> None:
    _windows(draft, read_window(draft.hparams), period=6)
    _attention_scale(draft, layers_of_27b=62)
    draft.settings["attn_logit_softcapping"] = None


def logit_softcap(draft: Draft) -> None:
    draft.settings["final_logit_softcapping"] = draft.hparams.get("final_logit_softcapping", Positive, None)


def gemma4_attention(draft: Draft) -> None:
    """The layers of Gemma 4 differ in their heads, and the last ones may share the KV of earlier ones."""
    hparams, settings = draft.hparams, draft.settings
    is_sliding = draft.for_each_layer(_PATTERN, bool)
    kv_heads = dict(zip(is_sliding, draft.for_each_layer(KV_HEADS, Count), strict=True))
    shared_layers = hparams.integer("attention.shared_kv_layers", 0, len(is_sliding) - 1, default=0)
    own_layers = len(is_sliding) - shared_layers
    if is_sliding[-1] or len(set(is_sliding[:own_layers])) < 2:
        raise hparams.unsupported("an order of window and full layers that no Gemma 4 has")
    if "rope_freqs.weight" not in draft.tensors:  # Its huge divisors stop the rotation of a full layer's last channels.
        raise hparams.damaged("it has no tensor rope_freqs.weight")
    settings |= {
        "layer_types": layer_types(is_sliding),
        "sliding_window": hparams.get("attention.sliding_window", Count),
        "head_dim": hparams.get("attention.key_length_swa", Count),
        "global_head_dim": settings["head_dim"],
        "num_key_value_heads": kv_heads[True],
        "num_global_key_value_heads": kv_heads[False],
        "attention_k_eq_v": _keys_are_values(draft, is_sliding.index(False)),
        "num_kv_shared_layers": shared_layers,
    }
    for index, sliding in enumerate(is_sliding):
        dim = settings["head_dim" if sliding else "global_head_dim"]
        keys_as_values = settings["attention_k_eq_v"] and not sliding
        heads = settings["num_attention_heads"], kv_heads[not keys_as_values]
        query, key, value, out = attention_weights(draft.hidden_size, *heads, dim)
        weights = [query, Weight("attn_q_norm", "self_attn.q_norm", (dim,)), out]
        if index < own_layers or f"blk.{index}.attn_qkv.weight" in draft.tensors:
            weights += [key, Weight("attn_k_norm", "self_attn.k_norm", (dim,))]
            weights += [] if keys_as_values else [value]
        else:  # The layer needs none of these, but a file may still have them.
            draft.ignored += [f"blk.{index}.attn_{name}." for name in ("k", "k_norm", "v")]
        draft.replace("self_attn.", weights, [index])


def gemma4_mlps(draft: Draft) -> None:
    """The layers that share KV may have MLPs of twice the size. Each layer's output has a factor."""
    sizes = draft.for_each_layer(MLP_SIZE, Count)
    draft.settings |= {"intermediate_size": sizes[0], "use_double_wide_mlp": sizes[-1] != sizes[0]}
    own_layers = len(sizes) - draft.settings["num_kv_shared_layers"]
    for index in draft.all_layers:
        is_wide = draft.settings["use_double_wide_mlp"] and index >= own_layers
        draft.replace("mlp.", mlp_weights("mlp", draft.hidden_size, 2 * sizes[0] if is_wide else sizes[0]), [index])
    draft.add([parameter("layer_output_scale.weight", "layer_scalar", 1)])


def layer_inputs(draft: Draft) -> None:
    """Each layer may have an embedding of its own."""
    hidden, vocab_size = draft.hidden_size, draft.settings["vocab_size"]
    size = draft.hparams.integer("embedding_length_per_layer_input", 0, default=0)
    draft.settings |= {"hidden_size_per_layer_input": size, "vocab_size_per_layer_input": vocab_size}
    if not size:
        return
    draft.outer += [
        Weight("per_layer_token_embd", "embed_tokens_per_layer", (vocab_size, len(draft.layers) * size)),
        Weight("per_layer_model_proj", "per_layer_model_projection", (len(draft.layers) * size, hidden)),
        Weight("per_layer_proj_norm", "per_layer_projection_norm", (size,)),
    ]
    weights = [
        Weight("inp_gate", "per_layer_input_gate", (size, hidden)),
        Weight("proj", "per_layer_projection", (hidden, size)),
        Weight("post_norm", "post_per_layer_input_norm", (hidden,)),
    ]
    draft.add(weights)


def experts_beside_mlp(draft: Draft) -> None:
    if not draft.hparams.get("expert_count", int, 0):
        return
    count, top_k = count_experts(draft)
    hidden, size = draft.hidden_size, draft.hparams.get("expert_feed_forward_length", Count)
    draft.settings |= {
        "enable_moe_block": True,
        "num_experts": count,
        "top_k_experts": top_k,
        "moe_intermediate_size": size,
    }
    weights = [
        *mlp_weights("experts.{}", hidden, size, "_exps", count),
        parameter("ffn_down_exps.scale", "router.per_expert_scale", count),
        Weight("ffn_gate_inp", "router.proj", (count, hidden)),
        parameter("ffn_gate_inp.scale", "router.scale", hidden),
        Weight("pre_ffw_norm_2", "pre_feedforward_layernorm_2", (hidden,)),
        *(Weight(f"post_ffw_norm_{n}", f"post_feedforward_layernorm_{n}", (hidden,)) for n in (1, 2)),
    ]
    draft.add(weights)


def _windows(draft: Draft, window: int, period: int) -> None:
    """Unless the file says otherwise, the last of every `period` layers has full attention."""
    layers = len(draft.layers)
    pattern = draft.hparams.get(_PATTERN, Count | list[bool], period)
    is_sliding = [(layer + 1) % pattern != 0 for layer in range(layers)] if isinstance(pattern, int) else pattern
    if len(is_sliding) != layers:
        raise draft.hparams.damaged(f"its {_PATTERN} is for {len(is_sliding):,} layers, and it has {layers:,}")
    draft.settings["layer_types"] = layer_types(is_sliding) if window else [FULL] * layers
    draft.settings["sliding_window"] = window or draft.settings["max_position_embeddings"]


def _attention_scale(draft: Draft, layers_of_27b: int) -> None:
    """The 27B models scale attention in their own way, which no file states."""
    settings = draft.settings
    is_27b = len(draft.layers) == layers_of_27b
    hidden_per_head = draft.hidden_size // settings["num_attention_heads"]
    settings["query_pre_attn_scalar"] = hidden_per_head if is_27b else settings["head_dim"]


def _keys_are_values(draft: Draft, layer: int) -> bool:
    return not any(f"blk.{layer}.{name}.weight" in draft.tensors for name in ("attn_v", "attn_qkv"))
