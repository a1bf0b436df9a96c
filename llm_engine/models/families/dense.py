"""These are the ways in which dense families depart from Llama."""

from llm_engine.models.families.family import Draft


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
