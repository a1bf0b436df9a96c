"""Reads a checkpoint's safetensors files, sharded or not."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

if TYPE_CHECKING:
    import torch


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


class Weights:
    """A decoder's tensors by their names in Transformers, less the prefix: `layers.0.mlp.up_proj.weight`."""

    def __init__(self, folder: Path, prefix: str) -> None:
        files = [safe_open(path, framework="pt") for path in weight_files(folder)]
        self._places = {
            "lm_head.weight" if name.endswith("lm_head.weight") else name.removeprefix(prefix): (file, name)
            for file in files
            for name in file.keys()  # noqa: SIM118 (not a dict)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> "torch.Tensor":
        file, full_name = self._places[name]
        return file.get_tensor(full_name)
