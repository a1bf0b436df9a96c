"""Hold one matrix of the torch decoder on its device, either as floats or quantised."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from llm_engine.checkpoint.quantization.bit_planes import pack_codes, plane_columns
from llm_engine.checkpoint.quantization.quantized import QuantizedMatrix, exponents_of, levels_of
from llm_engine.spec.formats import WeightFormat

_EXPANDED_WEIGHTS = 2**24  # the most that are floats at one time, which bounds the memory that a product borrows


@dataclass(frozen=True)
class FloatMatrix:
    """A matrix that is not quantised is one tensor."""

    weights: Tensor  # [outputs, inputs]

    def multiply(self, x: Tensor) -> Tensor:
        """Multiply [tokens, inputs] by the matrix, and return [tokens, outputs]."""
        return functional.linear(x, self.weights)

    def rows(self, indexes: Tensor) -> Tensor:
        """Return these rows in float32, as an embedding does."""
        return self.weights[indexes].float()


@dataclass(frozen=True)
class PackedMatrix:
    """A quantised matrix stays packed on the device, and is expanded anew for each product.

    Every tensor is contiguous, and a row takes the format's `row_bytes`. With `b = j // block` and
    `s = j // sub_block`, and a term that the format lacks left out, the weight in row i and column j is

        levels[code[i, j]] * scales[i, b] * scale_multiplier[i, s] + offsets[i, b] * offset_multiplier[i, s]
    """

    format: WeightFormat
    inputs: int
    codes: Tensor  # uint8 [outputs, padded inputs * bits / 8], in the planes that `bit_planes` describes
    levels: Tensor  # float32 [2 ** bits]
    scales: Tensor  # [outputs, blocks], in the format's `scale_dtype`, or as uint8 for e8m0
    offsets: Tensor | None  # like the scales
    scale_multipliers: Tensor | None  # int8 [outputs, sub-blocks]
    offset_multipliers: Tensor | None  # uint8 [outputs, sub-blocks]
    nibble_multipliers: Tensor | None  # in place of those two: uint8, with the scale's in the low 4 bits
    order: Tensor | None  # int32 [inputs]: column j multiplies input order[j]

    @classmethod
    def load(cls, matrix: QuantizedMatrix, device: torch.device) -> Self:
        """Pack a matrix and copy it to the device."""

        def tensor(values: np.ndarray | None, dtype: torch.dtype | None = None) -> Any:
            return None if values is None else torch.from_numpy(values.copy()).to(device, dtype)

        stored, e8m0 = matrix.format, matrix.format.scale_dtype == "e8m0"
        scale_dtype = torch.uint8 if e8m0 else getattr(torch, stored.scale_dtype)
        of_scales, of_offsets, nibbles = matrix.scale_multipliers, matrix.offset_multipliers, None
        if stored.nibble_multipliers and of_scales is not None and of_offsets is not None:
            nibbles = of_scales.astype(np.uint8) | of_offsets << 4
            of_scales = of_offsets = None
        return cls(
            format=stored,
            inputs=matrix.codes.shape[1],
            codes=tensor(pack_codes(matrix.codes, stored.bits)),
            levels=tensor(levels_of(stored)),
            scales=tensor(exponents_of(matrix.scales) if e8m0 else matrix.scales, scale_dtype),
            offsets=tensor(matrix.offsets, scale_dtype),
            scale_multipliers=tensor(of_scales),
            offset_multipliers=tensor(of_offsets),
            nibble_multipliers=tensor(nibbles),
            order=tensor(matrix.order),
        )

    def multiply(self, x: Tensor) -> Tensor:
        """Multiply [tokens, inputs] by the matrix, rounded to the type of `x`, and return [tokens, outputs]."""
        x = x if self.order is None else x[:, self.order]
        step = max(1, _EXPANDED_WEIGHTS // self.inputs)
        spans = (slice(start, start + step) for start in range(0, len(self.codes), step))
        return torch.cat([functional.linear(x, self._expand(rows).to(x.dtype)) for rows in spans], dim=1)

    def rows(self, indexes: Tensor) -> Tensor:
        """Return these rows in float32, as an embedding does."""
        weights = self._expand(indexes)
        return weights if self.order is None else weights[:, self.order.argsort()]

    def _expand(self, rows: slice | Tensor) -> Tensor:
        """Return float32 [rows, inputs], with the columns in their stored order."""
        block = self.format.block_inputs(self.inputs)

        def per_input(values: Tensor, multipliers: Tensor | None) -> Tensor:
            own = values[rows]
            floats = (own.int() << 23).view(torch.float32) if own.dtype == torch.uint8 else own.float()
            spread = floats.repeat_interleave(block, dim=1)[:, : self.inputs]
            if multipliers is None:
                return spread
            return spread * multipliers.repeat_interleave(self.format.sub_block or block, dim=1)[:, : self.inputs]

        if self.nibble_multipliers is None:
            multipliers = self.scale_multipliers, self.offset_multipliers
            of_scales, of_offsets = (None if each is None else each[rows] for each in multipliers)
        else:
            of_scales = self.nibble_multipliers[rows] & 15
            of_offsets = self.nibble_multipliers[rows] >> 4
        if self.format.fp8_multipliers and of_scales is not None:
            of_scales = of_scales.view(torch.float8_e4m3fn).float()
        weights = self.levels[self._unpack(self.codes[rows])] * per_input(self.scales, of_scales)
        return weights if self.offsets is None else weights + per_input(self.offsets, of_offsets)

    def _unpack(self, packed: Tensor) -> Tensor:
        """Return the codes of these rows as int32 [rows, inputs]."""
        codes = packed.new_zeros(len(packed), self.inputs)
        for width, shift, columns in plane_columns(self.format.bits, self.inputs):
            places = torch.arange(0, 8, width, dtype=torch.uint8, device=packed.device)
            codes |= (packed[:, columns, None] >> places & 2**width - 1).flatten(1)[:, : self.inputs] << shift
        return codes.int()


TorchMatrix = FloatMatrix | PackedMatrix


def load_matrix(matrix: Tensor | QuantizedMatrix, device: torch.device, dtype: torch.dtype) -> TorchMatrix:
    """Put what a reader gave on the device. Floats are converted to `dtype`, and codes stay codes."""
    if isinstance(matrix, QuantizedMatrix):
        return PackedMatrix.load(matrix, device)
    return FloatMatrix(matrix.to(device, dtype, copy=True))  # A reader maps its file, which may be overwritten.


def dequantized(matrix: QuantizedMatrix) -> Tensor:
    """Return a whole matrix in float32, on the CPU."""
    return PackedMatrix.load(matrix, torch.device("cpu")).rows(torch.arange(len(matrix.codes)))
