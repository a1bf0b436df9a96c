"""The table of GGUF's quantised types. Each has a `WeightFormat`, and a function that unpacks its blocks.

A function takes the bytes, [blocks, bytes of a block], and returns the terms of the format, each [blocks, ...].
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from llm_engine.checkpoint.quantization.quantized import MXFP4, QuantizedMatrix, mxfp4_scales
from llm_engine.spec.formats import WeightFormat

Terms = tuple[ndarray, ndarray, ndarray | None, ndarray | None, ndarray | None]
"""The codes, the scales, the offsets and the two multipliers, in the order of `QuantizedMatrix`."""


class BlockType(NamedTuple):
    """A quantised type, whose blocks hold the same values as `format` does."""

    format: WeightFormat
    unpack: Callable[[ndarray], Terms]


def unpack_rows(type_name: str, rows: ndarray, inputs: int) -> QuantizedMatrix:
    """Unpack a matrix from its bytes, [outputs, bytes of a row]."""
    weight_format, unpack = BLOCK_TYPES[type_name]
    blocks = rows.reshape(len(rows) * inputs // weight_format.block_inputs(inputs), -1)
    codes, scales, *others = unpack(blocks)
    codes = codes.reshape(-1, inputs)
    offsets, *multipliers = (None if term is None else term.reshape(len(rows), -1) for term in others)
    return QuantizedMatrix(weight_format, codes, scales.reshape(len(rows), -1), offsets, *multipliers)


def _bit_fields(packed: ndarray, bits: int, run: int) -> ndarray:
    """Split bytes into fields of `bits` bits. Of each `run` bytes, all the lowest fields come first, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts
    fields &= 2**bits - 1
    return fields.reshape(len(packed), -1)


def _fp16(blocks: ndarray, start: int) -> ndarray:
    return blocks[:, start : start + 2].view(np.float16).astype(np.float32)


def _five_bits(packed: ndarray) -> ndarray:
    return _bit_fields(packed[:, 4:], 4, 16) | np.unpackbits(packed[:, :4], axis=1, bitorder="little") << 4


def _six_bit_multipliers(packed: ndarray) -> tuple[ndarray, ndarray]:
    """Return the eight multipliers of the scale and the eight of the offset that 12 bytes hold."""
    first = packed[:, :8] & 63  # four of each kind, whose bytes also hold the top two bits of the other four
    last = _bit_fields(packed[:, 8:], 4, 4) | (packed[:, :8] >> 6) << 4
    return np.hstack([first[:, :4], last[:, :4]]).view(np.int8), np.hstack([first[:, 4:], last[:, 4:]])


def _q8_0(blocks: ndarray) -> Terms:
    return blocks[:, 2:] ^ 128, _fp16(blocks, 0), None, None, None


def _q4_0(blocks: ndarray) -> Terms:
    return _bit_fields(blocks[:, 2:], 4, 16), _fp16(blocks, 0), None, None, None


def _q4_1(blocks: ndarray) -> Terms:
    return _bit_fields(blocks[:, 4:], 4, 16), _fp16(blocks, 0), _fp16(blocks, 2), None, None


def _q5_0(blocks: ndarray) -> Terms:
    return _five_bits(blocks[:, 2:]), _fp16(blocks, 0), None, None, None


def _q5_1(blocks: ndarray) -> Terms:
    return _five_bits(blocks[:, 4:]), _fp16(blocks, 0), _fp16(blocks, 2), None, None


def _q2_k(blocks: ndarray) -> Terms:
    codes = _bit_fields(blocks[:, 16:80], 2, 32)
    return codes, _fp16(blocks, 80), -_fp16(blocks, 82), (blocks[:, :16] & 15).view(np.int8), blocks[:, :16] >> 4


def _q3_k(blocks: ndarray) -> Terms:
    codes = _bit_fields(blocks[:, 32:96], 2, 32) | _bit_fields(blocks[:, :32], 1, 32) << 2
    multipliers = _bit_fields(blocks[:, 96:104], 4, 8) | _bit_fields(blocks[:, 104:108], 2, 4) << 4
    return codes, _fp16(blocks, 108), None, multipliers.view(np.int8) - 32, None


def _q4_k(blocks: ndarray) -> Terms:
    codes = _bit_fields(blocks[:, 16:], 4, 32)
    return codes, _fp16(blocks, 0), -_fp16(blocks, 2), *_six_bit_multipliers(blocks[:, 4:16])


def _q5_k(blocks: ndarray) -> Terms:
    codes = _bit_fields(blocks[:, 48:], 4, 32) | _bit_fields(blocks[:, 16:48], 1, 32) << 4
    return codes, _fp16(blocks, 0), -_fp16(blocks, 2), *_six_bit_multipliers(blocks[:, 4:16])


def _q6_k(blocks: ndarray) -> Terms:
    codes = _bit_fields(blocks[:, :128], 4, 64) | _bit_fields(blocks[:, 128:192], 2, 32) << 4
    return codes, _fp16(blocks, 208), None, blocks[:, 192:208].astype(np.int8), None


def _iq4_xs(blocks: ndarray) -> Terms:
    multipliers = _bit_fields(blocks[:, 4:8], 4, 1) | _bit_fields(blocks[:, 2:4], 2, 1) << 4
    return _bit_fields(blocks[:, 8:], 4, 16), _fp16(blocks, 0), None, multipliers.view(np.int8) - 32, None


def _mxfp4(blocks: ndarray) -> Terms:
    return _bit_fields(blocks[:, 1:], 4, 16), mxfp4_scales(blocks[:, :1]), None, None, None


_K_SYMMETRIC = WeightFormat(6, 256, zero=32, sub_block=16, scale_multipliers=True)
_K_OFFSETS = WeightFormat(4, 256, offsets=True, sub_block=32, scale_multipliers=True, offset_multipliers=True)
BLOCK_TYPES = {
    "Q8_0": BlockType(WeightFormat(8, 32, zero=128), _q8_0),
    "Q4_0": BlockType(WeightFormat(4, 32, zero=8), _q4_0),
    "Q4_1": BlockType(WeightFormat(4, 32, offsets=True), _q4_1),
    "Q5_0": BlockType(WeightFormat(5, 32, zero=16), _q5_0),
    "Q5_1": BlockType(WeightFormat(5, 32, offsets=True), _q5_1),
    "Q2_K": BlockType(replace(_K_OFFSETS, bits=2, sub_block=16, nibble_multipliers=True), _q2_k),
    "Q3_K": BlockType(replace(_K_SYMMETRIC, bits=3, zero=4), _q3_k),
    "Q4_K": BlockType(_K_OFFSETS, _q4_k),
    "Q5_K": BlockType(replace(_K_OFFSETS, bits=5), _q5_k),
    "Q6_K": BlockType(_K_SYMMETRIC, _q6_k),
    "IQ4_NL": BlockType(WeightFormat(4, 32, levels="iq4"), _q4_0),
    "IQ4_XS": BlockType(WeightFormat(4, 256, levels="iq4", sub_block=32, scale_multipliers=True), _iq4_xs),
    "MXFP4": BlockType(MXFP4, _mxfp4),
}
