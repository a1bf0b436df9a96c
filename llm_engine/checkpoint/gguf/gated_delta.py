"""The ways in which Qwen3.5 and Qwen3-Next depart from Qwen3: gated delta layers replace most of the attention."""

from llm_engine.checkpoint.gguf.draft import FULL, KV_HEADS, RECURRENT, Draft, Weight, parameter
from llm_engine.checkpoint.gguf.metadata import Count
from llm_engine.checkpoint.gguf.model import Share, Tiling


def qwen3_5(draft: Draft) -> None:
    layers = _read_layers(draft)
    draft.replace("self_attn.", _weights(draft, tiled=True), layers)


def qwen3_next(draft: Draft) -> None:
    """Qwen3-Next computes what a Qwen3.5 does. It keeps Transformers' order of heads, and fuses its projections.

    The first files have these as Transformers does. Later ones have Qwen3.5's queries, keys, values and gates.
    """
    layers = _read_layers(draft)
    qkv, gate, beta, decay, *others = _weights(draft, tiled=False)
    heads, hidden = beta.shape
    if draft.has("ssm_in.weight"):
        draft.settings["model_type"] = "qwen3_next"
        projections = [
            Weight("ssm_in", "linear_attn.in_proj_qkvz", (qkv.shape[0] + gate.shape[0], hidden)),
            Weight("ssm_ba", "linear_attn.in_proj_ba", (2 * heads, hidden)),
        ]
    else:
        size = heads // draft.settings["linear_num_key_heads"]  # Each key head has its betas, then its decays.
        beta = beta._replace(stored_name="ssm_ba", share=Share(0, size, 2 * size))
        decay = decay._replace(stored_name="ssm_ba", share=Share(size, size, 2 * size))
        projections = [qkv, gate, beta, decay]
    draft.replace("self_attn.", [*projections, *others], layers)


def _read_layers(draft: Draft) -> list[int]:
    """Add the settings of the recurrent layers and the gates of the others, and return the former."""
    hparams, settings = draft.hparams, draft.settings
    interval = hparams.get("full_attention_interval", Count, 4)
    by_interval = [(index + 1) % interval != 0 for index in draft.all_layers]
    is_recurrent = draft.for_each_layer("attention.recurrent_layers", bool, by_interval)
    layers = [index for index in draft.all_layers if is_recurrent[index]]
    without_heads = draft.layers_without(KV_HEADS) if hparams.has(KV_HEADS) else []
    ssm = hparams.under("ssm")
    key_heads, value_heads = ssm.get("group_count", Count), ssm.get("time_step_rank", Count)
    v_size = ssm.get("inner_size", Count)
    if all(is_recurrent) or value_heads % key_heads or v_size % value_heads or set(without_heads) - set(layers):
        raise hparams.damaged("the sizes of its layers contradict each other")
    settings |= {
        "layer_types": [RECURRENT if recurrent else FULL for recurrent in is_recurrent],
        "linear_conv_kernel_dim": ssm.get("conv_kernel", Count),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": ssm.get("state_size", Count),
        "linear_value_head_dim": v_size // value_heads,
    }
    draft.change("attn_q", shape=(2 * settings["num_attention_heads"] * settings["head_dim"], draft.hidden_size))
    return layers


def _weights(draft: Draft, tiled: bool) -> list[Weight]:
    settings, hidden = draft.settings, draft.hidden_size
    key_heads, heads = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    dim, conv_size = settings["linear_value_head_dim"], settings["linear_conv_kernel_dim"]
    qk_size = 2 * key_heads * settings["linear_key_head_dim"]
    channels = qk_size + heads * dim

    def tiling(size: int, first: int = 0, axis: int = 0) -> Tiling | None:
        return Tiling(axis, first, key_heads, size) if tiled and heads > key_heads else None

    weights = [
        Weight("attn_qkv", "in_proj_qkv", (channels, hidden), tiling=tiling(dim, qk_size)),
        Weight("attn_gate", "in_proj_z", (heads * dim, hidden), tiling=tiling(dim)),
        Weight("ssm_beta", "in_proj_b", (heads, hidden), tiling=tiling(1)),
        Weight("ssm_alpha", "in_proj_a", (heads, hidden), tiling=tiling(1)),
        Weight("ssm_conv1d", "conv1d", (channels, 1, conv_size), tiling=tiling(dim, qk_size)),
        parameter("ssm_a", "A_log", heads, tiling=tiling(1)),
        parameter("ssm_dt.bias", "dt_bias", heads, tiling=tiling(1)),
        Weight("ssm_norm", "norm", (dim,)),
        Weight("ssm_out", "out_proj", (hidden, heads * dim), tiling=tiling(dim, axis=1)),
    ]
    return [weight._replace(name=f"linear_attn.{weight.name}") for weight in weights]
