"""Where a tower's tensors come from: a checkpoint in the format of Transformers, or a GGUF model's projector."""

from typing import Protocol

from torch import Tensor

from llm_engine.backends.torch.linear import dequantized
from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.checkpoint.safetensors.weights import SafetensorsWeights
from llm_engine.layers.parts import Matrix
from llm_engine.vision.families.family import Tower


class TowerSource(Protocol):
    """It knows each tensor by the tower's own name for it."""

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return None if the tensor is missing."""

    def read(self, name: str) -> Tensor:
        """Return the tensor in float32."""


class CheckpointSource:
    def __init__(self, tower: Tower, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._files = checkpoint, checkpoint.open_files("pt")
        self._matrices = SafetensorsWeights(checkpoint, prefix="")
        self._stored = {tower.own_name(name): name for name in checkpoint.tensors}

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._checkpoint.tensors[self._stored[name]].shape if name in self._stored else None

    def read(self, name: str) -> Tensor:
        stored = self._stored[name]
        if (module := stored.removesuffix(".weight")) not in self._checkpoint.quantized:
            return self._files.get_tensor(stored).float()
        outputs, inputs = self._checkpoint.tensors[stored].shape
        matrix = self._matrices.matrix(Matrix(module, range(outputs), range(inputs)))
        assert isinstance(matrix, QuantizedMatrix)
        return dequantized(matrix)
