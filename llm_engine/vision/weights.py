"""A tower's weights: found in a checkpoint, kept as floats in the disk cache, and mapped by every worker of a host."""

import ctypes
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from llm_engine.backends.cpu.packing import cached_arrays
from llm_engine.backends.torch.linear import PackedMatrix
from llm_engine.checkpoint.files import Checkpoint, open_checkpoint
from llm_engine.checkpoint.safetensors.weights import SafetensorsWeights
from llm_engine.config import EngineConfig
from llm_engine.disk_cache import write_label
from llm_engine.layers.parts import Matrix
from llm_engine.spec.errors import StartError
from llm_engine.vision.families.family import CannotSee, Tower


def stored_names(tower: Tower, checkpoint: Checkpoint) -> dict[str, str]:
    """Return the checkpoint's name for each of the tower's tensors. Raise `CannotSee` if one is missing or misshapen."""
    stored = {tower.own_name(name): name for name in checkpoint.tensors}
    shapes = {name: tuple(tensor.shape) for name, tensor in tower.state_dict().items()}
    if not shapes.keys() & stored.keys():
        raise CannotSee("its files hold no vision tower")
    for name, shape in shapes.items():
        if name not in stored:
            raise CannotSee(f"its vision tower lacks the tensor {name}")
        if (found := checkpoint.tensors[stored[name]].shape) != shape:
            raise CannotSee(f"{stored[name]} has the shape {list(found)}, where its config gives {list(shape)}")
    return {name: stored[name] for name in shapes}


def mapped_weights(tower: Tower, config: EngineConfig) -> dict[str, Tensor]:
    """Return the tower's tensors in its dtype. They must not be written."""
    assert config.vision
    dtype, empty = getattr(torch, config.vision.tower_dtype), tower.state_dict()

    def make() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in _read(tower, config):
            yield name, tensor.to(dtype).flatten().view(torch.uint8).numpy()

    identity = (config.weights_id, config.vision.tower_dtype, list(empty))
    file = f"weights/{sha256(repr(identity).encode()).hexdigest()[:32]}"
    arrays = cached_arrays(file, make)
    write_label(file, f"the vision tower of {config.model} in {config.vision.tower_dtype}")
    return {name: _as_tensor(arrays[name], dtype).view(each.shape) for name, each in empty.items()}


def _read(tower: Tower, config: EngineConfig) -> Iterator[tuple[str, Tensor]]:
    checkpoint = open_checkpoint(config.model, Path(config.folder))
    if checkpoint.weights_id != config.weights_id:
        raise StartError(f"the files of {config.model} have changed since the start; start it again")
    files, matrices = checkpoint.open_files("pt"), SafetensorsWeights(checkpoint, prefix="")
    for name, stored in stored_names(tower, checkpoint).items():
        if (module := stored.removesuffix(".weight")) in checkpoint.quantized:
            outputs, inputs = checkpoint.tensors[stored].shape
            codes = matrices.matrix(Matrix(module, range(outputs), range(inputs)))
            assert not isinstance(codes, Tensor)
            yield name, PackedMatrix.load(codes, torch.device("cpu")).rows(torch.arange(outputs))
        else:
            yield name, files.get_tensor(stored)


def _as_tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    """View read-only bytes as a tensor. Torch has no read-only tensors, and would warn of that if it were told."""
    view = (ctypes.c_byte * array.nbytes).from_address(array.ctypes.data)
    view.mapping = array  # type: ignore[attr-defined]  # The tensor keeps the view, and the view keeps this.
    return torch.frombuffer(view, dtype=dtype)
