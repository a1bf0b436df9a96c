"""Open a GGUF model and read its tensors. The disk cache remembers what the headers say."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from llm_engine.checkpoint.gguf.blocks import BLOCK_TYPES, unpack_rows
from llm_engine.checkpoint.gguf.files import cache_key, gguf_files
from llm_engine.checkpoint.gguf.model import ROPE_DIVISORS, GGUFModel
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix, cut_format
from llm_engine.checkpoint.tensors import FLOAT_DTYPES
from llm_engine.disk_cache import cached_value
from llm_engine.layers.parts import Matrix, Norm, Parameter
from llm_engine.spec.errors import StartError
from llm_engine.spec.formats import WeightFormat

if TYPE_CHECKING:
    from torch import Tensor


class GGUFWeights:
    """It gives a GGUF model's weights as Transformers would hold them, except that a norm includes any added 1."""

    def __init__(self, path: Path) -> None:
        def describe() -> GGUFModel:
            from llm_engine.checkpoint.gguf.describe import describe_files

            return describe_files(self._files)

        self._files = gguf_files(path)
        self.model = cached_value("gguf", cache_key(path), GGUFModel, describe)

    def format_of(self, name: str) -> WeightFormat | None:
        """Return how a tensor is quantised, if it is. Where heads change columns, no block is longer than a head."""
        stored = self.model.tensors[name]
        if stored.type not in BLOCK_TYPES:
            return None
        own, tiling = BLOCK_TYPES[stored.type].format, stored.tiling
        return cut_format(own, range(tiling.size, 2 * tiling.size), stored.shape[1]) if tiling and tiling.axis else own

    def norm(self, norm: Norm) -> "Tensor":
        """Return the norm's weight in float32."""
        if isinstance(norm, Parameter):
            whole = self._floats(norm.name, range(norm.shape[0])).float()
            values = whole[[row for rows in norm.rows for row in rows]].flatten()
            return (-values).log() if norm.name.endswith(".A_log") else values  # The file has -exp(A_log).
        return self._floats(f"{norm.name}.weight", range(norm.size)).float().flatten()

    def matrix(self, matrix: Matrix) -> "Tensor | QuantizedMatrix":
        """Return [outputs, inputs] with the file's own values."""
        name = f"{matrix.name}.weight"
        stored = self.model.tensors[name]
        columns = stored.tiling.sources(stored.shape[1]) if stored.tiling and stored.tiling.axis else None
        if not (weight_format := self.format_of(name)):
            own = slice(matrix.inputs.start, matrix.inputs.stop)
            return self._floats(name, matrix.outputs)[:, own if columns is None else columns[own]].contiguous()
        rows = self._quantized(name, matrix.outputs)
        rows = rows if columns is None else rows.take_inputs(columns, weight_format)
        return rows.cut(range(len(matrix.outputs)), matrix.inputs)

    def bias(self, matrix: Matrix) -> "Tensor | None":
        """Return [outputs] in float32, or None if this rank adds no bias."""
        name = f"{matrix.name}.bias"
        if not matrix.adds_bias or name not in self.model.tensors:
            return None
        return self._floats(name, matrix.outputs).float().flatten()

    def rope_divisors(self, name: str = ROPE_DIVISORS) -> tuple[float, ...] | None:
        """Return what each rotary frequency is divided by, if the file says so."""
        if not (stored := self.model.tensors.get(name)):
            return None
        divisors = self._floats(name, range(stored.shape[0])).flatten()
        if not (divisors > 0).all():
            raise StartError(f"{self._files[stored.part]} is damaged: rope_freqs is not positive; download it again")
        return tuple(divisors.tolist())

    def _quantized(self, name: str, rows: range) -> QuantizedMatrix:
        stored = self.model.tensors[name]
        matrix = unpack_rows(stored.type, self._rows(name, rows), stored.shape[1])
        if stored.scale_at:
            part, offset = stored.scale_at
            matrix = replace(matrix, scales=matrix.scales * np.fromfile(self._files[part], "<f4", 1, offset=offset))
        if not all(np.isfinite(each).all() for each in (matrix.scales, matrix.offsets) if each is not None):
            raise StartError(
                f"{self._files[stored.part]} is damaged: a scale of {name} is no number; download it again"
            )
        return matrix

    def _floats(self, name: str, rows: range) -> "Tensor":
        import torch

        dtype = getattr(torch, FLOAT_DTYPES[self.model.tensors[name].type])
        return torch.from_numpy(self._rows(name, rows)).view(dtype)

    def _rows(self, name: str, rows: range) -> np.ndarray:
        """Return a copy of these rows' bytes. Each value of a vector counts as a row."""
        stored = self.model.tensors[name]
        return stored.read_rows(self._files[stored.part], rows, self.model.settings.get("head_dim", 0))
