"""These are the ways in which dense families depart from Llama."""

from llm_engine.config import FusedRows, QueryScaling, Rotary
from llm_engine.families.family import Draft


def head_norms(draft: Draft) -> Draft:
    """Each query and key head is normed before the rotation."""
    return draft.with_spec(qk_norm=True)


def window_on_every_layer(draft: Draft) -> Draft:
    return draft.with_shape(layer_windows=(draft.config.sliding_window,) * len(draft.shape.layer_windows))


def gemma(draft: Draft) -> Draft:
    """Gemma scales its embeddings and caps its scores. Its norms add one, and also follow each operation."""
    return draft.with_spec(
        norm_offset=float(not draft.checkpoint.gguf),  # a GGUF file has it added already
        sandwich_norms=True,
        embedding_scale=draft.config.hidden_size**0.5,
        attention_softcap=draft.config.attn_logit_softcapping,
        logit_softcap=draft.config.final_logit_softcapping,
    )


def granite(draft: Draft) -> Draft:
    """Granite multiplies its embeddings, what each sublayer adds, and its logits by constants."""
    return draft.with_spec(
        embedding_scale=float(draft.config.embedding_multiplier),
        residual_scale=float(draft.config.residual_multiplier),
        logit_scale=1 / draft.config.logits_scaling,
    )


def layers_without_rotation(draft: Draft) -> Draft:
    """Some layers have no position embedding (NoPE), which is a rotation whose frequencies are all zero."""
    spec, turns = draft.spec, draft.config.no_rope_layers  # Despite the name, 1 stands for a layer that has RoPE.
    return draft.with_spec(
        rotaries=(*spec.rotaries, Rotary((0.0,) * (draft.shape.head_dim // 2))),
        layer_rotaries=tuple(own if turns[i] else len(spec.rotaries) for i, own in enumerate(spec.layer_rotaries)),
    )


def norms_across_heads(draft: Draft) -> Draft:
    """One norm covers all the query heads of a token, and another all its key heads."""
    shape = draft.shape
    return draft.with_spec(qk_norm_sizes=(shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim))


def norms_on_outputs(draft: Draft) -> Draft:
    """Attention and the MLP read the residual stream as it is, and their results are normed."""
    return draft.with_spec(sandwich_norms=True, input_norms=False)


def query_scaling(draft: Draft) -> Draft:
    """Past its original context, Ministral 3 makes its queries larger, so that attention stays sharp."""
    rope = draft.config.rope_parameters
    if draft.config.model_type != "ministral3" or not (beta := rope.get("llama_4_scaling_beta")):
        return draft
    return draft.with_spec(query_scaling=QueryScaling(float(beta), rope["original_max_position_embeddings"]))


def phi3(draft: Draft) -> Draft:
    """Phi-3 stacks its projections. Some of its configs state a window that no sequence can fill."""
    shape, window = draft.shape, draft.config.sliding_window
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    draft = draft.with_spec(fused_rows=FusedRows(queries, queries + keys, draft.spec.intermediate_size))
    return window_on_every_layer(draft) if window and window < draft.config.max_position_embeddings else draft
