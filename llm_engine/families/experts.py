"""The ways in which mixtures of experts depart from Llama."""

from typing import Any

from msgspec.structs import replace

from llm_engine.families.family import DecoderDraft, NotTuned
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.mlp.spec import MLP
from llm_engine.layers.moe.spec import MixtureOfExperts
from llm_engine.layers.parts import SWIGLU_ALPHA, SWIGLU_LIMIT
from llm_engine.spec.errors import StartError


def mixture(draft: DecoderDraft, mlp: MLP, count: int, top_k: int, **fields: Any) -> MixtureOfExperts:
    """Return the mixture for the layer of `mlp`, or raise `StartError` if the config cannot be the checkpoint's."""
    if not 1 <= top_k <= count <= (len(draft.checkpoint.tensors) or count):
        raise StartError(
            f"config.json of {draft.checkpoint.name} gives each token {top_k:,} of {count:,} experts, which its "
            "tensors cannot do; use the config that belongs to these weights"
        )
    fields |= {"layer": mlp.layer, "hidden_size": mlp.hidden_size, "activation": mlp.activation}
    return MixtureOfExperts(count, top_k, dense_size=mlp.size, **fields)


def experts(draft: DecoderDraft) -> DecoderDraft:
    """Some or all of the MLPs are mixtures of experts, perhaps with a shared one, under the names that Qwen uses."""
    config = draft.config

    def with_experts(mlp: MLP) -> MLP | MixtureOfExperts:
        module = draft.skeleton.layers[mlp.layer].mlp
        if not hasattr(module, "experts"):
            return mlp
        return mixture(
            draft,
            mlp,
            module.experts.num_experts,
            config.num_experts_per_tok,
            size=module.experts.down_proj.shape[1:].numel() // config.hidden_size,
            renormalize=getattr(config, "norm_topk_prob", True),
            shared_size=config.shared_expert_intermediate_size if hasattr(module, "shared_expert") else 0,
        )

    return draft.replacing(MLP, with_experts)


def mixtral(draft: DecoderDraft) -> DecoderDraft:
    """Mixtral always renormalises. It has names of its own too, which Transformers drops if it saves experts fused."""
    draft = draft.with_each(MixtureOfExperts, renormalize=True)
    if any(".block_sparse_moe." in name for name in draft.checkpoint.tensors):
        draft = draft.with_each(MixtureOfExperts, module="block_sparse_moe")
    if any(name.endswith(".w1.weight") for name in draft.checkpoint.tensors):
        draft = draft.with_each(MixtureOfExperts, projections=("w1", "w3", "w2"))
    return draft


def gpt_oss(draft: DecoderDraft) -> DecoderDraft:
    """gpt-oss has attention sinks and an activation of its own, and always renormalises its experts' weights."""
    for setting, ours in {"swiglu_alpha": SWIGLU_ALPHA, "swiglu_limit": SWIGLU_LIMIT}.items():
        if getattr(draft.config, setting, ours) != ours:
            raise NotTuned(f"a {setting} other than {ours}")
    draft = draft.with_each(MixtureOfExperts, router_name="router", renormalize=True, activation="swiglu_oai")
    return draft.with_each(Attention, sinks=True)


def windows_by_layer_type(draft: DecoderDraft) -> DecoderDraft:
    """Qwen2-MoE states its windows only in its config's `layer_types`."""
    config = draft.config
    windows = [config.sliding_window if each == "sliding_attention" else None for each in config.layer_types]
    return draft.replacing(Attention, lambda attention: replace(attention, window=windows[attention.layer]))
