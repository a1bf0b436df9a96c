"""The ways in which Nemotron-H departs from Llama: each layer is one operation, and no MLP has a gate."""

from llm_engine.families import experts, mamba2
from llm_engine.families.family import DecoderDraft, NotTuned
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.graph import Branch, Sublayer
from llm_engine.layers.mlp.spec import MLP
from llm_engine.layers.moe.spec import MixtureOfExperts
from llm_engine.layers.parts import Norm

LAYER_TYPES = (*mamba2.LAYER_TYPES, "mlp", "moe")
_MODULE = "mixer"  # whatever the operation is


def one_operation_per_layer(draft: DecoderDraft) -> DecoderDraft:
    """Of the two sublayers that a Llama's layer has, each keeps the one that its type names."""
    sublayers = []
    for layer, (attention, mlp) in enumerate(zip(draft.each(Attention), draft.each(MLP), strict=True)):
        operation = attention if draft.config.layer_types[layer] in mamba2.LAYER_TYPES else mlp
        sublayers.append(Sublayer((Branch(draft.norm(layer, "norm"), operation),)))
    draft = draft.with_decoder(sublayers=tuple(sublayers), norm=Norm("norm_f", draft.decoder.hidden_size))
    return mamba2.with_mamba_layers(draft, _MODULE).with_each(Attention, module=_MODULE)


def feed_forwards(draft: DecoderDraft) -> DecoderDraft:
    """Its MLPs and its experts square a ReLU. Its mixtures have DeepSeek's routing."""
    config = draft.config
    if config.mlp_hidden_act != "relu2":
        raise NotTuned(f"the activation {config.mlp_hidden_act} without a gate")

    def with_experts(mlp: MLP) -> MLP | MixtureOfExperts:
        if config.layer_types[mlp.layer] != "moe":
            return mlp
        return experts.mixture(
            draft,
            mlp,
            config.n_routed_experts,
            config.num_experts_per_tok,
            size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
            scoring=experts.scoring_of(draft.skeleton.layers[mlp.layer].mixer.gate),
            shared_size=config.moe_shared_expert_intermediate_size or config.intermediate_size,
            shared_gate=False,
            module=_MODULE,
            projections=mlp.projections,
            shared_module=f"{_MODULE}.shared_experts",
        )

    draft = draft.with_each(MLP, activation="relu2", module=_MODULE, projections=("up_proj", "down_proj"))
    return draft.replacing(MLP, with_experts)
