"""A tower's weights are kept as floats in the disk cache, and every worker of a host maps them."""

import ctypes
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from llm_engine.backends.cpu.packing import cached_arrays
from llm_engine.checkpoint.files import open_checkpoint
from llm_engine.config import EngineConfig
from llm_engine.disk_cache import write_label
from llm_engine.spec.errors import StartError
from llm_engine.vision.families.family import CannotSee, Tower
from llm_engine.vision.gguf.types import open_projector
from llm_engine.vision.sources import CheckpointSource, TowerSource


def tower_id(tower: Tower, source: TowerSource) -> str:
    """Return a hash of the tower's own weights. Raise `CannotSee` if one is missing or has another shape."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tower.state_dict().items()}
    if not any(source.shape(name) for name in shapes):
        raise CannotSee("its files hold no vision tower")
    for name, shape in shapes.items():
        if (stored := source.shape(name)) is None:
            raise CannotSee(f"its vision tower lacks the tensor {name}")
        if stored != shape:
            raise CannotSee(f"its tensor {name} has the shape {list(stored)}, where its config gives {list(shape)}")
    digest = xxhash.xxh3_128()
    for name in shapes:
        digest.update(name.encode())
        digest.update(_as_bytes(source.read(name)).data)
    return digest.hexdigest()


def mapped_weights(tower: Tower, config: EngineConfig) -> dict[str, Tensor]:
    """Return the tower's tensors in its dtype, which must not be written. Raise `StartError` if they are gone."""
    vision = config.vision
    assert vision
    dtype, empty = getattr(torch, vision.tower_dtype), tower.state_dict()

    def make() -> Iterator[tuple[str, np.ndarray]]:
        source = _unchanged_source(tower, config)
        for name in empty:
            yield name, _as_bytes(source.read(name).to(dtype))

    file = "weights/" + sha256(f"{vision.settings['tower_id']} {vision.tower_dtype}".encode()).hexdigest()[:32]
    arrays = cached_arrays(file, make)
    write_label(file, f"the vision tower of {config.model} in {vision.tower_dtype}")
    return {name: _as_tensor(arrays[name], dtype).view(each.shape) for name, each in empty.items()}


def _unchanged_source(tower: Tower, config: EngineConfig) -> TowerSource:
    """Open the files again. A trainer may have saved over them since the start, which is harmless to a frozen tower."""
    assert config.vision
    settings, path = config.vision.settings, Path(config.folder)
    changed = StartError(f"the vision tower in the files of {config.model} has changed since the start; start again")
    try:
        source: TowerSource
        if projector := settings.get("projector"):
            source = open_projector(path.parent / projector)
        else:
            source = CheckpointSource(tower, open_checkpoint(config.model, path))
        if tower_id(tower, source) != settings["tower_id"]:
            raise changed
    except CannotSee as cause:
        raise changed from cause
    return source


def _as_bytes(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().flatten().view(torch.uint8).numpy()


def _as_tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    """View read-only bytes as a tensor. Torch has no read-only tensors, and would warn of that if it were told."""
    view = (ctypes.c_byte * array.nbytes).from_address(array.ctypes.data)
    view.mapping = array  # type: ignore[attr-defined]  # The tensor keeps the view, and the view keeps this.
    return torch.frombuffer(view, dtype=dtype)
