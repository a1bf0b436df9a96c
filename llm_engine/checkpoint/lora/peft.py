"""This module reads a LoRA adapter as PEFT saves it, and refuses what would not give PEFT's output."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize

from llm_engine.checkpoint.json_files import read_json
from llm_engine.checkpoint.lora.content import MAX_RANK, LowRank, Updates
from llm_engine.checkpoint.lora.source import CONFIG_FILE, WEIGHTS_FILE
from llm_engine.spec.errors import StartError

T = TypeVar("T")

_MERGE = "merge it into its base model with PEFT's merge_and_unload, and serve that"
_VARIANTS = (  # Each of these settings, if it is set, changes what the adapter computes.
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # values of init_lora_weights
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(?:\.default)?\.weight")
_TEXT_MODEL = re.compile(r"^((model|language_model)\.)+")
_OTHER_MODALITY = re.compile(
    r"(^|\.)(visual|(vision|audio)_(tower|model)|multi_modal_projector|embed_(vision|audio))\."
)
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16}


class LoraConfig(msgspec.Struct):
    """These are the settings of `adapter_config.json` that a plain LoRA's output depends on, with PEFT's defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base model


def read_config(source: str, folder: Path) -> LoraConfig:
    """Return an adapter's settings, or raise StartError unless it is a plain LoRA."""
    settings = read_json(folder / CONFIG_FILE)
    if (kind := settings.get("peft_type")) != "LORA":
        raise StartError(f"{source} has the peft_type {kind!r:.40}, and only LORA is supported; {_MERGE}")
    if variant := next((name for name in _VARIANTS if settings.get(name)), None):
        raise StartError(f"{source} sets {variant}, which is not supported; {_MERGE}")
    if (start := str(settings.get("init_lora_weights")).lower()).startswith(_CHANGES_BASE):
        raise StartError(
            f"{source} has the init_lora_weights {start!r:.40}, which changes the base model's weights; "
            f"save it as a plain LoRA, or {_MERGE}"
        )
    try:
        config = msgspec.convert(settings, LoraConfig, strict=False)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            re.compile(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise StartError(f"{folder / CONFIG_FILE} is not valid ({error}); correct it") from error
    return config


def read_updates(source: str, folder: Path, model: str, shapes: Mapping[str, tuple[int, ...]]) -> Updates:
    """Read an adapter for `model`. `shapes` holds [outputs, inputs] of each matrix that an adapter may change."""
    config, updates = read_config(source, folder), {}
    for module, factors in _read_factors(source, folder).items():
        name = _TEXT_MODEL.sub("", module)
        if name not in shapes:
            if re.search(r"^(lm_head|embed_tokens)|\.experts(\.|$)", name):
                raise StartError(f"{source} adapts {name}, which is not supported; {_MERGE}")
            raise StartError(f"{source} adapts {name!r:.200}, which {model} lacks; {_other_base(config)}")
        rank, (outputs, inputs) = _for_module(config.rank_pattern, module, config.r), shapes[name]
        if not 0 < rank <= MAX_RANK:
            raise StartError(f"{source} has the rank {rank:,}, which is not from 1 to {MAX_RANK}; {_MERGE}")
        if len(factors) < 2:
            raise StartError(f"{source} is incomplete: {name} has only its lora_{min(factors)}; save it again")
        down, up = factors["A"], factors["B"]
        if (up.shape[:1], down.shape[1:]) != ((outputs,), (inputs,)):
            raise StartError(f"{source} does not fit the shape of {name} in {model}; {_other_base(config)}")
        if (up.shape[1:], down.shape[:1]) != ((rank,), (rank,)):
            raise StartError(
                f"{name} of {source} has the rank {len(down)}, but its {CONFIG_FILE} says {rank}; "
                "use the config that belongs to these weights"
            )
        alpha = _for_module(config.alpha_pattern, module, config.lora_alpha)
        up = up * np.float32(alpha / (math.sqrt(rank) if config.use_rslora else rank))
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise StartError(f"{name} of {source} holds values that are not finite; use an earlier checkpoint")
        updates[name] = LowRank(rank, down.data.cast("B"), up.data.cast("B"))
    if not updates:
        raise StartError(f"{source} adapts no layer of a text model; save it again with PEFT's save_pretrained")
    return updates


def _read_factors(source: str, folder: Path) -> dict[str, dict[str, NDArray[np.float32]]]:
    """Return the matrices "A" and "B" by the name of their module. Those for images and sound are left out."""
    path = folder / WEIGHTS_FILE
    try:
        tensors = deserialize(path.read_bytes())
    except (SafetensorError, OSError) as error:
        raise StartError(f"{path} is damaged or cut short ({error}); save it or download it again") from error
    factors: dict[str, dict[str, NDArray[np.float32]]] = defaultdict(dict)
    for name, tensor in sorted(tensors):
        if _OTHER_MODALITY.search(name):
            continue
        if not (match := _FACTOR.fullmatch(name)):
            raise StartError(f"{source} holds {name!r:.200}: {_kind_of_tensor(name)} is not supported; {_MERGE}")
        factors[match["module"]][match["side"]] = _as_float32(path, tensor)
    return factors


def _kind_of_tensor(name: str) -> str:
    if "lora_embedding" in name or ".base_layer.weight" in name:
        return "adapting embed_tokens or lm_head"
    return "training biases" if name.endswith(".bias") else "modules_to_save"


def _as_float32(path: Path, tensor: dict[str, Any]) -> NDArray[np.float32]:
    if tensor["dtype"] == "BF16":
        values = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
    elif tensor["dtype"] in _FLOATS:
        values = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).astype(np.float32, copy=False)
    else:
        raise StartError(f"{path} holds {tensor['dtype']} tensors; save it in float32, bfloat16 or float16")
    return values.reshape(tensor["shape"])


def _for_module(patterns: Mapping[str, T] | None, module: str, default: T) -> T:
    """Return the value of the first pattern that matches the last parts of the module's name."""
    return next((value for key, value in (patterns or {}).items() if re.match(rf"(.*\.)?({key})$", module)), default)


def _other_base(config: LoraConfig) -> str:
    base = config.base_model_name_or_path
    return f"it was made for {base!r:.200}" if base else "give an adapter that was made for this model"
