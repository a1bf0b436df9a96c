"""Read the Mamba-2 layers of any family that has them."""

import math

from llm_engine.families.family import DecoderDraft, NotTuned, check_recurrent_layer
from llm_engine.layers.attention.spec import Attention
from llm_engine.layers.mamba2.spec import Mamba2, StepLimits

LAYER_TYPES = ("full_attention", "linear_attention")


def with_mamba_layers(draft: DecoderDraft, module: str) -> DecoderDraft:
    """Put Mamba-2 in the place of attention where the config says so. `module` is its name within a layer."""

    def mixer(attention: Attention) -> Attention | Mamba2:
        if draft.config.layer_types[attention.layer] != "linear_attention":
            return attention
        mamba, kv_heads = getattr(draft.skeleton.layers[attention.layer], module), attention.kv_heads
        heads, groups = mamba.num_heads, mamba.n_groups
        if heads % max(groups, kv_heads) or (groups > 1 and groups % kv_heads):
            raise NotTuned(f"{heads} Mamba-2 heads in {groups} groups with {kv_heads} KV heads")
        check_recurrent_layer("Mamba-2 layers", attention.head_dim, mamba.conv_kernel_size, mamba.activation)
        least, greatest = map(float, mamba.time_step_limit or (0.0, math.inf))
        return Mamba2(
            layer=attention.layer,
            hidden_size=attention.hidden_size,
            kv_heads=kv_heads,
            heads=heads,
            groups=groups,
            head_dim=mamba.head_dim,
            state_size=mamba.ssm_state_size,
            conv_size=mamba.conv_kernel_size,
            has_conv_bias=bool(mamba.use_conv_bias),
            step_limits=StepLimits(max(0.0, least), greatest if greatest < math.inf else None),
            module=module,
        )

    return draft.replacing(Attention, mixer)
