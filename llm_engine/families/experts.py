"""These are the ways in which mixtures of experts depart from Llama."""

from dataclasses import replace

from llm_engine.config import ExpertsSpec
from llm_engine.families.family import Draft, NotTuned
from llm_engine.spec.activations import SWIGLU_ALPHA, SWIGLU_LIMIT
from llm_engine.spec.errors import StartError


def experts(draft: Draft) -> Draft:
    """Some or all of the MLPs are mixtures of experts, perhaps with a shared one, under the names that Qwen uses."""
    mixtures = {index: layer.mlp for index, layer in enumerate(draft.skeleton.layers) if hasattr(layer.mlp, "experts")}
    if not mixtures:
        return draft
    config, first = draft.config, next(iter(mixtures.values()))
    count, top_k = first.experts.num_experts, config.num_experts_per_tok
    if not 1 <= top_k <= count <= (len(draft.checkpoint.tensors) or count):
        raise StartError(
            f"config.json of {draft.checkpoint.name} gives each token {top_k:,} of {count:,} experts, which its "
            "tensors cannot do; use the config that belongs to these weights"
        )
    return draft.with_spec(
        experts=ExpertsSpec(
            layers=tuple(mixtures),
            count=count,
            top_k=top_k,
            size=first.experts.down_proj[0].numel() // config.hidden_size,
            renormalize=getattr(config, "norm_topk_prob", True),
            shared_size=config.shared_expert_intermediate_size if hasattr(first, "shared_expert") else 0,
        )
    )


def mixtral(draft: Draft) -> Draft:
    """Mixtral always renormalises. It has names of its own too, which Transformers drops if it saves experts fused."""
    assert draft.spec.experts
    spec, tensors = replace(draft.spec.experts, renormalize=True), draft.checkpoint.tensors
    if any(".block_sparse_moe." in name for name in tensors):
        spec = replace(spec, module="block_sparse_moe")
    if any(name.endswith(".w1.weight") for name in tensors):
        spec = replace(spec, projections=("w1", "w3", "w2"))
    return draft.with_spec(experts=spec)


def gpt_oss(draft: Draft) -> Draft:
    """gpt-oss has attention sinks and an activation of its own, and always renormalises its experts' weights."""
    for setting, ours in {"swiglu_alpha": SWIGLU_ALPHA, "swiglu_limit": SWIGLU_LIMIT}.items():
        if getattr(draft.config, setting, ours) != ours:
            raise NotTuned(f"a {setting} other than {ours}")
    assert draft.spec.experts
    mixture = replace(draft.spec.experts, router="router", renormalize=True)
    return draft.with_spec(experts=mixture, activation="swiglu_oai", attention_sinks=True)


def windows_by_layer_type(draft: Draft) -> Draft:
    """Qwen2-MoE states its windows only in its config's `layer_types`."""
    config = draft.config
    windows = (config.sliding_window if each == "sliding_attention" else None for each in config.layer_types)
    return draft.with_shape(layer_windows=tuple(windows))
