"""The ways in which the families with latent attention depart from Llama."""

from llm_engine.families.family import DecoderDraft, NotTuned
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.latent_attention.spec import LatentAttention, expansions
from llm_engine.spec.errors import StartError


def latent_attention(draft: DecoderDraft) -> DecoderDraft:
    """Every attention is latent. Its two norms keep an epsilon of their own, whatever the config says."""

    def latent(attention: Attention) -> LatentAttention:
        module = draft.skeleton.layers[attention.layer].self_attn
        turning = 2 * len(draft.decoder.rotaries[attention.rotary].inverse_frequencies)
        if turning != module.qk_rope_head_dim or not turning:
            raise NotTuned(f"a rotation of {turning} channels for rotary keys of {module.qk_rope_head_dim}")
        return LatentAttention(
            layer=attention.layer,
            hidden_size=attention.hidden_size,
            heads=attention.heads,
            rank=module.kv_lora_rank,
            query_rank=module.q_lora_rank,
            key_dim=module.qk_nope_head_dim,
            rotary_dim=module.qk_rope_head_dim,
            value_dim=module.v_head_dim,
            scale=attention.scale,
            rotary=attention.rotary,
            # DeepSeek V2 always interleaves, and has no such setting.
            interleaved=bool(getattr(draft.config, "rope_interleave", True)),
            norm_eps=module.kv_a_layernorm.variance_epsilon,
            query_scaling=attention.query_scaling,
        )

    draft = draft.replacing(Attention, latent)
    _check_expansions(draft)
    return draft


def _check_expansions(draft: DecoderDraft) -> None:
    """Name the tensor that the checkpoint has, or should have, before the check of all weights names a view of it."""
    checkpoint, prefix = draft.checkpoint, draft.decoder.weight_prefix
    for name, (shape, views) in expansions(draft.decoder.operations).items():
        tensor, stored = f"{prefix}{name}.weight", checkpoint.tensors.get(f"{prefix}{name}.weight")
        has_views = all(f"{prefix}{view}.weight" in checkpoint.tensors for view in views)
        if checkpoint.tensors and not (stored or has_views):
            raise StartError(f"{checkpoint.name} is incomplete: it has no tensor {tensor}; download it again")
        if stored and (stored.shape != shape or not has_views):
            raise StartError(
                f"{checkpoint.name} has {tensor} of the shape {list(stored.shape)}, which its config.json does not "
                "state by num_attention_heads, qk_nope_head_dim, v_head_dim and kv_lora_rank; use the config that "
                "belongs to these weights"
            )
