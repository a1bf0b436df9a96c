"""The ways in which Gemma 4 departs from the earlier Gemmas. Its norms do not add one."""

import dataclasses

from msgspec.structs import replace

from llm_engine.families.experts import mixture
from llm_engine.families.family import VECTOR_CHANNELS, DecoderDraft, NotTuned
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.graph import Branch, Sublayer
from llm_engine.layers.layer_inputs.spec import LayerInputGate, LayerInputs
from llm_engine.layers.mlp.spec import MLP


def wide_heads(draft: DecoderDraft) -> DecoderDraft:
    """The full attention layers have larger heads, perhaps fewer KV heads, and perhaps one matrix for K and V."""
    if draft.config.use_bidirectional_attention == "all":
        raise NotTuned("the setting use_bidirectional_attention")
    shapes = {(each.window is not None, each.head_dim, each.kv_heads) for each in draft.each(Attention)}
    if len(shapes) != len({is_sliding for is_sliding, _, _ in shapes}):
        raise NotTuned("layers of one type with different heads")
    _, wide_dim, wide_count = min(shapes)  # of the full attention layers, since False sorts first
    _, dim, count = max(shapes)  # of the sliding ones
    fits_pages = count % wide_count == 0 and wide_dim > dim and wide_dim % VECTOR_CHANNELS == dim % VECTOR_CHANNELS == 0
    if (wide_dim, wide_count) != (dim, count) and not fits_pages:
        raise NotTuned(f"{wide_count} KV heads of size {wide_dim} beside {count} of size {dim}")
    return draft.with_each(Attention, value_norms=True, keys_as_values=draft.config.attention_k_eq_v)


def shared_kv(draft: DecoderDraft) -> DecoderDraft:
    """The last layers have no KV. Each reads that of the last layer of its type which has, and may have a wider MLP."""
    first = draft.config.num_hidden_layers - draft.config.num_kv_shared_layers
    last_of_type = {attention.window: attention.layer for attention in draft.each(Attention)[:first]}

    def sharing(attention: Attention) -> Attention:
        return attention if attention.layer < first else replace(attention, shared_kv=last_of_type[attention.window])

    draft = draft.replacing(Attention, sharing)
    if not draft.config.use_double_wide_mlp:
        return draft
    return draft.replacing(MLP, lambda mlp: replace(mlp, doubled=mlp.layer >= first))


def experts_beside_mlp(draft: DecoderDraft) -> DecoderDraft:
    config = draft.config

    def with_experts(sublayer: Sublayer) -> Sublayer:
        [branch] = sublayer.branches
        if not isinstance(mlp := branch.operation, MLP):
            return sublayer
        fields = {"size": config.moe_intermediate_size, "renormalize": True, "scaled_router": True}
        names = {"module": "", "router_name": "router.proj"}
        experts = mixture(draft, mlp, config.num_experts, config.top_k_experts, **fields, **names)
        after_mlp = draft.norm(mlp.layer, "post_feedforward_layernorm_1")
        before_experts = draft.norm(mlp.layer, "pre_feedforward_layernorm_2")
        after_experts = draft.norm(mlp.layer, "post_feedforward_layernorm_2")
        branches = Branch(branch.input_norm, mlp, after_mlp), Branch(before_experts, experts, after_experts)
        return Sublayer(branches, joint_norm=branch.output_norm)

    return draft.with_sublayers(with_experts) if hasattr(draft.skeleton.layers[0], "experts") else draft


def layer_inputs_and_factors(draft: DecoderDraft) -> DecoderDraft:
    """A layer may have a third sublayer, for an input of its own. It ends by multiplying the stream by a factor."""
    config, hidden_size = draft.config, draft.decoder.hidden_size
    inputs = None
    if size := getattr(draft.skeleton, "hidden_size_per_layer_input", 0):
        if (vocab_size := config.vocab_size_per_layer_input) < config.vocab_size:
            raise NotTuned("tokens that have no per-layer input")
        inputs = LayerInputs(config.num_hidden_layers, size, vocab_size, layer=0, hidden_size=hidden_size)
    sublayers: list[Sublayer] = []
    for layer, mlp in enumerate(draft.each(MLP)):
        sublayers += draft.decoder.sublayers[2 * layer : 2 * layer + 2]
        if inputs:
            gate = LayerInputGate(inputs, mlp.activation, layer=layer, hidden_size=hidden_size)
            sublayers.append(Sublayer((Branch(None, gate, draft.norm(layer, "post_per_layer_input_norm")),)))
        sublayers[-1] = dataclasses.replace(sublayers[-1], factor_name=f"layers.{layer}.layer_scalar")
    return draft.with_decoder(sublayers=tuple(sublayers), preludes=(inputs,) if inputs else ())
