"""The ways in which dense families depart from Llama."""

import dataclasses

from msgspec.structs import replace

from llm_engine.families.family import DecoderDraft
from llm_engine.layers.attention.spec import Attention, QueryScaling
from llm_engine.layers.graph import Rotary
from llm_engine.layers.mlp.spec import MLP


def head_norms(draft: DecoderDraft) -> DecoderDraft:
    return draft.with_each(Attention, head_norms=("q_norm", "k_norm"))


def norms_across_heads(draft: DecoderDraft) -> DecoderDraft:
    return draft.with_each(Attention, norms_across_heads=True)


def window_on_every_layer(draft: DecoderDraft) -> DecoderDraft:
    return draft.with_each(Attention, window=draft.config.sliding_window)


def pre_and_post_norms(draft: DecoderDraft) -> DecoderDraft:
    mixer = "input_layernorm", "post_attention_layernorm"
    return draft.with_norms(mixer, ("pre_feedforward_layernorm", "post_feedforward_layernorm"))


def post_norms_only(draft: DecoderDraft) -> DecoderDraft:
    return draft.with_norms((None, "post_attention_layernorm"), (None, "post_feedforward_layernorm"))


def norms_add_one(draft: DecoderDraft) -> DecoderDraft:
    """A GGUF file has it added already."""
    return draft.with_decoder(norm_offset=0.0 if draft.checkpoint.gguf else 1.0)


def gemma(draft: DecoderDraft) -> DecoderDraft:
    """Every Gemma has norms after its operations too, scales its embeddings, and may cap its logits."""
    config = draft.config
    return pre_and_post_norms(draft).with_decoder(
        embedding_scale=config.hidden_size**0.5, logit_softcap=config.final_logit_softcapping
    )


def attention_softcap(draft: DecoderDraft) -> DecoderDraft:
    return draft.with_each(Attention, softcap=draft.config.attn_logit_softcapping)


def granite(draft: DecoderDraft) -> DecoderDraft:
    """Granite multiplies its embeddings, what each sublayer adds, and its logits by constants."""
    config = draft.config
    draft = draft.with_sublayers(lambda each: dataclasses.replace(each, scale=float(config.residual_multiplier)))
    return draft.with_decoder(embedding_scale=float(config.embedding_multiplier), logit_scale=1 / config.logits_scaling)


def layers_without_rotation(draft: DecoderDraft) -> DecoderDraft:
    """Some layers have no position embedding."""
    rotaries = draft.decoder.rotaries
    has_rope = draft.config.no_rope_layers  # Despite the name, 1 stands for a layer that has RoPE.
    no_rotation = Rotary.none(draft.each(Attention)[0].head_dim)
    draft = draft.with_decoder(rotaries=(*rotaries, no_rotation))
    return draft.replacing(Attention, lambda own: own if has_rope[own.layer] else replace(own, rotary=len(rotaries)))


def query_scaling(draft: DecoderDraft) -> DecoderDraft:
    """Past the original context, Ministral 3 and Mistral Small 4 enlarge their queries, to keep attention sharp."""
    rope = draft.config.rope_parameters
    if not (beta := rope.get("llama_4_scaling_beta")):
        return draft
    return draft.with_each(Attention, query_scaling=QueryScaling(float(beta), rope["original_max_position_embeddings"]))


def phi3(draft: DecoderDraft) -> DecoderDraft:
    """Phi-3 stacks its projections. Some of its configs state a window that no sequence can fill."""
    draft = draft.with_each(Attention, fused=True).with_each(MLP, fused=True, projections=("gate_up_proj", "down_proj"))
    window = draft.config.sliding_window
    return window_on_every_layer(draft) if window and window < draft.config.max_position_embeddings else draft
