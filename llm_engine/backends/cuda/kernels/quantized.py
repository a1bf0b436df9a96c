"""Multiply by a quantised matrix of any `WeightFormat`, and expand its weights only in registers.

One program sums over all of an output's inputs, in order.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.torch.linear import PackedMatrix
from llm_engine.spec.formats import GROUP, LEVEL_TABLES

# Each row has the most tokens that it is for, and then a tile's tokens, outputs and inputs, and the warps.
_TILES = ((16, 16, 32, 256, 4), (64, 64, 64, 128, 4), (float("inf"), 128, 128, 64, 8))


def _table_words(table: tuple[int, ...]) -> dict[str, int]:
    """Return a table of levels as the kernel's four constants, each of which holds four signed bytes."""
    words = np.resize(np.array(table, np.int8), 16).view("<i4")
    return {f"TABLE_{index}": int(word) for index, word in enumerate(words)}


_TABLE_WORDS = {levels: _table_words(table) for levels, table in LEVEL_TABLES.items()}
_NO_TABLE = _table_words((0,))


def quantized_product(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, out: Tensor) -> None:
    """Fill `out` with the product of `x` and the weights, which are rounded to the type of `x`.

    `x` is a contiguous [tokens, inputs]. `out` is [tokens, outputs], and may be some columns of a wider tensor.
    """
    tokens, outputs = out.shape
    format, order = matrix.format, matrix.order
    block = format.block_inputs(matrix.inputs)
    tile_tokens, tile_outputs, tile_inputs, warps = next(tile for most, *tile in _TILES if tokens <= most)
    if order is not None and tokens > tile_tokens:  # Many tokens are reordered faster once than in every program.
        x, order = x.index_select(1, order), None
    weights = matrix.codes.view(torch.int32), matrix.scales, matrix.offsets
    multipliers = matrix.scale_multipliers, matrix.offset_multipliers, matrix.nibble_multipliers
    _quantized_product[triton.cdiv(tokens, tile_tokens), triton.cdiv(outputs, tile_outputs)](
        *(x, out, bias, *weights, *multipliers, order, tokens),
        OUT_STRIDE=out.stride(0),
        OUTPUTS=outputs,
        INPUTS=matrix.inputs,
        PLANE_WORDS=matrix.codes.shape[1] // (4 * format.bits),
        BITS=format.bits,
        ZERO=format.zero,
        LEVELS=format.levels,
        **_TABLE_WORDS.get(format.levels, _NO_TABLE),
        E8M0=format.scale_dtype == "e8m0",
        FP8_MULTIPLIERS=format.fp8_multipliers,
        BLOCK=block,
        BLOCKS=matrix.scales.shape[1],
        SUB_BLOCK=format.sub_block or block,
        SUB_BLOCKS=max(0 if each is None else each.shape[1] for each in multipliers),
        RUN=format.sub_block or GROUP,
        TILE_TOKENS=tile_tokens,
        TILE_OUTPUTS=tile_outputs,
        TILE_INPUTS=tile_inputs * 2 // x.itemsize,
        num_warps=warps,
        num_stages=3,
    )


