"""The ways in which the architectures with latent attention depart from Llama."""

from llm_engine.checkpoint.gguf import experts
from llm_engine.checkpoint.gguf.draft import Draft, Weight
from llm_engine.checkpoint.gguf.llama import ROTARY_DIM, YARN_MULTIPLIER
from llm_engine.checkpoint.gguf.metadata import Count, Size

_TEMPERATURE = "attention.temperature_scale"
_MISTRAL4_TEMPERATURE = 0.1  # The converter leaves it out, so this is the value of Transformers' Mistral4Config.


def latent_attention(draft: Draft) -> None:
    """Later files state the sizes of the latent as those of a head, and the heads' own under other keys."""
    attention, settings = draft.hparams.under("attention"), draft.settings
    ending = "_mla" if attention.has("key_length_mla") else ""
    key_dim, rotary_dim = attention.get(f"key_length{ending}", Count), draft.follow(ROTARY_DIM, Count)
    if rotary_dim >= key_dim or rotary_dim % 2:
        raise attention.damaged(f"it claims to rotate {rotary_dim:,} of the {key_dim:,} channels of a head")
    del settings["head_dim"]
    settings |= {
        "num_key_value_heads": settings["num_attention_heads"],
        "q_lora_rank": attention.get("q_lora_rank", Size, 0) or None,
        "kv_lora_rank": attention.get("kv_lora_rank", Count),
        "qk_nope_head_dim": key_dim - rotary_dim,
        "qk_rope_head_dim": rotary_dim,
        "v_head_dim": attention.get(f"value_length{ending}", Count),
    }
    draft.replace("self_attn.", [*_queries(draft, key_dim), *_keys_and_values(draft)])


def yarn_scale(draft: Draft) -> None:
    """The file has a tenth of `mscale_all_dim`, and no `mscale`, which equals that in every published model."""
    if tenth := draft.follow(YARN_MULTIPLIER, float, 0.0):
        mscale = round(10 * tenth, 6)
        draft.rope.update(mscale=mscale, mscale_all_dim=mscale)


def family_by_routing(draft: Draft) -> None:
    """Three families share the name `deepseek2`. GLM-4.7-Flash and Kimi K2 compute what DeepSeek V3 does."""
    settings, layers = draft.settings, experts.sparse_layers(draft)
    temperature = draft.hparams.get(_TEMPERATURE, float, 0.0)
    if layers and not experts.uses_sigmoid(draft):
        if temperature or settings["norm_topk_prob"]:
            _as_mistral4(draft, temperature)
        else:
            method = "group_limited_greedy" if settings["n_group"] > 1 else "greedy"
            settings |= {"model_type": "deepseek_v2", "topk_method": method}
    elif temperature:
        raise draft.hparams.unsupported(f"an {_TEMPERATURE} outside Mistral's models")
    elif layers:
        experts.score_bias(draft, "mlp.gate.e_score_correction_bias", layers)


def mistral4(draft: Draft) -> None:
    if experts.uses_sigmoid(draft):
        raise draft.hparams.unsupported("a Mistral 4 whose experts have sigmoid scores")
    _as_mistral4(draft, draft.hparams.get(_TEMPERATURE, float, _MISTRAL4_TEMPERATURE))


def _as_mistral4(draft: Draft, temperature: float) -> None:
    """Past its original context, it makes its queries larger."""
    context = draft.settings["max_position_embeddings"]
    original = draft.hparams.get("rope.scaling.original_context_length", Count, context)
    if draft.hparams.get("attention.temperature_length", Count, original) != original:
        raise draft.hparams.unsupported("an attention.temperature_length other than its original context")
    draft.settings["model_type"] = "mistral4"
    draft.rope.update(llama_4_scaling_beta=temperature, original_max_position_embeddings=original)


def _queries(draft: Draft, key_dim: int) -> list[Weight]:
    size, rank = draft.settings["num_attention_heads"] * key_dim, draft.settings["q_lora_rank"]
    if not rank:
        return [Weight("attn_q", "self_attn.q_proj", (size, draft.hidden_size))]
    return [
        Weight("attn_q_a", "self_attn.q_a_proj", (rank, draft.hidden_size)),
        Weight("attn_q_a_norm", "self_attn.q_a_layernorm", (rank,)),
        Weight("attn_q_b", "self_attn.q_b_proj", (size, rank)),
    ]


def _keys_and_values(draft: Draft) -> list[Weight]:
    """Later files expand the latent with two matrices for each head, and the first ones with one for all."""
    settings, hidden = draft.settings, draft.hidden_size
    heads, rank = settings["num_attention_heads"], settings["kv_lora_rank"]
    key_dim, value_dim = settings["qk_nope_head_dim"], settings["v_head_dim"]
    weights = [
        Weight("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", (rank + settings["qk_rope_head_dim"], hidden)),
        Weight("attn_kv_a_norm", "self_attn.kv_a_layernorm", (rank,)),
        Weight("attn_output", "self_attn.o_proj", (hidden, heads * value_dim)),
    ]
    if draft.has("attn_kv_b.weight"):
        draft.ignored += [f"blk.{index}.attn_{kind}_b." for index in draft.all_layers for kind in "kv"]
        return [*weights, Weight("attn_kv_b", "self_attn.kv_b_proj", (heads * (key_dim + value_dim), rank))]
    return [
        *weights,
        Weight("attn_k_b", "self_attn.heads.{}.k_b_proj", (rank, key_dim), stacked=heads),
        Weight("attn_v_b", "self_attn.heads.{}.v_b_proj", (value_dim, rank), stacked=heads),
    ]
