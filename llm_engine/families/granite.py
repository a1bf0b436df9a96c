"""The ways in which Granite 4.0 departs from a dense Granite or one with experts."""

from llm_engine.families.family import DecoderDraft
from llm_engine.families.mamba2 import with_mamba_layers
from llm_engine.layers.mlp.spec import MLP
from llm_engine.layers.moe.spec import MixtureOfExperts


def shared_mlp(draft: DecoderDraft) -> DecoderDraft:
    """Without other experts, its MLP still has the names of a shared one. A GGUF file keeps the gate and up apart."""
    draft = draft.with_each(MLP, size=draft.config.shared_intermediate_size, module="shared_mlp")
    if draft.checkpoint.gguf:
        return draft.with_each(MixtureOfExperts, shared_projections=None)
    return draft.with_each(MLP, fused=True, projections=("input_linear", "output_linear"))


def mamba_layers(draft: DecoderDraft) -> DecoderDraft:
    return with_mamba_layers(draft, "mamba")
