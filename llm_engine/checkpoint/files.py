"""What can be learnt of a checkpoint from its files alone, without torch or Transformers."""

import json
import re
from dataclasses import dataclass
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from llm_engine.disk_cache import cached_value
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import WeightFormat


class TensorHeader(NamedTuple):
    dtype: str  # as safetensors names it: "BF16"
    shape: tuple[int, ...]
    format: WeightFormat | None = None  # how it is quantised, if it is


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    folder: Path
    settings: dict[str, Any]  # config.json
    tensors: dict[str, TensorHeader]
    weights_id: str


def open_checkpoint(name: str, folder: Path) -> Checkpoint:
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise StartError(f"{name} is an adapter, not a whole model; merge it into its base model first")
    settings = read_json(folder / "config.json")
    check_supported(name, settings)
    files = _checked_weight_files(name, folder)
    tensors = {tensor: header for path in files for tensor, header in _headers(path).items()}
    weights_id = sha256(" ".join(map(_content_hash, files)).encode()).hexdigest()
    return Checkpoint(name, folder, settings, tensors, weights_id)


def weight_files(folder: Path) -> list[Path]:
    """List the files that hold the weights, whether or not they exist."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def decoder_name(tensor: str, prefix: str) -> str:
    """Return the name by which a `Decoder` knows the weight that a checkpoint calls `tensor`."""
    return "lm_head" if tensor.endswith("lm_head.weight") else tensor.removeprefix(prefix).removesuffix(".weight")


def read_json(path: Path) -> dict[str, Any]:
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
    """The refusals that config.json alone decides."""
    text = settings.get("text_config")
    quantization = settings.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    if quantization:
        method = quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else quantization
        raise StartError(f"{name} is quantised ({method}), which is not supported; use its 16- or 32-bit checkpoint")
    if settings.get("is_encoder_decoder"):
        raise StartError(f"{name} is an encoder-decoder model, which is not supported; use a decoder-only model")


def _checked_weight_files(name: str, folder: Path) -> list[Path]:
    try:
        files = weight_files(folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartError(f"model.safetensors.index.json of {name} is damaged; download it again") from error
    missing = [path.name for path in files if not path.exists()]
    if not files or missing == ["model.safetensors"]:
        raise StartError(
            f"{name} has no safetensors weights (pickle and GGUF files are not read); "
            "convert it with Transformers' save_pretrained"
        )
    if missing:
        raise StartError(f"{name} is incomplete: {missing[0]} is missing; download it again")
    return files


def _headers(path: Path) -> dict[str, TensorHeader]:
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            return {name: TensorHeader(part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}
    except (SafetensorError, OSError) as error:
        raise StartError(f"{path} is damaged or cut short ({error}); delete it and download it again") from error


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
