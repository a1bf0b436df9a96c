"""Read new weights, from the caller or from a folder, as torch tensors by name. Few need a copy."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llm_engine.checkpoint.files import Checkpoint, read_config
from llm_engine.checkpoint.safetensors.tensor_files import map_tensors
from llm_engine.checkpoint.weight_files import weight_files
from llm_engine.spec.errors import WeightsError

# What DDP, torch.compile, FSDP and activation checkpointing put into names, and what sentence-transformers does.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|0\.auto_model)\.|^0\.model\."
)
# Trainers change these settings, which have no part in what a model computes. The tensors show what is tied.
_IDLE_SETTINGS = re.compile(
    "^_|^output_|^use_cache$|^return_dict$|^architectures$|^tie_word_embeddings$"
    "|dtype|version|token_id|drop|initializer|loss|label|problem_type"
)


def read_named(weights: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> dict[str, Tensor]:
    """Return the tensors of a mapping or of pairs, by their names without those of any wrappers."""
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if not isinstance(pairs, Iterable):
        raise _not_named(weights)
    tensors = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise _not_named(pair)
        name = _WRAPPERS.sub("", pair[0])
        if name in tensors:
            raise WeightsError(f"{name} is given twice")
        tensors[name] = _as_tensor(name, pair[1])
    return tensors


def read_folder(folder: Path, loaded: Checkpoint) -> dict[str, Tensor]:
    """Map the tensors of a checkpoint that has the architecture of `loaded`. Nothing enters the disk cache."""
    if not folder.is_dir():
        raise WeightsError(f"{folder} is not a folder; give one that save_pretrained wrote, or named tensors")
    settings = read_config(str(folder), folder).settings
    if settings.get("quantization_config"):
        raise WeightsError(f"{folder} is quantised; give a checkpoint of floats")
    if settings != loaded.settings and (difference := _difference(json.dumps(settings), json.dumps(loaded.settings))):
        raise WeightsError(f"{folder} has another architecture than {loaded.name}: {difference}; make a new LLM for it")
    files = weight_files(str(folder), folder)
    return read_named({name: tensor for path in files for name, tensor in map_tensors(path).items()})


@lru_cache(maxsize=1)
def _difference(new_settings: str, old_settings: str) -> str | None:
    """Name a setting in which two config.json differ, once Transformers has filled in the defaults."""
    from llm_engine.backends.transformers import load_config

    try:
        new, old = (load_config(json.loads(each)).get_text_config().to_dict() for each in (new_settings, old_settings))
    except Exception as error:  # Transformers rejects a config with errors of many types.
        return f"Transformers cannot read its config.json ({' '.join(str(error).split()):.200})"
    for name in ("model_type", *old):
        if name in new and new[name] != old[name] and not _IDLE_SETTINGS.search(name):
            return f"its {name} is {new[name]!r:.200}, not {old[name]!r:.200}"
    return None


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        value = _from_numpy(name, value)
    tensor = value.detach() if isinstance(value, Tensor) else value
    if type(tensor) is not Tensor:  # A subclass may hold only a shard, or hold its values in a form of its own.
        remedy = "its full_tensor()" if hasattr(tensor, "full_tensor") else "a plain torch tensor or a NumPy array"
        raise WeightsError(f"{name} is a {type(value).__name__}; give {remedy}")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise WeightsError(f"{name} is sparse or on the meta device; give a dense tensor that holds its values")
    # Torch has few operations for 8-bit floats.
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor.resolve_neg()


def _from_numpy(name: str, array: np.ndarray) -> Tensor:
    # Torch takes only arrays that are writable, in this machine's byte order, and without negative strides.
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])
    if array.dtype.name == "bfloat16":  # as JAX has it
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    try:
        return torch.from_numpy(array)
    except TypeError:
        raise WeightsError(f"{name} has the dtype {array.dtype}; give float16, float32 or float64") from None


def _not_named(value: object) -> WeightsError:
    return WeightsError(
        f"expected a folder, a mapping or (name, tensor) pairs, and found a {type(value).__name__}; "
        "give model.state_dict() or model.named_parameters()"
    )
