"""This module learns what it can of a checkpoint from its files alone, without torch or Transformers."""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

from llm_engine.checkpoint.fused_experts import ExpertView
from llm_engine.checkpoint.gguf.blocks import BLOCK_TYPES
from llm_engine.checkpoint.gguf.names import gguf_files
from llm_engine.checkpoint.gguf.records import ROPE_DIVISORS
from llm_engine.checkpoint.gguf.weights import GGUFWeights
from llm_engine.checkpoint.quantization_config import read_schemes
from llm_engine.checkpoint.safetensors_files import QuantizedModule, read_headers
from llm_engine.checkpoint.tensors import TensorHeader
from llm_engine.disk_cache import cached_value
from llm_engine.spec.errors import StartError


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint is described in the terms of Transformers, whatever the format of its files."""

    name: str  # as the user gave it
    folder: Path  # or a GGUF model's first file
    settings: dict[str, Any]  # config.json
    tensors: dict[str, TensorHeader]
    weights_id: str
    quantized: dict[str, QuantizedModule] = field(default_factory=dict)  # of safetensors files, by module
    gguf: GGUFWeights | None = None
    views: dict[str, ExpertView] = field(default_factory=dict)  # the tensors that are parts of a fused one


class IsAdapterError(StartError):
    """What was taken for a whole model is an adapter. The planner then looks for its base."""


def check_not_adapter(name: str, files: Collection[str]) -> None:
    if "adapter_config.json" in files and "config.json" not in files:
        raise IsAdapterError(f"{name} is an adapter, not a whole model")


def open_checkpoint(name: str, folder: Path) -> Checkpoint:
    """Read the headers in a folder or a GGUF file. Raise `StartError` if they are damaged or not supported."""
    if folder.is_file():
        return _open_gguf(name, folder)
    check_not_adapter(name, os.listdir(folder) if folder.is_dir() else ())
    settings = read_json(folder / "config.json")
    check_supported(name, settings)
    files, schemes = _checked_weight_files(name, folder), read_schemes(name, settings)
    tensors, quantized, views = read_headers(name, files, schemes, settings.get("model_type"))
    _check_sizes(name, settings, tensors)
    # The same bytes are other weights under another scheme.
    return Checkpoint(name, folder, settings, tensors, _weights_id(files, *map(repr, schemes)), quantized, views=views)


def weight_files(folder: Path) -> list[Path]:
    """List the files that hold the weights, whether or not they exist."""
    if folder.is_file():
        return gguf_files(folder)
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or raise `StartError`."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartError(f"cannot read {path} ({error.strerror}); give a checkpoint in Transformers format") from error
    except (ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON ({error}); correct it or download it again") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} does not hold a JSON object; correct it or download it again")
    return content


def check_supported(name: str, settings: dict[str, Any]) -> None:
    """Raise `StartError` if config.json alone shows that the model cannot run."""
    read_schemes(name, settings)
    if settings.get("is_encoder_decoder"):
        raise StartError(f"{name} is an encoder-decoder model, which is not supported; use a decoder-only model")


def _open_gguf(name: str, path: Path) -> Checkpoint:
    weights = GGUFWeights(path)
    tensors = {
        tensor: TensorHeader(each.type, each.shape, BLOCK_TYPES[each.type].format if each.type in BLOCK_TYPES else None)
        for tensor, each in weights.model.tensors.items()
        if tensor != ROPE_DIVISORS
    }
    return Checkpoint(name, path, weights.model.settings, tensors, _weights_id(gguf_files(path)), gguf=weights)


def _checked_weight_files(name: str, folder: Path) -> list[Path]:
    try:
        files = weight_files(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartError(f"model.safetensors.index.json of {name} is damaged; download it again") from error
    missing = [path.name for path in files if not path.exists()]
    if not files or missing == ["model.safetensors"]:
        raise StartError(
            f"{name} has no safetensors weights (pickle files are not read); "
            "convert it with Transformers' save_pretrained"
        )
    if missing:
        raise StartError(f"{name} is incomplete: {missing[0]} is missing; download it again")
    return files


def _check_sizes(name: str, settings: dict[str, Any], tensors: dict[str, TensorHeader]) -> None:
    """Refuse sizes that these tensors cannot have, before Transformers spends time and memory on building them."""
    text = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings
    longest = max((size for each in tensors.values() for size in each.shape), default=0)
    for setting, most in {"num_hidden_layers": len(tensors), "hidden_size": longest, "head_dim": longest}.items():
        if isinstance(claimed := text.get(setting), int) and claimed > most:
            raise StartError(
                f"config.json of {name} has the {setting} {claimed:,}, which is more than its tensors hold; "
                "use the config that belongs to these weights"
            )


def _weights_id(files: list[Path], *more: str) -> str:
    return sha256(" ".join([*map(_content_hash, files), *more]).encode()).hexdigest()


def _content_hash(path: Path) -> str:
    """Return the file's SHA-256, so that a folder and the hub agree on the name of the same weights."""
    path = path.resolve()

    def compute() -> str:
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()

    # The time of change catches a copy that keeps the size and the time of modification.
    stat = path.stat()
    digest = cached_value("hashes", [str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns], str, compute)
    # The hub's cache names each large file for its SHA-256.
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name) and digest != path.name:
        raise StartError(f"{path} in the hub's cache is damaged; delete it, and the next start downloads it again")
    return digest
