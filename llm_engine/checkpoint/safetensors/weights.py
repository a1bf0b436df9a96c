"""Read a decoder's tensors from safetensors or PyTorch files, sharded or not, quantised or not."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from llm_engine.checkpoint.files import Checkpoint
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix
from llm_engine.checkpoint.safetensors.headers import contradiction
from llm_engine.checkpoint.safetensors.schemes import Contradiction
from llm_engine.checkpoint.tensors import decoder_name
from llm_engine.layers.parts import Matrix, Norm, Parameter

if TYPE_CHECKING:
    from torch import Tensor


class SafetensorsWeights:
    """It reads the tensors that a `Decoder` names, and of each matrix only the part that one rank holds."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint, self._prefix = checkpoint, prefix
        self._files = checkpoint.open_files("pt")
        weights = [name for name in checkpoint.tensors if name.endswith(".weight")]
        self._modules = {decoder_name(name, prefix): name.removesuffix(".weight") for name in weights}

    def norm(self, norm: Norm) -> "Tensor":
        """Return the norm's weight in float32, as the checkpoint has it."""
        if isinstance(norm, Parameter):
            return self._read(self._prefix + norm.name)[[row for rows in norm.rows for row in rows]].float().flatten()
        return self._read(f"{self._modules[norm.name]}.weight", range(norm.size)).float()

    def matrix(self, matrix: Matrix) -> "Tensor | QuantizedMatrix":
        """Return [outputs, inputs] with the checkpoint's own values."""
        module = self._modules[matrix.name]
        if not (stored := self._checkpoint.quantized.get(module)):
            return self._read(f"{module}.weight", matrix.outputs, matrix.inputs)
        try:
            whole = stored.scheme.read(stored.header, stored.parts, partial(self._load, module))
        except Contradiction as problem:
            raise contradiction(self._checkpoint.name, module, problem) from problem
        return whole.cut(matrix.outputs, matrix.inputs)

    def bias(self, matrix: Matrix) -> "Tensor | None":
        """Return [outputs] in float32, or None if this rank adds no bias."""
        name = f"{self._prefix}{matrix.name}.bias"
        adds = matrix.adds_bias and name in self._checkpoint.tensors
        return self._read(name, matrix.outputs).float() if adds else None

    def _read(self, name: str, *ranges: range) -> "Tensor":
        view = self._checkpoint.views.get(name)
        stored = view.read(self._files) if view else self._files.get_slice(name)
        return stored[tuple(slice(each.start, each.stop) for each in ranges) or ...].contiguous()

    def _load(self, module: str, part: str) -> np.ndarray:
        import torch

        tensor = self._read(f"{module}.{part}")
        if tensor.dtype == torch.float8_e4m3fn:
            return tensor.view(torch.uint8).numpy()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