@triton.jit(do_not_specialize=["tokens"])
def _quantized_product(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    scale_multipliers: tl.tensor,
    offset_multipliers: tl.tensor,
    nibble_multipliers: tl.tensor,
    order: tl.tensor,
    tokens: int,
    OUT_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PLANE_WORDS: tl.constexpr,  # the 32-bit words that one bit of each of a row's codes takes
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    LEVELS: tl.constexpr,
    TABLE_0: tl.constexpr,
    TABLE_1: tl.constexpr,
    TABLE_2: tl.constexpr,
    TABLE_3: tl.constexpr,
    E8M0: tl.constexpr,
    FP8_MULTIPLIERS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SUB_BLOCK: tl.constexpr,
    SUB_BLOCKS: tl.constexpr,
    RUN: tl.constexpr,  # so many neighbouring inputs share a scale and an offset
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    own_tokens = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    rows = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)[:, None]
    sums = tl.full((TILE_OUTPUTS, TILE_TOKENS), 0.0, tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        code = _read_codes(codes + rows * (PLANE_WORDS * BITS), first, PLANE_WORDS, BITS, TILE_OUTPUTS, TILE_INPUTS)
        if LEVELS == "linear":
            # As the low bits of the float 2^23, a code needs no conversion, which is a slow instruction.
            level = (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)
        elif LEVELS == "fp8":
            level = _from_e4m3(code)
        else:
            # Triton would stage loads from a table in shared memory, of which some GPUs have too little for that.
            word = tl.where(code < 8, tl.where(code < 4, TABLE_0, TABLE_1), tl.where(code < 12, TABLE_2, TABLE_3))
            level = (word << 24 - 8 * (code & 3) >> 24).to(tl.float32)

        runs = first + tl.arange(0, TILE_INPUTS // RUN)[None, :] * RUN
        used = runs < INPUTS
        block, sub_block = rows * BLOCKS + runs // BLOCK, rows * SUB_BLOCKS + runs // SUB_BLOCK
        if E8M0:
            scale = (tl.load(scales + block, used, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
        else:
            scale = tl.load(scales + block, used, 0.0).to(tl.float32)
        if FP8_MULTIPLIERS:
            scale *= _from_e4m3(tl.load(scale_multipliers + sub_block, used, 0).to(tl.int32))
        elif scale_multipliers is not None:
            scale *= tl.load(scale_multipliers + sub_block, used, 0).to(tl.float32)
        if nibble_multipliers is not None:
            nibbles = tl.load(nibble_multipliers + sub_block, used, 0).to(tl.int32)
            scale *= (nibbles & 15).to(tl.float32)
        weights = tl.reshape(level, (TILE_OUTPUTS, TILE_INPUTS // RUN, RUN)) * scale[:, :, None]
        if offsets is not None:
            offset = tl.load(offsets + block, used, 0.0).to(tl.float32)
            if offset_multipliers is not None:
                offset *= tl.load(offset_multipliers + sub_block, used, 0).to(tl.float32)
            if nibble_multipliers is not None:
                offset *= (nibbles >> 4).to(tl.float32)
            weights += offset[:, :, None]

        columns = first + tl.arange(0, TILE_INPUTS)
        inside = (own_tokens < tokens)[None, :] & (columns < INPUTS)[:, None]
        if order is not None:
            columns = tl.load(order + columns, columns < INPUTS, 0)
        inputs = tl.load(x + own_tokens[None, :] * INPUTS + columns[:, None], inside, 0.0)
        rounded = tl.reshape(weights.to(inputs.dtype), (TILE_OUTPUTS, TILE_INPUTS))
        sums = tl.dot(rounded, inputs, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)
    stored = (own_tokens < tokens)[None, :] & (outputs < OUTPUTS)[:, None]
    tl.store(out + own_tokens[None, :] * OUT_STRIDE + outputs[:, None], sums, stored)


@triton.jit
def _from_e4m3(code: tl.tensor) -> tl.tensor:
    """Widen FP8 by way of float16, since GPUs before Ada have no conversion for it."""
    half = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256


@triton.jit
def _read_codes(
    rows: tl.tensor, first: int, PLANE_WORDS: tl.constexpr, BITS: tl.constexpr, ROWS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Put together `COUNT` codes of each row from its bit planes, which have widths of 8, 4, 2 and 1 in this order."""
    code = tl.full((ROWS, COUNT), 0, tl.int32)
    for plane in tl.static_range(4):
        if BITS & (8 >> plane):
            code |= _read_plane(rows, first, PLANE_WORDS, 8 >> plane, BITS - BITS % (16 >> plane), COUNT)
    return code


@triton.jit
def _read_plane(
    rows: tl.tensor,
    first: int,
    PLANE_WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    SHIFT: tl.constexpr,  # the bits that earlier planes hold
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Halve each word until its fields stand alone. That keeps neighbouring codes in one thread's registers."""
    places = first // COUNT * (COUNT * WIDTH // 32) + tl.arange(0, COUNT * WIDTH // 32)[None, :]
    fields = tl.load(rows + SHIFT * PLANE_WORDS + places, places < WIDTH * PLANE_WORDS, 0)
    for halving in tl.static_range(5):
        if 16 >> halving >= WIDTH:
            fields = tl.interleave(fields, fields >> (16 >> halving))
    return (fields & (1 << WIDTH) - 1) << SHIFT
