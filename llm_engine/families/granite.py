"""The ways in which the Granites with experts or Mamba-2 layers depart from a dense one."""

from llm_engine.families.family import DecoderDraft
from llm_engine.layers.mlp.spec import MLP


def shared_mlp(draft: DecoderDraft) -> DecoderDraft:
    """Granite 4.0 names its MLP as a shared expert, even where it has no other experts."""
    size, projections = draft.config.shared_intermediate_size, ("input_linear", "output_linear")
    return draft.with_each(MLP, size=size, fused=True, module="shared_mlp", projections=projections)
