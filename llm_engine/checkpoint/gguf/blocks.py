"""The table of GGUF's quantised types. Each has a `WeightFormat`, and a function that unpacks its blocks.

A function takes the bytes, [blocks, bytes of a block], and returns the terms of the format, each [blocks, ...].

IQ1, IQ2 and IQ3 store a run of weights as an index into a grid. Our formats give each weight a code of its own, so
these types take more bits in memory than in the file.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from llm_engine.checkpoint.quantization.quantized import MXFP4, NVFP4, QuantizedMatrix, mxfp4_scales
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
    blocks = rows.reshape(len(rows) * inputs // (weight_format.block or inputs), -1)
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


def _nvfp4(rows: ndarray) -> Terms:
    """Here a block of the format is a whole row. The file has a multiplier for each 16 weights, four at a time."""
    blocks = rows.reshape(-1, 36)
    multipliers = blocks[:, :4] & 0x7F
    multipliers[multipliers == 0x7F] = 0  # llama.cpp reads e4m3's NaN as zero
    halves = np.full((len(rows), 1), 0.5, np.float32)
    return _bit_fields(blocks[:, 4:], 4, 8), halves, None, multipliers.view(np.int8), None


def _tq1_0(blocks: ndarray) -> Terms:
    """A byte is a fraction of 256, and its digits in base 3 are codes. Of each run, all the first digits come first."""
    powers = 3 ** np.arange(5, dtype=np.uint8)[:, None]
    runs = blocks[:, None, :32] * powers, blocks[:, None, 32:48] * powers, blocks[:, None, 48:52] * powers[:4]
    fractions = np.hstack([run.reshape(len(blocks), -1) for run in runs])
    return (fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8), _fp16(blocks, 52), None, None, None


def _tq2_0(blocks: ndarray) -> Terms:
    return _bit_fields(blocks[:, :64], 2, 32), _fp16(blocks, 64), None, None, None


@cache
def _grid(type_name: str) -> ndarray:
    """Return a type's grid as [entries, weights of an entry]. Each weight is its rank among the grid's values."""
    from gguf import quants  # A warm start does not import the package.

    kind = getattr(quants, type_name)
    kind.init_grid()
    return np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)


def _grid_codes(type_name: str, entries: ndarray, signs: ndarray) -> ndarray:
    """Return the codes of these entries. `signs` has a bit for each weight, which becomes its code's highest."""
    magnitudes = _grid(type_name).take(entries, axis=0).reshape(len(entries), -1)
    negative = np.unpackbits(signs, axis=1, bitorder="little")
    return magnitudes | negative << BLOCK_TYPES[type_name].format.bits - 1


def _with_eighth_sign(seven: ndarray) -> ndarray:
    """Complete each byte of signs. Only seven are stored, since the number of negative weights is even."""
    parity = seven ^ seven >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return seven | parity << 7


def _word_fields(words: ndarray, bits: int, count: int) -> ndarray:
    """Return the lowest `count` fields of each word, in order, as bytes."""
    fields = words[:, :, None] >> np.arange(0, bits * count, bits, dtype=words.dtype) & 2**bits - 1
    return fields.astype(np.uint8).reshape(len(words), -1)


def _with_high_bits(low: ndarray, high: ndarray) -> ndarray:
    return low | high.astype(np.uint16) << 8


def _odd(stored: ndarray) -> ndarray:
    """Return the multipliers 1, 3, 5 and so on, which are stored as 0, 1, 2."""
    return stored.astype(np.int8) * 2 + 1


def _iq1_s(blocks: ndarray) -> Terms:
    """A sub-block's levels are all an eighth above -1, 0 and 1, or all below. Below, they are those above, negated."""
    words = blocks[:, 34:].view(np.uint16)
    entries, below = _with_high_bits(blocks[:, 2:34], _word_fields(words, 3, 4)), words >= 0x8000
    ranks, multipliers = _grid("IQ1_S").take(entries, axis=0).reshape(*words.shape, -1), _odd(words >> 12 & 7)
    codes = np.where(below[:, :, None], 2 - ranks, ranks)
    return codes, _fp16(blocks, 0) / 8, None, np.where(below, -multipliers, multipliers), None


