"""A GGUF file of these dense families is read as a Llama's, and this module then makes the family's own changes."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta

from llm_engine.checkpoint.gguf.architectures import (
    Architecture,
    Count,
    Positive,
    Weight,
    expected_weights,
    read_settings,
)
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.records import LONG_ROPE_DIVISORS, ROPE_DIVISORS

Description = tuple[dict[str, Any], Iterable[Weight]]
"""This is what a model's config.json would hold, and the weights that must go with that."""

_Window = Annotated[int, Meta(ge=0)]  # 0 stands for none


@dataclass(frozen=True)
class ModelFile:
    """This is what the headers of a GGUF model say."""

    architecture: Architecture
    stated: Metadata
    vocab_size: int
    tensors: Collection[str]

    def as_llama(self, replaced: dict[str, object] | None = None) -> Description:
        """Read the file with these values in place of its own. A None hides a setting that Llama does not have."""
        values = self.stated.values | {self.stated.prefix + key: value for key, value in (replaced or {}).items()}
        stated = replace(self.stated, values={key: value for key, value in values.items() if value is not None})
        settings = read_settings(self.architecture, stated, self.vocab_size, self.tensors)
        return settings, expected_weights(self.architecture, settings)

    def for_each_layer(self, key: str, kind: Any, *default: Any) -> list[Any]:
        """Return a setting that the file gives once for all layers, or as a list."""
        layers, value = self.stated.get("block_count", Count), self.stated.get(key, kind | list[kind], *default)
        if layers > len(self.tensors) or (isinstance(value, list) and len(value) != layers):
            raise self.stated.damaged(f"its {key} and its tensors are not those of {layers:,} layers")
        return value if isinstance(value, list) else [value] * layers


def granite(file: ModelFile) -> Description:
    (settings, weights), stated = file.as_llama(), file.stated
    if not stated.get("rope.scaling.finetuned", bool, True):  # This is how a Granite says that it has no rotation.
        raise stated.unsupported("a Granite without a rotary embedding")
    return settings | {
        "attention_multiplier": stated.get("attention.scale", Positive, settings["head_dim"] ** -0.5),
        "embedding_multiplier": stated.get("embedding_scale", Positive, 1.0),
        "residual_multiplier": stated.get("residual_scale", Positive, 1.0),
        "logits_scaling": stated.get("logit_scale", Positive),
    }, weights


def ministral3(file: ModelFile) -> Description:
    settings, weights = file.as_llama({"rope.scaling.yarn_log_multiplier": None})
    rope, stated = settings["rope_parameters"], file.stated
    if multiplier := stated.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if beta := stated.get("attention.temperature_scale", float, 0.0):
        original = stated.get("rope.scaling.original_context_length", Count)
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    return settings | {"sliding_window": stated.get("attention.sliding_window", _Window, 0) or None}, weights


def olmo2(file: ModelFile) -> Description:
    """A file that states a window is an OLMo 3, whose window layers take no rotary scaling."""
    settings, weights = file.as_llama()
    if window := file.stated.get("attention.sliding_window", _Window, 0):
        pattern = [(layer + 1) % 4 != 0 for layer in range(settings["num_hidden_layers"])]
        slides = file.for_each_layer("attention.sliding_window_pattern", bool, pattern)
        unscaled = {"rope_type": "default", "rope_theta": settings["rope_parameters"]["rope_theta"]}
        settings = settings | {
            "model_type": "olmo3",
            "sliding_window": window,
            "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
            "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": unscaled},
        }
    return settings, _olmo2_weights(weights)


def phi3(file: ModelFile) -> Description:
    """LongRoPE's factors are tensors, so the config gets factors of one, and the tensors divide its frequencies."""
    settings, weights = file.as_llama({"rope.dimension_count": None, "rope.scaling.attn_factor": None})
    stated, head_dim = file.stated, settings["head_dim"]
    rotated = stated.get("rope.dimension_count", Annotated[int, Meta(ge=2, le=min(head_dim, 2**16))], head_dim)
    rope, factors = settings["rope_parameters"], list[Weight]()
    rope["partial_rotary_factor"] = rotated / head_dim
    settings["sliding_window"] = stated.get("attention.sliding_window", _Window, 0) or None
    if "rope_factors_long.weight" in file.tensors:
        settings["original_max_position_embeddings"] = stated.get("rope.scaling.original_context_length", Count)
        rope |= {"rope_type": "longrope", "attention_factor": stated.get("rope.scaling.attn_factor", Positive, 1.0)}
        for length, name in (("short", ROPE_DIVISORS), ("long", LONG_ROPE_DIVISORS)):
            factors.append(Weight(f"rope_factors_{length}.weight", name, (rotated // 2,), suffix=""))
            rope[f"{length}_factor"] = [1.0] * (rotated // 2)
    return settings, [*_phi3_weights(weights, settings["num_key_value_heads"] * head_dim), *factors]


def _olmo2_weights(weights: Iterable[Weight]) -> Iterator[Weight]:
    for weight in weights:
        block, _, stored = weight.stored_name.rpartition(".")
        layer = block.replace("blk", "layers")
        if stored == "attn_norm":
            yield Weight(f"{block}.post_ffw_norm", f"{layer}.post_feedforward_layernorm", weight.shape)
        elif stored == "ffn_norm":
            yield Weight(f"{block}.post_attention_norm", f"{layer}.post_attention_layernorm", weight.shape)
        else:
            yield weight
        if stored in ("attn_q", "attn_k"):
            yield Weight(f"{block}.{stored}_norm", weight.name.replace("_proj", "_norm"), weight.shape[:1])


def _phi3_weights(weights: Iterable[Weight], keys: int) -> Iterator[Weight]:
    for weight in weights:
        stored, (rows, *columns) = weight.stored_name.rpartition(".")[2], weight.shape
        if stored == "attn_q":
            yield Weight(f"{weight.stored_name}kv", weight.name.replace("q_", "qkv_"), (rows + 2 * keys, *columns))
        elif stored == "ffn_up":
            yield Weight(weight.stored_name, weight.name.replace("up_", "gate_up_"), (2 * rows, *columns))
        elif stored not in ("attn_k", "attn_v", "ffn_gate"):
            yield weight
