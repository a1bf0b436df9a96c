"""Reads a checkpoint's safetensors files, sharded or not."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from llm_engine.spec.config import EngineConfig

if TYPE_CHECKING:
    import torch


def weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


class Weights:
    """A decoder's tensors by their names in Transformers, less the prefix: `layers.0.mlp.up_proj.weight`.

    Given a rank's config, it reads only that rank's shard of each matrix.
    """

    def __init__(self, folder: Path, prefix: str, config: EngineConfig | None = None) -> None:
        self._cuts = _cuts(config) if config and config.shard.degree > 1 else {}
        files = [safe_open(path, framework="pt") for path in weight_files(folder)]
        self._places = {
            "lm_head.weight" if name.endswith("lm_head.weight") else name.removeprefix(prefix): (file, name)
            for file in files
            for name in file.keys()  # noqa: SIM118 (not a dict)
            # The ranks' outputs of these are summed, so only one may add the bias.
            if not (config and config.shard.rank and name.endswith(("o_proj.bias", "down_proj.bias")))
        }

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> "torch.Tensor":
        file, full_name = self._places[name]
        if cut := self._cuts.get(".".join(name.split(".")[-2:])):
            return file.get_slice(full_name)[cut].contiguous()
        return file.get_tensor(full_name)


def _cuts(config: EngineConfig) -> dict[str, tuple[slice, ...]]:
    """A matrix is [outputs, inputs]. A block's first products are cut by output, and its last by input."""
    spec, shard, dim = config.decoder, config.shard, config.layout.head_dim
    assert spec is not None
    heads = slice(shard.first_head * dim, (shard.first_head + spec.heads) * dim)
    kv_heads = slice(shard.first_kv_head * dim, (shard.first_kv_head + config.layout.kv_heads) * dim)
    columns = slice(shard.first_column, shard.first_column + spec.intermediate_size)
    outputs = {"q": heads, "k": kv_heads, "v": kv_heads, "gate": columns, "up": columns}
    return {
        **{f"{role}_proj.{kind}": (cut,) for role, cut in outputs.items() for kind in ("weight", "bias")},
        "o_proj.weight": (slice(None), heads),
        "down_proj.weight": (slice(None), columns),
    }
