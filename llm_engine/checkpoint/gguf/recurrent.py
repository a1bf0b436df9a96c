"""A GGUF file of Qwen3.5 is read as one of Qwen3, and this module then adds what its gated delta layers change."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from msgspec import Meta

from llm_engine.checkpoint.gguf.architectures import Count, Weight
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.records import Tiling

_LINEAR, _FULL = "linear_attention", "full_attention"


def with_recurrent_settings(stated: Metadata, settings: dict[str, Any]) -> dict[str, Any]:
    """Add the recurrent layers' settings. The file's last blocks may predict further tokens, and are no layers."""
    layers = settings["num_hidden_layers"] - stated.get("nextn_predict_layers", Annotated[int, Meta(ge=0)], 0)
    interval, ssm = stated.get("full_attention_interval", Count, 4), stated.under("ssm")
    key_heads, value_heads = ssm.get("group_count", Count), ssm.get("time_step_rank", Count)
    values, rotated = ssm.get("inner_size", Count), stated.get("rope.dimension_count", Count)
    if layers < interval or value_heads % key_heads or values % value_heads or rotated > settings["head_dim"]:
        raise stated.damaged("the sizes of its layers contradict each other")
    return settings | {
        "num_hidden_layers": layers,
        "layer_types": [_LINEAR if (index + 1) % interval else _FULL for index in range(layers)],
        "linear_conv_kernel_dim": ssm.get("conv_kernel", Count),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": ssm.get("state_size", Count),
        "linear_value_head_dim": values // value_heads,
        "rope_parameters": settings["rope_parameters"] | {"partial_rotary_factor": rotated / settings["head_dim"]},
    }


def with_recurrent_weights(weights: Iterable[Weight], settings: dict[str, Any]) -> Iterator[Weight]:
    """Put gated delta layers in place of attention where the settings say so, and add the other layers' gates."""
    for weight in weights:
        block, _, stored = weight.stored_name.rpartition(".")
        if stored == "ffn_norm":
            yield weight._replace(stored_name=f"{block}.post_attention_norm")
        elif ".self_attn." not in weight.name:
            yield weight
        elif settings["layer_types"][index := int(block.removeprefix("blk."))] == _FULL:
            yield weight._replace(shape=(2 * weight.shape[0], weight.shape[1])) if stored == "attn_q" else weight
        elif stored == "attn_q":
            for each in _layer_weights(settings):
                name = f"layers.{index}.linear_attn.{each.name}"
                yield each._replace(stored_name=f"{block}.{each.stored_name}", name=name)


def _layer_weights(settings: dict[str, Any]) -> list[Weight]:
    hidden, dim = settings["hidden_size"], settings["linear_value_head_dim"]
    key_heads, heads = settings["linear_num_key_heads"], settings["linear_num_value_heads"]
    keys = 2 * key_heads * settings["linear_key_head_dim"]  # the rows of the queries and the keys
    channels = keys + heads * dim

    def tiling(size: int, first: int = 0, axis: int = 0) -> Tiling | None:
        return Tiling(axis, first, key_heads, size) if heads > key_heads else None

    return [
        Weight("attn_qkv", "in_proj_qkv", (channels, hidden), tiling=tiling(dim, keys)),
        Weight("attn_gate", "in_proj_z", (heads * dim, hidden), tiling=tiling(dim)),
        Weight("ssm_beta", "in_proj_b", (heads, hidden), tiling=tiling(1)),
        Weight("ssm_alpha", "in_proj_a", (heads, hidden), tiling=tiling(1)),
        Weight("ssm_conv1d", "conv1d", (channels, settings["linear_conv_kernel_dim"]), tiling=tiling(dim, keys)),
        Weight("ssm_a", "A_log", (heads,), tiling=tiling(1), suffix=""),
        Weight("ssm_dt.bias", "dt_bias", (heads,), tiling=tiling(1), suffix=""),
        Weight("ssm_norm", "norm", (dim,)),
        Weight("ssm_out", "out_proj", (hidden, heads * dim), tiling=tiling(dim, axis=1)),
    ]
