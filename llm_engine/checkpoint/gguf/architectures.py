"""The table of architectures: for each name that a GGUF file may give, its family and its departures from Llama."""

from collections.abc import Collection
from reprlib import repr as short_repr

from llm_engine.checkpoint.gguf import deepseek, dense, experts, gated_delta, gemma, granite, lfm2, nemotron_h
from llm_engine.checkpoint.gguf.draft import Departure, Draft
from llm_engine.checkpoint.gguf.llama import read_as_llama
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.spec.errors import StartError


class Architecture:
    """A file is read as a Llama's with this `model_type`. Each departure then corrects the draft, in turn."""

    def __init__(self, model_type: str, *departures: Departure) -> None:
        self.model_type = model_type
        self.departures = departures

    def draft(self, hparams: Metadata, vocab_size: int, tensors: Collection[str]) -> Draft:
        """Describe a file with these tensors, or raise `StartError` if its settings cannot be followed."""
        draft = read_as_llama(self.model_type, hparams, vocab_size, tensors)
        for depart in self.departures:
            depart(draft)
        if draft.unfollowed:
            raise hparams.unsupported(next(iter(draft.unfollowed.values())))
        return draft


_QWEN3 = Architecture("qwen3", dense.head_norms)
_QWEN3_MOE = Architecture("qwen3_moe", dense.head_norms, experts.qwen_experts)
_QWEN3_5 = (dense.head_norms, dense.partial_rotation, dense.post_attention_norm)
_GRANITE = (dense.interleaved_rotation, granite.multipliers)
_GEMMA3 = (dense.post_norms, dense.rotation_by_layer_type, gemma.logit_softcap)
_GEMMA4 = (gemma.gemma4_attention, gemma.gemma4_mlps, gemma.layer_inputs, gemma.experts_beside_mlp)
_LFM2 = (dense.head_norms, lfm2.short_convolutions)
_NEMOTRON_H = (dense.interleaved_rotation, nemotron_h.no_rotation, nemotron_h.one_operation_per_layer)
_DEEPSEEK = (deepseek.latent_attention, deepseek.yarn_scale, experts.deepseek_experts)

ARCHITECTURES = {
    "llama": Architecture("llama", dense.interleaved_rotation, dense.mistral, experts.mixtral),
    "mistral3": Architecture("ministral3", dense.interleaved_rotation, dense.ministral3),
    "smollm3": Architecture("smollm3", dense.interleaved_rotation),
    "phi3": Architecture("phi3", dense.phi3, dense.partial_rotation, dense.long_rope),
    "olmo2": Architecture("olmo2", dense.norms_across_heads, dense.post_norms, dense.olmo2),
    "olmoe": Architecture("olmoe", dense.norms_across_heads, experts.experts, experts.not_renormalized),
    "gpt-oss": Architecture("gpt_oss", dense.post_attention_norm, experts.experts, experts.gpt_oss),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe", experts.qwen_experts, experts.not_renormalized),
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3_MOE,
    # For text, the three axes of Qwen3-VL's rotation have the same position, which makes it Qwen3's.
    "qwen3vl": _QWEN3,
    "qwen3vlmoe": _QWEN3_MOE,
    "qwen3next": Architecture("qwen3_5_moe_text", *_QWEN3_5, gated_delta.qwen3_next, experts.qwen_experts),
    "qwen35": Architecture("qwen3_5_text", *_QWEN3_5, gated_delta.qwen3_5),
    "qwen35moe": Architecture("qwen3_5_moe_text", *_QWEN3_5, gated_delta.qwen3_5, experts.qwen_experts),
    "gemma2": Architecture("gemma2", dense.post_norms, gemma.gemma2),
    "gemma3": Architecture("gemma3_text", *_GEMMA3, dense.head_norms, gemma.gemma3),
    "gemma4": Architecture("gemma4_text", *_GEMMA3, *_GEMMA4),
    "granite": Architecture("granite", *_GRANITE),
    "granitemoe": Architecture("granitemoe", *_GRANITE, granite.mixtures),
    "granitehybrid": Architecture("granitemoehybrid", *_GRANITE, granite.hybrid),
    "nemotron_h": Architecture("nemotron_h", *_NEMOTRON_H),
    "nemotron_h_moe": Architecture("nemotron_h", *_NEMOTRON_H, nemotron_h.mixtures),
    "deepseek2": Architecture("deepseek_v3", *_DEEPSEEK, deepseek.family_by_routing),
    "mistral4": Architecture("mistral4", *_DEEPSEEK, deepseek.mistral4),
    "glm4moe": Architecture("glm4_moe", dense.partial_rotation, dense.post_attention_norm, experts.glm),
    "minimax-m2": Architecture("minimax_m2", dense.partial_rotation, dense.norms_across_heads, experts.minimax),
    "lfm2": Architecture("lfm2", *_LFM2, lfm2.names, lfm2.lfm2),
    "lfm2moe": Architecture("lfm2_moe", *_LFM2, lfm2.mixtures, lfm2.names, lfm2.lfm2),
    "lfm3": Architecture("lfm3", *_LFM2, dense.rotation_by_layer_type, lfm2.names, lfm2.lfm3),
}
_NOT_MODELS = {  # what a file of each `general.type` holds, and the remedy
    "adapter": ("an adapter", "merge it into its base model first"),
    "mmproj": ("a vision projector", "give the model's own GGUF file, and keep this one in its folder"),
    "imatrix": ("an importance matrix", "give the model's own GGUF file"),
}


def find_architecture(metadata: Metadata) -> tuple[Architecture, Metadata]:
    """Return the file's architecture and its hyperparameters, or raise `StartError` if it cannot be run."""
    if (file_type := metadata.get("general.type", str, "model")) in _NOT_MODELS:
        content, remedy = _NOT_MODELS[file_type]
        raise StartError(f"{metadata.name} holds {content} and no whole model; {remedy}")
    name = metadata.get("general.architecture", str)
    if name not in ARCHITECTURES:
        remedy = f"use one of {', '.join(ARCHITECTURES)}, or the model's safetensors checkpoint"
        raise metadata.unsupported(f"the architecture {short_repr(name)}", remedy)
    hparams = metadata.under(name)
    if not hparams.get("attention.causal", bool, True):
        raise metadata.unsupported("attention in both directions", "use a decoder-only model")
    return ARCHITECTURES[name], hparams
