"""Qwen3.5, read as a Qwen3 in which gated delta layers then replace most of the attention."""

from collections.abc import Iterable, Iterator
from typing import Any

from llm_engine.checkpoint.gguf.architectures import FULL, Weight
from llm_engine.checkpoint.gguf.metadata import Count, Metadata
from llm_engine.checkpoint.gguf.model import Tiling


def with_recurrent_settings(hparams: Metadata, settings: dict[str, Any]) -> dict[str, Any]:
    """Add the recurrent layers' settings. The file's last blocks may predict further tokens, and are no layers."""
    layers = settings["num_hidden_layers"] - hparams.integer("nextn_predict_layers", 0, default=0)
    interval = hparams.get("full_attention_interval", Count, 4)
    ssm = hparams.under("ssm")
    key_heads, value_heads = ssm.get("group_count", Count), ssm.get("time_step_rank", Count)
    v_size = ssm.get("inner_size", Count)
    rotary_dim = hparams.get("rope.dimension_count", Count)
    if layers < interval or value_heads % key_heads or v_size % value_heads or rotary_dim > settings["head_dim"]:
        raise hparams.damaged("the sizes of its layers contradict each other")
    return settings | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if (index + 1) % interval else FULL for index in range(layers)],
        "linear_conv_kernel_dim": ssm.get("conv_kernel", Count),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": ssm.get("state_size", Count),
        "linear_value_head_dim": v_size // value_heads,
        "rope_parameters": settings["rope_parameters"] | {"partial_rotary_factor": rotary_dim / settings["head_dim"]},
    }


def with_recurrent_weights(weights: Iterable[Weight], settings: dict[str, Any]) -> Iterator[Weight]:
    """Put gated delta layers in place of attention where the settings say so, and add the other layers' gates."""
    for weight in weights:
        block, _, stored = weight.stored_name.rpartition(".")
        if stored == "ffn_norm":
            yield weight._replace(stored_name=f"{block}.post_attention_norm")
        elif ".self_attn." not in weight.name:
            yield weight
        elif settings["layer_types"][index := int(block.removeprefix("blk."))] == FULL:
            yield weight._replace(shape=(2 * weight.shape[0], weight.shape[1])) if stored == "attn_q" else weight
        elif stored == "attn_q":
            for part in _layer_weights(settings):
                yield part._replace(name=f"linear_attn.{part.name}").in_layer(index)


def _layer_weights(settings: dict[str, Any]) -> list[Weight]:
    hidden, dim = settings["hidden_size"], settings["linear_value_head_dim"]
    key_heads, heads = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    qk_size = 2 * key_heads * settings["linear_key_head_dim"]
    channels = qk_size + heads * dim

    def tiling(size: int, first: int = 0, axis: int = 0) -> Tiling | None:
        return Tiling(axis, first, key_heads, size) if heads > key_heads else None

    return [
        Weight("attn_qkv", "in_proj_qkv", (channels, hidden), tiling=tiling(dim, qk_size)),
        Weight("attn_gate", "in_proj_z", (heads * dim, hidden), tiling=tiling(dim)),
        Weight("ssm_beta", "in_proj_b", (heads, hidden), tiling=tiling(1)),
        Weight("ssm_alpha", "in_proj_a", (heads, hidden), tiling=tiling(1)),
        Weight("ssm_conv1d", "conv1d", (channels, settings["linear_conv_kernel_dim"]), tiling=tiling(dim, qk_size)),
        Weight("ssm_a", "A_log", (heads,), tiling=tiling(1), suffix=""),
        Weight("ssm_dt.bias", "dt_bias", (heads,), tiling=tiling(1), suffix=""),
        Weight("ssm_norm", "norm", (dim,)),
        Weight("ssm_out", "out_proj", (hidden, heads * dim), tiling=tiling(dim, axis=1)),
    ]
