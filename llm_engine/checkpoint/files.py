"""What a checkpoint's files alone tell of it, without torch or Transformers."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Literal

from llm_engine.checkpoint.encoders import is_encoder
from llm_engine.checkpoint.gguf.files import gguf_files
from llm_engine.checkpoint.gguf.model import ROPE_DIVISORS
from llm_engine.checkpoint.gguf.weights import GGUFWeights
from llm_engine.checkpoint.heads import SCORE_TENSOR, check_has_no_task
from llm_engine.checkpoint.json_files import read_json
from llm_engine.checkpoint.latent_heads import head_headers
from llm_engine.checkpoint.pooling_config import gguf_pooling, read_pooling
from llm_engine.checkpoint.safetensors.fused_experts import ExpertView
from llm_engine.checkpoint.safetensors.headers import QuantizedModule, read_headers
from llm_engine.checkpoint.safetensors.quantization_config import read_schemes, with_modelopt_file
from llm_engine.checkpoint.safetensors.tensor_files import TensorFiles
from llm_engine.checkpoint.tensors import TensorHeader
from llm_engine.checkpoint.weight_files import weight_files
from llm_engine.disk_cache import cached_value
from llm_engine.spec.errors import StartError
from llm_engine.spec.pooling import Pooling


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
    pooling: Pooling | None = None  # of an embedding model or a reranker

    @property
    def is_encoder(self) -> bool:
        return is_encoder(self.settings)

    @property
    def is_headless(self) -> bool:
        """Whether its language model's head is never read. It then counts as tied."""
        return self.pooling is not None and self.pooling.head != "logits"

    def open_files(self, framework: Literal["numpy", "pt"]) -> TensorFiles:
        """Open the files of a checkpoint that is a folder."""
        tied = self.settings.get("tie_word_embeddings") is not False
        return TensorFiles(weight_files(self.name, self.folder), framework, tied, headless=self.is_headless)


class IsAdapterError(StartError):
    """What was taken for a whole model is an adapter. The planner then looks for its base."""


def check_not_adapter(name: str, files: Collection[str]) -> None:
    if "adapter_config.json" in files and "config.json" not in files:
        raise IsAdapterError(f"{name} is an adapter, not a whole model")


def open_checkpoint(name: str, folder: Path) -> Checkpoint:
    """Read the headers in a folder or a GGUF file. Raise `StartError` if they are damaged or not supported."""
    if folder.is_file():
        return _open_gguf(name, folder)
    checkpoint = read_config(name, folder)
    files, schemes = checkpoint.open_files("numpy"), read_schemes(name, checkpoint.settings)
    tensors, quantized, views = read_headers(name, files, schemes, checkpoint.settings.get("model_type"))
    _check_sizes(name, checkpoint.settings, tensors)
    _check_head(checkpoint, tensors)
    weights_id = _weights_id(files.paths, *map(repr, schemes))  # The same bytes are other weights under another scheme.
    tensors |= head_headers(checkpoint.settings, tensors, quantized)
    return replace(checkpoint, tensors=tensors, weights_id=weights_id, quantized=quantized, views=views)


def read_config(name: str, folder: Path) -> Checkpoint:
    """Describe a folder without any tensors, which need not be there yet. Raise `StartError` if it cannot run."""
    check_not_adapter(name, os.listdir(folder) if folder.is_dir() else ())
    settings = with_modelopt_file(read_json(folder / "config.json"), folder)
    if settings.get("model_type") == "kimi_k2":  # Its remote code is DeepSeek V3's, which Transformers includes.
        settings["model_type"] = "deepseek_v3"
    read_schemes(name, settings)
    if settings.get("is_encoder_decoder"):
        raise StartError(f"{name} is an encoder-decoder model, which is not supported; use a decoder-only model")
    checkpoint = Checkpoint(name, folder, settings, {}, "", pooling=read_pooling(name, folder, settings))
    _check_head(checkpoint, {})
    return replace(checkpoint, settings=_tied(settings)) if checkpoint.is_headless else checkpoint


def _check_head(checkpoint: Checkpoint, tensors: dict[str, TensorHeader]) -> None:
    """Refuse a head that is for no task of ours, or that is not there. There are no `tensors` before a download."""
    name, pooling = checkpoint.name, checkpoint.pooling
    if not pooling or pooling.is_assumed:
        check_has_no_task(name, checkpoint.folder, checkpoint.settings, tensors)
    elif tensors and pooling.head == "classifier" and not checkpoint.is_encoder:
        score = tensors.get(SCORE_TENSOR)
        if not score or score.format or score.shape[:-1] != (1,):
            raise StartError(f"{name} has no tensor {SCORE_TENSOR} of one row of floats; use a complete checkpoint")


def _open_gguf(name: str, path: Path) -> Checkpoint:
    weights = GGUFWeights(path)
    pooling = gguf_pooling(settings := weights.model.settings)
    tensors = {
        tensor: TensorHeader(each.type, each.shape, weights.format_of(tensor))
        for tensor, each in weights.model.tensors.items()
        if tensor != ROPE_DIVISORS and not (pooling and tensor == "lm_head.weight")
    }
    tensors |= head_headers(settings, tensors, {})
    settings = _tied(settings) if pooling else settings
    return Checkpoint(name, path, settings, tensors, _weights_id(gguf_files(path)), gguf=weights, pooling=pooling)


def _tied(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"tie_word_embeddings": True}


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
    # The hub's cache links a large file to a blob that is named for its SHA-256. With Xet, that is a link too.
    blob, path = path.parent / os.readlink(path) if path.is_symlink() else path, path.resolve()

    def compute() -> str:
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()

    # The time of change catches a copy that keeps the size and the time of modification.
    stat = path.stat()
    digest = cached_value("hashes", [str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns], str, compute)
    named = [each.name for each in (blob, path) if each.parent.name == "blobs"]
    if any(re.fullmatch("[0-9a-f]{64}", each) and each != digest for each in named):
        raise StartError(f"{path} in the hub's cache is damaged; delete it, and the next start downloads it again")
    return digest
