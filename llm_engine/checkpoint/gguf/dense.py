"""The dense families, each read as a Llama and then changed where it differs."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from llm_engine.checkpoint.gguf import architectures
from llm_engine.checkpoint.gguf.architectures import FULL, SLIDING, Architecture, Weight, layer_types, read_window
from llm_engine.checkpoint.gguf.metadata import Count, Metadata, Positive
from llm_engine.checkpoint.gguf.model import LONG_ROPE_DIVISORS, ROPE_DIVISORS

Description = tuple[dict[str, Any], Iterable[Weight]]
"""What a model's config.json would hold, and the weights that must go with that."""


@dataclass(frozen=True)
class ModelFile:
    """What the headers of a GGUF model say."""

    architecture: Architecture
    hparams: Metadata
    vocab_size: int
    tensors: Collection[str]

    def as_llama(self, replaced: dict[str, object] | None = None) -> Description:
        """Read the file with these values in place of its own. A None hides a setting that Llama does not have."""
        values = self.hparams.values | {self.hparams.prefix + key: value for key, value in (replaced or {}).items()}
        hparams = replace(self.hparams, values={key: value for key, value in values.items() if value is not None})
        settings = architectures.read_settings(self.architecture, hparams, self.vocab_size, self.tensors)
        return settings, architectures.expected_weights(self.architecture, settings)

    def for_each_layer(self, key: str, kind: Any, *default: Any) -> list[Any]:
        """Return a setting that the file gives once for all layers, or as a list."""
        layers = self.hparams.get("block_count", Count)
        value = self.hparams.get(key, kind | list[kind], *default)
        if layers > len(self.tensors) or (isinstance(value, list) and len(value) != layers):
            raise self.hparams.damaged(f"its {key} and its tensors are not those of {layers:,} layers")
        return value if isinstance(value, list) else [value] * layers


def granite(file: ModelFile) -> Description:
    settings, weights = file.as_llama()
    hparams = file.hparams
    if not hparams.get("rope.scaling.finetuned", bool, True):  # This is how a Granite says that it has no rotation.
        raise hparams.unsupported("a Granite without a rotary embedding")
    return settings | {
        "attention_multiplier": hparams.get("attention.scale", Positive, settings["head_dim"] ** -0.5),
        "embedding_multiplier": hparams.get("embedding_scale", Positive, 1.0),
        "residual_multiplier": hparams.get("residual_scale", Positive, 1.0),
        "logits_scaling": hparams.get("logit_scale", Positive),
    }, weights


def ministral3(file: ModelFile) -> Description:
    settings, weights = file.as_llama({"rope.scaling.yarn_log_multiplier": None})
    rope = settings["rope_parameters"]
    if multiplier := file.hparams.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if beta := file.hparams.get("attention.temperature_scale", float, 0.0):
        original = file.hparams.get("rope.scaling.original_context_length", Count)
        rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    return settings | {"sliding_window": read_window(file.hparams) or None}, weights


def olmo2(file: ModelFile) -> Description:
    """Read an OLMo 2, or with a window an OLMo 3, whose window layers take no rotary scaling."""
    settings, weights = file.as_llama()
    if window := read_window(file.hparams):
        pattern = [(layer + 1) % 4 != 0 for layer in range(settings["num_hidden_layers"])]
        sliding_rope = architectures.unscaled_rope(file.hparams, "rope.freq_base")
        settings = settings | {
            "model_type": "olmo3",
            "sliding_window": window,
            "layer_types": layer_types(file.for_each_layer("attention.sliding_window_pattern", bool, pattern)),
            "rope_parameters": {FULL: settings["rope_parameters"], SLIDING: sliding_rope},
        }
    return settings, _olmo2_weights(weights)


def phi3(file: ModelFile) -> Description:
    """Read a Phi-3. LongRoPE's factors are tensors that divide the frequencies, so the config gets factors of one."""
    settings, weights = file.as_llama({"rope.dimension_count": None, "rope.scaling.attn_factor": None})
    hparams = file.hparams
    head_dim, rope = settings["head_dim"], settings["rope_parameters"]
    rotary_dim = hparams.integer("rope.dimension_count", 2, min(head_dim, 2**16), default=head_dim)
    rope["partial_rotary_factor"] = rotary_dim / head_dim
    settings["sliding_window"] = read_window(hparams) or None
    weights = list(_phi3_weights(weights, settings["num_key_value_heads"] * head_dim))
    if "rope_factors_long.weight" in file.tensors:
        settings["original_max_position_embeddings"] = hparams.get("rope.scaling.original_context_length", Count)
        rope |= {"rope_type": "longrope", "attention_factor": hparams.get("rope.scaling.attn_factor", Positive, 1.0)}
        for length, name in (("short", ROPE_DIVISORS), ("long", LONG_ROPE_DIVISORS)):
            weights.append(Weight(f"rope_factors_{length}.weight", name, (rotary_dim // 2,), suffix=""))
            rope[f"{length}_factor"] = [1.0] * (rotary_dim // 2)
    return settings, weights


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


def _phi3_weights(weights: Iterable[Weight], kv_size: int) -> Iterator[Weight]:
    for weight in weights:
        stored = weight.stored_name.rpartition(".")[2]
        rows, *columns = weight.shape
        if stored == "attn_q":
            yield Weight(f"{weight.stored_name}kv", weight.name.replace("q_", "qkv_"), (rows + 2 * kv_size, *columns))
        elif stored == "ffn_up":
            yield Weight(weight.stored_name, weight.name.replace("up_", "gate_up_"), (2 * rows, *columns))
        elif stored not in ("attn_k", "attn_v", "ffn_gate"):
            yield weight
