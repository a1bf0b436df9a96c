"""Read a LoRA adapter as PEFT saves it, and refuse what would not give PEFT's output."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, deserialize, safe_open

from llm_engine.checkpoint.heads import other_task_error
from llm_engine.checkpoint.json_files import read_json
from llm_engine.checkpoint.lora.content import MAX_RANK, LowRank, Updates
from llm_engine.checkpoint.lora.source import CONFIG_FILE, WEIGHTS_FILE
from llm_engine.checkpoint.lora.stacks import ColumnLayout, Factors
from llm_engine.checkpoint.lora.targets import MERGE, Target, Targets
from llm_engine.spec.errors import StartError

T = TypeVar("T")

_VARIANTS = (  # Each of these settings, if it is set, changes what the adapter computes.
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "trainable_token_indices",
)
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")  # values of init_lora_weights
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")  # values of task_type
_FACTOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<side>[AB])(?:\.default)?\.weight")
_VISION = re.compile(r"(^|\.)(visual|vision_(tower|model|embedder)|multi_modal_projector|connector|embed_vision)\.")
_AUDIO = re.compile(r"(^|\.)(audio_(tower|model)|embed_audio)\.")
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16}


class _StatedLayout(msgspec.Struct):
    up_layout: ColumnLayout | None = msgspec.field(default=None, name="lora_B_layout")


class _FusedExperts(_StatedLayout):
    """Unsloth's record of how it has stacked the experts' factors."""

    down_layout: Literal["grouped_by_expert"] | None = msgspec.field(default=None, name="lora_A_layout")
    parameters: dict[str, _StatedLayout] = {}


class LoraConfig(_StatedLayout):
    """The settings of `adapter_config.json` that a plain LoRA's output depends on, with PEFT's defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    target_parameters: list[str] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base model
    task_type: str | None = None
    unsloth_fused_expert_lora: _FusedExperts | None = None
    peft_version: str | None = None  # It has been recorded since 0.18.

    @property
    def is_before_0_19(self) -> bool:
        return self.peft_version is None or self.peft_version.startswith("0.18.")

    def layout_of(self, parameter: str) -> ColumnLayout:
        """Return the order of the columns of B for a stack of experts. The most specific statement counts."""
        record = self.unsloth_fused_expert_lora or _FusedExperts()
        return record.parameters.get(parameter, record).up_layout or record.up_layout or self.up_layout or "rank_major"


def read_config(source: str, folder: Path) -> LoraConfig:
    """Return an adapter's settings, or raise StartError unless it is a plain LoRA."""
    settings = read_json(folder / CONFIG_FILE)
    if (kind := settings.get("peft_type")) != "LORA":
        raise StartError(f"{source} has the peft_type {kind!r:.40}, and only LORA is supported; {MERGE}")
    if (task := settings.get("task_type")) in _OTHER_TASKS:
        raise other_task_error(source, f"its task_type {task}")
    if variant := next((name for name in _VARIANTS if settings.get(name)), None):
        raise StartError(f"{source} sets {variant}, which is not supported; {MERGE}")
    if (start := str(settings.get("init_lora_weights")).lower()).startswith(_CHANGES_BASE):
        raise StartError(
            f"{source} has the init_lora_weights {start!r:.40}, which changes the base model's weights; "
            f"save it as a plain LoRA, or {MERGE}"
        )
    try:
        config = msgspec.convert(settings, LoraConfig, strict=False)
        for pattern in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            re.compile(pattern)
    except (msgspec.ValidationError, re.error) as error:
        raise StartError(f"{folder / CONFIG_FILE} is not valid ({error}); correct it") from error
    return config


def check_adapter(source: str, folder: Path) -> LoraConfig:
    """Return an adapter's settings, or raise StartError if they or its tensors' names rule it out for any model."""
    config, path = read_config(source, folder), folder / WEIGHTS_FILE
    with _reading(path), safe_open(path, "numpy") as file:
        for name in sorted(file.keys()):
            _as_factor(source, name)
    return config


def read_updates(source: str, folder: Path, targets: Targets) -> Updates:
    """Read an adapter for the model that has these targets, or raise StartError."""
    config, updates = read_config(source, folder), {}
    if config.task_type == "FEATURE_EXTRACTION" and not targets.embeds:
        raise StartError(
            f"{source} was made for embeddings (its task_type is FEATURE_EXTRACTION), but {targets.model} generates; "
            "give it a base that sentence-transformers has saved"
        )
    path = folder / WEIGHTS_FILE
    with _reading(path):
        tensors = dict(deserialize(path.read_bytes()))
    if targets.takes_images:
        _check_leaves_images_alone(source, tensors)
    for target in targets.of(_read_factors(source, path, tensors), config.layout_of, config.is_before_0_19):
        _check_fits(source, config, targets, target)
        updates[target.name] = _scaled(source, config, target)
    if not updates:
        raise StartError(f"{source} adapts no layer of a text model; save it again with PEFT's save_pretrained")
    return updates


