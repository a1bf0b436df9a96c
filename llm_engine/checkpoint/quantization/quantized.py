"""Every reader of quantised weights gives its values in this one form, without rounding them again."""

from dataclasses import dataclass, replace
from math import gcd

import numpy as np

from llm_engine.spec.formats import GROUP, LEVEL_TABLES, WeightFormat

MXFP4 = WeightFormat(4, 32, levels="fp4", scale_dtype="e8m0")
NVFP4 = WeightFormat(
    4, None, levels="fp4", scale_dtype="float32", sub_block=16, scale_multipliers=True, fp8_multipliers=True
)
"""Each row repeats the matrix's one scale, which is halved since our levels are doubled."""


@dataclass(frozen=True)
class QuantizedMatrix:
    """The arrays hold the terms of the `WeightFormat`'s formula, unpacked. Those that the format lacks are None."""

    format: WeightFormat
    codes: np.ndarray  # uint8 [outputs, inputs]
    scales: np.ndarray  # float32 [outputs, blocks], with values that the format's `scale_dtype` holds exactly
    offsets: np.ndarray | None = None  # like the scales
    scale_multipliers: np.ndarray | None = None  # int8 [outputs, sub-blocks]
    offset_multipliers: np.ndarray | None = None  # uint8 [outputs, sub-blocks]
    order: np.ndarray | None = None  # int32 [inputs]: column j of the codes multiplies input order[j]

    def cut(self, outputs: range, inputs: range) -> "QuantizedMatrix":
        """Return one rank's part. `cut_format` must allow these inputs."""
        whole, rows = self.codes.shape[1], slice(outputs.start, outputs.stop)
        own = cut_format(self.format, inputs, whole)
        assert own, "these inputs begin inside a group"

        def take(values: np.ndarray | None, span: int | None, own_span: int | None) -> np.ndarray | None:
            if values is None:
                return None
            starts = np.arange(inputs.start, inputs.stop, own_span or own.block_inputs(len(inputs)))
            return values[rows][:, starts // (span or self.format.block_inputs(whole))]

        scales, offsets = (take(each, None, None) for each in (self.scales, self.offsets))
        assert scales is not None
        return QuantizedMatrix(
            own,
            self.codes[rows, inputs.start : inputs.stop],
            scales,
            offsets,
            take(self.scale_multipliers, self.format.sub_block, own.sub_block),
            take(self.offset_multipliers, self.format.sub_block, own.sub_block),
            order=self.order,
        )

    def take_inputs(self, columns: np.ndarray, own: WeightFormat) -> "QuantizedMatrix":
        """Return the matrix with its columns in this order, which must keep each block of the format `own` whole."""
        blocks = columns[:: own.block_inputs(len(columns))] // self.format.block_inputs(len(columns))
        subs = columns[:: own.sub_block] // own.sub_block if own.sub_block else blocks
        terms = ((self.offsets, blocks), (self.scale_multipliers, subs), (self.offset_multipliers, subs))
        offsets, scale_multipliers, offset_multipliers = (None if each is None else each[:, at] for each, at in terms)
        codes, scales = self.codes[:, columns], self.scales[:, blocks]
        return QuantizedMatrix(own, codes, scales, offsets, scale_multipliers, offset_multipliers)


def cut_format(stored: WeightFormat, inputs: range, whole: int) -> WeightFormat | None:
    """Return the format of these of a matrix's `whole` inputs, or None if they cannot be cut out.

    A cut that begins inside a block has shorter blocks, which repeat the scale.
    """
    if len(inputs) == whole or not (stored.block or stored.sub_block or stored.permuted):
        return stored
    if stored.permuted or inputs.start % GROUP:
        return None
    return replace(stored, block=stored.block and gcd(stored.block, inputs.start))


def mxfp4_scales(exponents: np.ndarray) -> np.ndarray:
    """Return the scales that MXFP4's bytes stand for, halved since our levels are doubled. 255 stands for NaN.

    The two smallest, which float32 holds only as subnormal numbers, become zero.
    """
    halved = (np.maximum(exponents, 1).astype(np.uint32) - 1 << 23).view(np.float32)
    return np.where(exponents == 255, np.float32("nan"), halved)


def exponents_of(scales: np.ndarray) -> np.ndarray:
    """Return float32 powers of two as bytes of the type e8m0."""
    return (scales.view(np.uint32) >> 23).astype(np.uint8)


def levels_of(weight_format: WeightFormat) -> np.ndarray:
    """Return the level of each code, as float32."""
    codes = np.arange(2**weight_format.bits)
    if weight_format.levels in LEVEL_TABLES:
        return np.array(LEVEL_TABLES[weight_format.levels], np.float32)
    if weight_format.levels == "fp8":
        # With its exponent moved down one bit, an e4m3 number is a float16 that is 256 times too small.
        return ((codes & 0x80) << 8 | (codes & 0x7F) << 7).astype(np.uint16).view(np.float16).astype(np.float32) * 256
    return (codes - weight_format.zero).astype(np.float32)
