"""The ways in which the Granites depart from Llama."""

from llm_engine.checkpoint.gguf import experts, mamba2
from llm_engine.checkpoint.gguf.draft import FULL, KV_HEADS, RECURRENT, Draft
from llm_engine.checkpoint.gguf.llama import mlp_weights
from llm_engine.checkpoint.gguf.metadata import Positive, Size

_HAS_ROTATION = "rope.scaling.finetuned"  # A Granite gives the key this meaning.


def multipliers(draft: Draft) -> None:
    hparams = draft.hparams
    draft.settings |= {
        "attention_multiplier": hparams.get("attention.scale", Positive, draft.settings["head_dim"] ** -0.5),
        "embedding_multiplier": hparams.get("embedding_scale", Positive, 1.0),
        "residual_multiplier": hparams.get("residual_scale", Positive, 1.0),
        "logits_scaling": hparams.get("logit_scale", Positive, 1.0),
    }
    if not hparams.get(_HAS_ROTATION, bool, True):
        draft.unfollowed[_HAS_ROTATION] = "a Granite without a rotary embedding"


def mixtures(draft: Draft) -> None:
    """Experts replace the MLPs. A shared one may stand beside them."""
    experts.experts(draft)
    settings = draft.settings
    settings["num_local_experts"] = settings.pop("num_experts")
    settings["intermediate_size"] = settings.pop("moe_intermediate_size")
    settings["shared_intermediate_size"] = draft.hparams.get("expert_shared_feed_forward_length", Size, 0)
    draft.change("ffn_gate_inp", name="mlp.router")
    draft.rename(mlp="block_sparse_moe")
    if size := settings["shared_intermediate_size"]:
        settings["model_type"] = "granitemoeshared"
        draft.add(mlp_weights("shared_mlp", draft.hidden_size, size, "_shexp"))


def hybrid(draft: Draft) -> None:
    """The layers without KV heads are Mamba-2's. Without experts, the MLP has the names of a shared one."""
    settings, hidden = draft.settings, draft.hidden_size
    if draft.hparams.get("expert_count", int, 0):
        mixtures(draft)
    else:
        settings |= {"num_local_experts": 0, "shared_intermediate_size": settings["intermediate_size"]}
        draft.rename(mlp="shared_mlp")
    layers, shape = draft.layers_without(KV_HEADS), mamba2.read_shape(draft.hparams)
    expansion, remainder = divmod(shape.heads * shape.head_dim, hidden)
    if remainder:
        raise draft.hparams.unsupported("a Granite whose Mamba channels are no multiple of its hidden size")
    settings |= {
        "model_type": "granitemoehybrid",
        "layer_types": [RECURRENT if index in layers else FULL for index in draft.all_layers],
        "position_embedding_type": "rope" if draft.follow(_HAS_ROTATION, bool, True) else "nope",
        "mamba_expand": expansion,
        "mamba_n_heads": shape.heads,
        "mamba_d_head": shape.head_dim,
        "mamba_n_groups": shape.groups,
        "mamba_d_state": shape.state_size,
        "mamba_d_conv": shape.conv_size,
        "mamba_conv_bias": draft.has("ssm_conv1d.bias"),
    }
    draft.replace("self_attn.", shape.weights("mamba", hidden), layers)