def _iq1_m(blocks: ndarray) -> Terms:
    """Each entry is an eighth above or below by itself. The scale's bits are the top four of four words."""
    high, words = _bit_fields(blocks[:, 32:48], 4, 1), blocks[:, 48:].view(np.uint16)
    ranks = _grid("IQ1_M").take(_with_high_bits(blocks[:, :32], high & 7), axis=0)
    codes = np.where(high[:, :, None] >= 8, 6 - ranks, ranks)
    scale_bits = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1, keepdims=True)
    return codes, _fp16(scale_bits.view(np.uint8), 0) / 8, None, _odd(_word_fields(words, 3, 4)), None


def _iq2_xxs(blocks: ndarray) -> Terms:
    sub_blocks = blocks[:, 2:].reshape(len(blocks), -1, 8)
    words = sub_blocks[:, :, 4:].view(np.uint32)[:, :, 0]
    codes = _grid_codes("IQ2_XXS", sub_blocks[:, :, :4], _with_eighth_sign(_word_fields(words, 7, 4)))
    return codes, _fp16(blocks, 0) / 8, None, _odd(words >> 28), None


def _iq2_xs(blocks: ndarray) -> Terms:
    words = blocks[:, 2:66].view(np.uint16)
    codes = _grid_codes("IQ2_XS", words & 511, _with_eighth_sign((words >> 9).astype(np.uint8)))
    return codes, _fp16(blocks, 0) / 8, None, _odd(_bit_fields(blocks[:, 66:], 4, 1)), None


def _iq2_s(blocks: ndarray) -> Terms:
    entries = _with_high_bits(blocks[:, 2:34], _bit_fields(blocks[:, 66:74], 2, 1))
    codes = _grid_codes("IQ2_S", entries, blocks[:, 34:66])
    return codes, _fp16(blocks, 0) / 8, None, _odd(_bit_fields(blocks[:, 74:], 4, 1)), None


def _iq3_xxs(blocks: ndarray) -> Terms:
    words = blocks[:, 66:].view(np.uint32)
    codes = _grid_codes("IQ3_XXS", blocks[:, 2:66], _with_eighth_sign(_word_fields(words, 7, 4)))
    return codes, _fp16(blocks, 0) / 2, None, _odd(words >> 28), None


def _iq3_s(blocks: ndarray) -> Terms:
    entries = _with_high_bits(blocks[:, 2:66], _bit_fields(blocks[:, 66:74], 1, 1))
    codes = _grid_codes("IQ3_S", entries, blocks[:, 74:106])
    return codes, _fp16(blocks, 0), None, _odd(_bit_fields(blocks[:, 106:], 4, 1)), None


# The scales are a half or an eighth of the file's, which float16 would round where they are subnormal.
_IQ = WeightFormat(3, 256, scale_dtype="float32", sub_block=32, scale_multipliers=True)
_TERNARY = WeightFormat(2, 256, zero=1)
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
    "NVFP4": BlockType(NVFP4, _nvfp4),
    "TQ1_0": BlockType(_TERNARY, _tq1_0),
    "TQ2_0": BlockType(_TERNARY, _tq2_0),
    "IQ1_S": BlockType(replace(_IQ, bits=2, levels="iq1_s"), _iq1_s),
    "IQ1_M": BlockType(replace(_IQ, levels="iq1_m", sub_block=16), _iq1_m),
    "IQ2_XXS": BlockType(replace(_IQ, levels="iq2"), _iq2_xxs),
    "IQ2_XS": BlockType(replace(_IQ, levels="iq2", sub_block=16), _iq2_xs),
    "IQ2_S": BlockType(replace(_IQ, levels="iq2", sub_block=16), _iq2_s),
    "IQ3_XXS": BlockType(replace(_IQ, bits=4, levels="iq3_xxs"), _iq3_xxs),
    "IQ3_S": BlockType(replace(_IQ, bits=4, levels="iq3_s", scale_dtype="float16"), _iq3_s),
}
