"""These are the ways in which mixtures of experts depart from Llama."""

from dataclasses import replace

from llm_engine.models.families.family import Draft
from llm_engine.spec.config import ExpertsSpec
from llm_engine.spec.errors import StartError


def experts(draft: Draft) -> Draft:
    """Some or all of the MLPs are mixtures of experts, perhaps with a shared one, under the names that Qwen uses."""
    mixtures = {index: layer.mlp for index, layer in enumerate(draft.skeleton.layers) if hasattr(layer.mlp, "experts")}
    if not mixtures:
        return draft
    config, first = draft.config, next(iter(mixtures.values()))
    count, top_k = first.experts.num_experts, config.num_experts_per_tok
    if not 1 <= top_k <= count <= len(draft.checkpoint.tensors):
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


def mixtral_names(draft: Draft) -> Draft:
    """The published Mixtrals have names of their own, which Transformers drops when it saves the experts fused."""
    spec, tensors = draft.spec.experts, draft.checkpoint.tensors
    assert spec
    if any(".block_sparse_moe." in name for name in tensors):
        spec = replace(spec, module="block_sparse_moe")
    if any(name.endswith(".w1.weight") for name in tensors):
        spec = replace(spec, projections=("w1", "w3", "w2"))
    return draft.with_spec(experts=spec)


def windows_by_layer_type(draft: Draft) -> Draft:
    """Qwen2-MoE states its windows only in its config's `layer_types`."""
    config = draft.config
    windows = (config.sliding_window if each == "sliding_attention" else None for each in config.layer_types)
    return draft.with_shape(layer_windows=tuple(windows))
