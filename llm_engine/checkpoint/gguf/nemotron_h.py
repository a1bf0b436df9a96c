"""The ways in which Nemotron-H departs from Llama: each layer is one operation, and no MLP has a gate."""

from llm_engine.checkpoint.gguf import experts, mamba2
from llm_engine.checkpoint.gguf.draft import FULL, KV_HEADS, MLP_SIZE, RECURRENT, Draft, Weight
from llm_engine.checkpoint.gguf.llama import ROTARY_DIM, mlp_weights
from llm_engine.checkpoint.gguf.metadata import Count


def one_operation_per_layer(draft: Draft) -> None:
    """A layer is an MLP if it has a size for one. Of the others, those without KV heads are Mamba-2's."""
    settings, shape = draft.settings, mamba2.read_shape(draft.hparams)
    mixers = draft.layers_without(MLP_SIZE)
    recurrent = [index for index in draft.layers_without(KV_HEADS) if index in mixers]
    feed_forwards = [index for index in draft.all_layers if index not in mixers]
    types = dict.fromkeys(draft.all_layers, "mlp") | dict.fromkeys(mixers, FULL) | dict.fromkeys(recurrent, RECURRENT)
    settings |= {
        "layers_block_type": list(types.values()),
        "layer_norm_epsilon": settings.pop("rms_norm_eps"),
        "mamba_num_heads": shape.heads,
        "mamba_head_dim": shape.head_dim,
        "n_groups": shape.groups,
        "ssm_state_size": shape.state_size,
        "conv_kernel": shape.conv_size,
        "use_conv_bias": draft.has("ssm_conv1d.bias"),
    }
    draft.replace("post_attention_layernorm", [])
    draft.replace("mlp.gate_proj", [])
    draft.replace("mlp.", [], mixers)
    draft.replace("self_attn.", [], feed_forwards)
    draft.replace("self_attn.", shape.weights("mixer", draft.hidden_size), recurrent)
    draft.rename(self_attn="mixer", mlp="mixer", input_layernorm="norm")
    draft.change("output_norm", name="norm_f")


def no_rotation(draft: Draft) -> None:
    """The converter writes a Llama's settings for one all the same."""
    draft.unfollowed.pop(ROTARY_DIM, None)
    del draft.settings["rope_parameters"]


def mixtures(draft: Draft) -> None:
    """Mixtures with DeepSeek's routing replace the MLPs."""
    hparams, settings, hidden = draft.hparams, draft.settings, draft.hidden_size
    if hparams.get("moe_latent_size", int, 0):
        raise hparams.unsupported("experts that work in a latent space", "use a Nemotron without moe_latent_size")
    experts.grouped_routing(draft)
    count, size = settings["n_routed_experts"], hparams.get("expert_feed_forward_length", Count)
    shared_size = hparams.get("expert_shared_feed_forward_length", Count)
    layers = [index for index, kind in enumerate(settings["layers_block_type"]) if kind == "mlp"]
    settings |= {
        "layers_block_type": ["moe" if kind == "mlp" else kind for kind in settings["layers_block_type"]],
        "moe_intermediate_size": size,
        "moe_shared_expert_intermediate_size": shared_size,
    }
    _, *routed = mlp_weights("mixer.experts.{}", hidden, size, "_exps", count)
    _, *shared = mlp_weights("mixer.shared_experts", hidden, shared_size, "_shexp")
    draft.replace("mixer.", [*routed, *shared, Weight("ffn_gate_inp", "mixer.gate", (count, hidden))], layers)
    experts.score_bias(draft, "mixer.gate.e_score_correction_bias", layers)
