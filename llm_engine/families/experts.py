"""The ways in which mixtures of experts depart from Llama."""

from typing import Any

from msgspec.structs import replace

from llm_engine.families import dense
from llm_engine.families.family import DecoderDraft, NotTuned
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.mlp.spec import MLP
from llm_engine.layers.moe.spec import GroupLimit, MixtureOfExperts, Scoring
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
        module = getattr(draft.skeleton.layers[mlp.layer], mlp.module)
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
            module=mlp.module,
        )

    return draft.replacing(MLP, with_experts)


def scoring_of(router: Any) -> Scoring:
    """Return how Transformers' router module of DeepSeek, or of a model derived from it, scores its experts.

    Those with a bias take the sigmoid. DeepSeek V2 and Mistral 4 have none, and take the softmax.
    """
    bias_name = "gate.e_score_correction_bias" if hasattr(router, "e_score_correction_bias") else None
    scale = float(router.routed_scaling_factor)
    return Scoring("sigmoid" if bias_name else "softmax", bias_name, _group_limit(router), 1e-20, scale)


def _group_limit(router: Any) -> GroupLimit | None:
    method = getattr(router, "topk_method", None)  # Only DeepSeek V2 has a choice.
    groups, top_groups = router.num_group, router.topk_group
    if method not in (None, "greedy", "group_limited_greedy"):
        raise NotTuned(f"the topk_method {method}")
    if method == "greedy" or groups == top_groups:
        return None
    summed = 1 if method else 2
    size = router.num_experts // groups if groups and top_groups and 0 < top_groups < groups else 0
    if size < summed or size * groups != router.num_experts or size * top_groups < router.top_k:
        raise StartError(
            f"config.json gives each token {router.top_k} of {router.num_experts} experts in {top_groups} of {groups} "
            "groups, which cannot be; use the config that belongs to these weights"
        )
    return GroupLimit(groups, top_groups, summed)


def deepseek(draft: DecoderDraft) -> DecoderDraft:
    """After some dense layers come mixtures with DeepSeek's routing, and a shared expert that has no gate."""

    def with_scoring(moe: MixtureOfExperts) -> MixtureOfExperts:
        module = draft.skeleton.layers[moe.layer].mlp
        return replace(
            moe,
            renormalize=bool(getattr(module.gate, "norm_topk_prob", False)),
            scoring=scoring_of(module.gate),
            shared_size=module.shared_experts.up_proj.out_features,
            shared_gate=False,
            shared_module="mlp.shared_experts",
        )

    return experts(draft).replacing(MixtureOfExperts, with_scoring)


def glm(draft: DecoderDraft) -> DecoderDraft:
    """GLM-4.5 has DeepSeek's mixtures, and only some of its sizes norm their query and key heads."""
    return deepseek(dense.head_norms(draft) if draft.config.use_qk_norm else draft)


def granite(draft: DecoderDraft) -> DecoderDraft:
    """Granite's MLPs are all mixtures, if it has any experts. A `shared_mlp` may stand beside each."""
    config = draft.config
    if not config.num_local_experts:
        return draft
    # Transformers drops the router's published name if it saves the experts under its own.
    published = any(".router.layer." in name for name in draft.checkpoint.tensors)
    fields: dict[str, Any] = {"module": "block_sparse_moe", "router_name": "router.layer" if published else "router"}
    if hasattr(draft.skeleton.layers[0], "shared_mlp") and config.shared_intermediate_size:
        projections = "input_linear", "output_linear"
        shared = {"shared_size": config.shared_intermediate_size, "shared_gate": False}
        fields |= shared | {"shared_module": "shared_mlp", "shared_projections": projections}
    counts = config.num_local_experts, config.num_experts_per_tok
    return draft.replacing(MLP, lambda mlp: mixture(draft, mlp, *counts, size=mlp.size, renormalize=True, **fields))


def mixtral(draft: DecoderDraft) -> DecoderDraft:
    """Mixtral always renormalises. It has names of its own too, which Transformers drops if it saves experts fused."""
    draft = draft.with_each(MixtureOfExperts, renormalize=True)
    if any(".block_sparse_moe." in name for name in draft.checkpoint.tensors):
        draft = draft.with_each(MixtureOfExperts, module="block_sparse_moe")
    return numbered_projections(draft)


def numbered_projections(draft: DecoderDraft) -> DecoderDraft:
    """Experts that are stored apart have the matrices w1, w2 and w3."""
    if any(name.endswith(".experts.0.w1.weight") for name in draft.checkpoint.tensors):
        return draft.with_each(MixtureOfExperts, projections=("w1", "w3", "w2"))
    return draft


def minimax(draft: DecoderDraft) -> DecoderDraft:
    """MiniMax M2 is a Mixtral whose scores are sigmoids, with a bias."""
    return mixtral(draft).with_each(MixtureOfExperts, scoring=Scoring("sigmoid", "e_score_correction_bias"))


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
