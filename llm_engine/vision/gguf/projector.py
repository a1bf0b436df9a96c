"""Read a projector file in the terms of Transformers: as a config, an image processor's settings, and tensors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.torch.linear import dequantized
from llm_engine.checkpoint.gguf.blocks import unpack_rows
from llm_engine.checkpoint.gguf.header import Header
from llm_engine.checkpoint.gguf.metadata import Count, Metadata, Positive
from llm_engine.checkpoint.tensors import FLOAT_DTYPES
from llm_engine.vision.families.family import CannotSee
from llm_engine.vision.gguf.files import TextHalf

Read = Callable[[str], Tensor]
Settings = dict[str, Any]

_BLOCK = re.compile(r".*\.(?:layers|blocks)\.(\d+)\.(.*)")


class Projector(ABC):
    """One type of projector. It is a `TowerSource`."""

    architectures: ClassVar[tuple[str, ...]]  # of the models that it may belong to
    names: ClassVar[dict[str, str]]  # the file's name for each of the tower's modules or lone tensors
    block_names: ClassVar[dict[str, str]] = {}  # likewise within a layer

    def __init__(self, path: Path, header: Header) -> None:
        self._path, self.tensors = path, header.tensors
        self.clip = Metadata(path.name, header.metadata).under("clip")
        self.hparams = self.clip.under("vision")

    @abstractmethod
    def model_settings(self, text: Settings, half: TextHalf) -> Settings:
        """Return what config.json would say of the tower. `text` is the text model's, and `text_config` is optional."""

    @abstractmethod
    def processor_settings(self) -> Settings: ...

    def shape(self, name: str) -> tuple[int, ...] | None:
        def placeholder(stored: str) -> Tensor:
            return torch.empty(self.tensors[stored].shape, device="meta")

        try:
            return tuple(self.convert(name, placeholder).shape)
        except KeyError:
            return None

    def read(self, name: str) -> Tensor:
        return self.convert(name, self._read)

    def convert(self, name: str, read: Read) -> Tensor:
        """Return one of the tower's tensors, with any change that the converter made to it undone."""
        return read(self.stored_name(name))

    def stored_name(self, name: str) -> str:
        if name in self.names:
            return self.names[name]
        module, _, part = name.rpartition(".")
        if block := _BLOCK.fullmatch(module):
            return f"v.blk.{block[1]}.{self.block_names[block[2].removesuffix('.linear')]}.{part}"
        return f"{self.names[module]}.{part}"

    def stored_shape(self, stored: str) -> tuple[int, ...]:
        if stored not in self.tensors:
            raise CannotSee(f"{self._path.name} lacks the tensor {stored}")
        return self.tensors[stored].shape

    def encoder_settings(self) -> Settings:
        """Return the sizes that every tower with layers has."""
        return {
            "hidden_size": self.hparams.get("embedding_length", Count),
            "intermediate_size": self.hparams.get("feed_forward_length", Count),
            "num_hidden_layers": self.hparams.integer("block_count", 1, len(self.tensors)),
            "num_attention_heads": self.hparams.get("attention.head_count", Count),
            "patch_size": self.patch_size,
        }

    def normalization(self) -> Settings:
        return {name: self.hparams.get(name, tuple[float, float, float]) for name in ("image_mean", "image_std")}

    @property
    def patch_size(self) -> int:
        return self.hparams.get("patch_size", Count)

    @property
    def image_size(self) -> int:
        return self.hparams.get("image_size", Count)

    @property
    def norm_eps(self) -> float:
        return self.hparams.get("attention.layer_norm_epsilon", Positive, 1e-6)

    def _read(self, stored: str) -> Tensor:
        info = self.tensors[stored]
        content = np.fromfile(self._path, np.uint8, info.end - info.start, offset=info.start)
        if info.type in FLOAT_DTYPES:
            return torch.from_numpy(content).view(getattr(torch, FLOAT_DTYPES[info.type])).float().view(info.shape)
        rows = content.reshape(int(np.prod(info.shape[:-1])), -1)
        return dequantized(unpack_rows(info.type, rows, info.shape[-1])).view(info.shape)