def _check_leaves_images_alone(source: str, tensors: Mapping[str, dict[str, Any]]) -> None:
    """Refuse an adapter that changes the vision tower. Training on text alone leaves each B there at zero."""
    for name in sorted(filter(_VISION.search, tensors)):
        if ".lora_A." not in name and np.frombuffer(tensors[name]["data"], np.uint8).any():
            raise StartError(
                f"{source} adapts the vision tower ({name!r:.200}), which is not supported; "
                f"give --max-images 0 to serve it for text alone, or {MERGE}"
            )


def _check_fits(source: str, config: LoraConfig, targets: Targets, target: Target) -> None:
    name, model = target.name, targets.model
    if name.startswith(("lm_head", "embed_tokens")):
        raise StartError(f"{source} adapts {name:.200}, which is not supported; {MERGE}")
    if name not in targets.shapes:
        raise StartError(f"{source} adapts {target.module!r:.200}, which {model} lacks; {_other_base(config)}")
    if (len(target.up), target.down.shape[1]) != targets.shapes[name]:
        raise StartError(f"{source} does not fit the shape of {name} in {model}; {_other_base(config)}")


def _scaled(source: str, config: LoraConfig, target: Target) -> LowRank:
    """Check a target's rank and values, and fold its scale into `up`."""
    name, module, down, up = target
    keys = (module, f"{module}.weight") if config.target_parameters else (module,)
    rank = _for_module(config.rank_pattern, keys, config.r)
    if not 0 < rank <= MAX_RANK:
        raise StartError(f"{source} has the rank {rank:,}, which is not from 1 to {MAX_RANK}; {MERGE}")
    if not len(down) == up.shape[1] == rank:
        raise StartError(
            f"{name} of {source} has the rank {len(down)}, but its {CONFIG_FILE} says {rank}; "
            "use the config that belongs to these weights"
        )
    alpha = _for_module(config.alpha_pattern, keys, config.lora_alpha)
    up = np.multiply(up, np.float32(alpha / (math.sqrt(rank) if config.use_rslora else rank)), order="C")
    if not (np.isfinite(down).all() and np.isfinite(up).all()):
        raise StartError(f"{name} of {source} holds values that are not finite; use an earlier checkpoint")
    return LowRank(rank, down.data.cast("B"), up.data.cast("B"))


def _read_factors(source: str, path: Path, tensors: Mapping[str, dict[str, Any]]) -> dict[str, Factors]:
    """Return the factors by the name of their module. Those for images and sound are left out."""
    factors: dict[str, dict[str, NDArray[np.float32]]] = defaultdict(dict)
    for name, tensor in sorted(tensors.items()):
        if not (match := _as_factor(source, name)):
            continue
        if len(tensor["shape"]) not in ((2, 3) if match["side"] == "B" else (2,)):
            raise StartError(f"{source} adapts {match['module']!r:.200}, which is no linear layer; {MERGE}")
        factors[match["module"]][match["side"]] = _as_float32(path, tensor)
    for module, sides in factors.items():
        if len(sides) < 2:
            raise StartError(f"{source} is incomplete: {module!r:.200} has only its lora_{min(sides)}; save it again")
    return {module: Factors(sides["A"], sides["B"]) for module, sides in factors.items()}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise StartError(f"{path} is damaged or cut short ({error}); save it or download it again") from error


def _as_factor(source: str, name: str) -> re.Match[str] | None:
    """Return the module and the side of a factor, or None for a tensor of another modality. Refuse any other."""
    if _VISION.search(name) or _AUDIO.search(name):
        return None
    if not (match := _FACTOR.fullmatch(name)):
        raise StartError(f"{source} holds {name!r:.200}: {_kind_of_tensor(name)} is not supported; {MERGE}")
    return match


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


def _for_module(patterns: Mapping[str, T] | None, names: Sequence[str], default: T) -> T:
    """Return the value of the first pattern that matches the last parts of one of a module's names."""
    for pattern, value in (patterns or {}).items():
        if any(re.match(rf"(.*\.)?({pattern})$", name) for name in names):
            return value
    return default


def _other_base(config: LoraConfig) -> str:
    base = config.base_model_name_or_path
    return f"it was made for {base!r:.200}" if base else "give an adapter that was made for this model"
