"""The products that cuBLAS cannot do: by quantised weights of any `WeightFormat`, and by each token's own experts.

A program sums over one split of the inputs, in order, and the splits are then added in order.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from llm_engine.backends.cuda.kernels.experts import ExpertGroups
from llm_engine.backends.cuda.kernels.row_sum import sum_rows
from llm_engine.backends.torch.linear import FloatMatrix, PackedMatrix, TorchMatrix
from llm_engine.spec.formats import GROUP, LEVEL_TABLES


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int  # of two bytes each
    warps: int
    stages: int
    programs: int  # The inputs are split to give a launch about this many.


# These were the quickest on an H100.
_PACKED_TILES = _Tile(16, 64, 256, 4, 3, 768), _Tile(64, 128, 64, 4, 3, 384), _Tile(128, 128, 64, 8, 3, 256)
_FLOAT_TILES = _Tile(16, 64, 128, 4, 3, 128), _Tile(64, 64, 64, 4, 4, 128), _Tile(128, 128, 64, 8, 3, 128)
_MIN_SPLIT_TILES = 2
_EXPANDING_TILE = _Tile(16, 8, 1024, 8, 1, 0)  # A vocabulary must fit in 65,535 tiles, the most that a grid has.


def _table_words(table: tuple[int, ...]) -> dict[str, int]:
    """Return a table of levels as the kernel's four constants, each of which holds four signed bytes."""
    words = np.resize(np.array(table, np.int8), 16).view("<i4")
    return {f"TABLE_{index}": int(word) for index, word in enumerate(words)}


_TABLE_WORDS = {levels: _table_words(table) for levels, table in LEVEL_TABLES.items()}
_NO_TABLE = _table_words((0,))
_MULTIPLIERS = "scale_multipliers", "offset_multipliers", "nibble_multipliers"


def product(
    x: Tensor, matrix: TorchMatrix, bias: Tensor | None, out: Tensor, groups: ExpertGroups | None = None
) -> None:
    """Fill `out` with the product of `x` and the weights, which are rounded to the type of `x`.

    `x` is [tokens, inputs] and `out` is [tokens, outputs], both contiguous.
    With `groups`, the matrix and the bias hold the rows of each expert in turn. Then `out` has a row for each choice,
    and `x` has one for each choice or for each token.
    """
    rows, outputs = out.shape
    experts, tokens = groups.choices.shape if groups else (1, rows)
    tiles = _FLOAT_TILES if isinstance(matrix, FloatMatrix) else _PACKED_TILES
    expected_tokens = min(tokens, 2 * rows // experts)  # Some experts get more than their share.
    tile = next((each for each in tiles if expected_tokens <= each.tokens), tiles[-1])
    tile_inputs, output_tiles = tile.inputs * 2 // x.itemsize, triton.cdiv(outputs, tile.outputs)
    busy_programs = output_tiles * max(min(experts, rows), triton.cdiv(rows, tile.tokens))
    input_tiles = triton.cdiv(x.shape[1], tile_inputs)
    split_tiles = max(_MIN_SPLIT_TILES, triton.cdiv(input_tiles, max(1, tile.programs // busy_programs)))
    splits = triton.cdiv(input_tiles, split_tiles)
    parts = out if splits == 1 else out.new_empty(rows, splits, outputs, dtype=torch.float32)

    order = None if isinstance(matrix, FloatMatrix) else matrix.order
    if order is not None and tokens > tile.tokens:  # Many tokens are reordered faster once than in every program.
        x, order = x.index_select(1, order), None
    _product[experts * triton.cdiv(tokens, tile.tokens), output_tiles, splits](
        *(x, parts, bias, order, *(groups or (None, None)), tokens, split_tiles),
        ROWS_OF_TOKEN=rows // len(x),
        OUTPUTS=outputs,
        **_weight_arguments(matrix),
        **_tile_arguments(tile, tile_inputs),
    )
    if splits > 1:
        sum_rows(parts, None, out)


def expand(matrix: PackedMatrix, dtype: torch.dtype) -> Tensor:
    """Return the weights as [outputs, inputs], with the columns in their stored order."""
    outputs, tile = len(matrix.codes), _EXPANDING_TILE
    weights = torch.empty(outputs, matrix.inputs, dtype=dtype, device=matrix.codes.device)
    _product[1, triton.cdiv(outputs, tile.outputs), triton.cdiv(matrix.inputs, tile.inputs)](
        *(None, weights, None, None, None, None, 1, 1),
        ROWS_OF_TOKEN=1,
        OUTPUTS=outputs,
        **_weight_arguments(matrix),
        **_tile_arguments(tile, tile.inputs),
    )
    return weights


def _tile_arguments(tile: _Tile, inputs: int) -> dict[str, int]:
    sizes = {"TILE_TOKENS": tile.tokens, "TILE_OUTPUTS": tile.outputs, "TILE_INPUTS": inputs}
    return sizes | {"num_warps": tile.warps, "num_stages": tile.stages}


def _weight_arguments(matrix: TorchMatrix) -> dict[str, Any]:
    if isinstance(matrix, FloatMatrix):
        return _FLOAT_ARGUMENTS | {"codes": matrix.weights, "INPUTS": matrix.weights.shape[1]}
    format, block = matrix.format, matrix.format.block_inputs(matrix.inputs)
    multipliers = {name: getattr(matrix, name) for name in _MULTIPLIERS}
    return {
        "codes": matrix.codes.view(torch.int32),
        "scales": matrix.scales,
        "offsets": matrix.offsets,
        **multipliers,
        "INPUTS": matrix.inputs,
        "PLANE_WORDS": matrix.codes.shape[1] // (4 * format.bits),
        "BITS": format.bits,
        "ZERO": format.zero,
        "LEVELS": format.levels,
        **_TABLE_WORDS.get(format.levels, _NO_TABLE),
        "E8M0": format.scale_dtype == "e8m0",
        "FP8_MULTIPLIERS": format.fp8_multipliers,
        "BLOCK": block,
        "BLOCKS": matrix.scales.shape[1],
        "SUB_BLOCK": format.sub_block or block,
        "SUB_BLOCKS": max(0 if each is None else each.shape[1] for each in multipliers.values()),
        "RUN": format.sub_block or GROUP,
    }


@triton.jit(do_not_specialize=["tokens", "split_tiles"])
def _product(
    x: tl.tensor,  # Without it, the weights themselves are stored.
    out: tl.tensor,  # [rows, splits, outputs]
    bias: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    choices: tl.tensor,
    tokens: int,
    split_tiles: int,
    ROWS_OF_TOKEN: tl.constexpr,  # the rows of `out` for each row of `x`
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    codes: tl.tensor,  # or the weights, if there are no scales
    scales: tl.tensor,
    offsets: tl.tensor,
    scale_multipliers: tl.tensor,
    offset_multipliers: tl.tensor,
    nibble_multipliers: tl.tensor,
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
) -> None:
    token_tiles = tl.cdiv(tokens, TILE_TOKENS)
    expert, first_token = tl.program_id(0) // token_tiles, tl.program_id(0) % token_tiles * TILE_TOKENS
    count = tokens if counts is None else tl.load(counts + expert)
    if first_token >= count:
        return
    out_rows = first_token + tl.arange(0, TILE_TOKENS)
    live = out_rows < count
    if choices is not None:
        out_rows = tl.load(choices + expert * tokens + out_rows, live, 0)
    out_rows = out_rows.to(tl.int64)[None, :]
    outputs = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    rows = (expert * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)).to(tl.int64)
    split = tl.program_id(2)
    sums = tl.full((TILE_OUTPUTS, TILE_TOKENS), 0.0, tl.float32)
    for tile in range(split * split_tiles, tl.minimum((split + 1) * split_tiles, tl.cdiv(INPUTS, TILE_INPUTS))):
        first = tile * TILE_INPUTS
        columns = first + tl.arange(0, TILE_INPUTS)
        if scales is None:
            weights = tl.load(codes + rows * INPUTS + columns[None, :], (columns < INPUTS)[None, :], 0.0)
        else:
            words = codes + rows * (PLANE_WORDS * BITS)
            if LEVELS == "linear":
                level = _read_integers(words, first, PLANE_WORDS, BITS, ZERO, TILE_OUTPUTS, TILE_INPUTS)
            elif LEVELS == "fp8":
                level = _from_e4m3(_read_codes(words, first, PLANE_WORDS, BITS, TILE_OUTPUTS, TILE_INPUTS))
            else:
                code = _read_codes(words, first, PLANE_WORDS, BITS, TILE_OUTPUTS, TILE_INPUTS)
                # Triton would stage loads from a table in shared memory, of which some GPUs have too little for that.
                word = tl.where(code < 8, tl.where(code < 4, TABLE_0, TABLE_1), tl.where(code < 12, TABLE_2, TABLE_3))
                level = (word << 24 - 8 * (code & 3) >> 24).to(tl.float32)

            runs = tile * (TILE_INPUTS // RUN) + tl.arange(0, TILE_INPUTS // RUN)[None, :]
            used = runs < (INPUTS + RUN - 1) // RUN
            block, in_block = rows * BLOCKS + runs // (BLOCK // RUN), used
            if BLOCKS == 1:  # This load does not depend on the tile, so it leaves the loop.
                block, in_block = rows, tl.full((1, 1), True, tl.int1)
            sub_block = rows * SUB_BLOCKS + runs // (SUB_BLOCK // RUN)
            if E8M0:
                scale = (tl.load(scales + block, in_block, 0).to(tl.int32) << 23).to(tl.float32, bitcast=True)
            else:
                scale = tl.load(scales + block, in_block, 0.0).to(tl.float32)
            if FP8_MULTIPLIERS:
                scale *= _from_e4m3(tl.load(scale_multipliers + sub_block, used, 0).to(tl.int32))
            elif scale_multipliers is not None:
                scale *= tl.load(scale_multipliers + sub_block, used, 0).to(tl.float32)
            if nibble_multipliers is not None:
                nibbles = tl.load(nibble_multipliers + sub_block, used, 0).to(tl.int32)
                scale *= (nibbles & 15).to(tl.float32)
            scaled = tl.reshape(level, (TILE_OUTPUTS, TILE_INPUTS // RUN, RUN)) * scale[:, :, None]
            if offsets is not None:
                offset = tl.load(offsets + block, in_block, 0.0).to(tl.float32)
                if offset_multipliers is not None:
                    offset *= tl.load(offset_multipliers + sub_block, used, 0).to(tl.float32)
                if nibble_multipliers is not None:
                    offset *= (nibbles >> 4).to(tl.float32)
                scaled += offset[:, :, None]
            weights = tl.reshape(scaled, (TILE_OUTPUTS, TILE_INPUTS))

        if x is None:
            tl.store(out + rows * INPUTS + columns[None, :], weights, (columns < INPUTS)[None, :])
        else:
            inside = live[None, :] & (columns < INPUTS)[:, None]
            if order is not None:
                columns = tl.load(order + columns, columns < INPUTS, 0)
            inputs = tl.load(x + out_rows // ROWS_OF_TOKEN * INPUTS + columns[:, None], inside, 0.0)
            sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    if x is not None:
        if bias is not None:
            sums += tl.load(bias + rows).to(tl.float32) * tl.where(split == 0, 1.0, 0.0)
        targets = out + (out_rows * tl.num_programs(2) + split) * OUTPUTS + outputs
        tl.store(targets, sums, live[None, :] & (outputs < OUTPUTS))


_FLOAT_ARGUMENTS = dict.fromkeys(_product.arg_names[_product.arg_names.index("codes") :])


@triton.jit
def _from_e4m3(code: tl.tensor) -> tl.tensor:
    """Widen FP8 by way of float16, since GPUs before Ada have no conversion for it."""
    half = ((code & 0x80) << 8 | (code & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
    return half.to(tl.float32) * 256


@triton.jit
def _read_integers(
    rows: tl.tensor,
    first: int,
    PLANE_WORDS: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    ROWS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Return `COUNT` codes of each row, less the zero, as floats.

    A code is placed in the mantissa of the power of two at which its lowest bit counts 1. That needs no conversion,
    which is a slow instruction, and a code that lies in one plane needs no shift of its own either.
    """
    if 16 % BITS == 0:
        places = first // COUNT * (COUNT * BITS // 32) + tl.arange(0, COUNT * BITS // 32)[None, :]
        words = tl.load(rows + places, places < BITS * PLANE_WORDS, 0)
        # With every bit of the exponent set, one mask then picks out both a code and its power.
        halves = tl.interleave(words, words >> 16) | 0x7F800000
        for doubling in tl.static_range(3):
            if 8 >> doubling >= BITS:
                halves = tl.interleave(halves, halves)
        shifts = (tl.arange(0, COUNT) * BITS & 15)[None, :]
        power = 150 - shifts << 23
        floats = halves & (power | (1 << BITS) - 1 << shifts)
    else:
        power = tl.full((1, COUNT), 150 << 23, tl.int32)
        floats = _read_codes(rows, first, PLANE_WORDS, BITS, ROWS, COUNT) | power
    return floats.to(tl.float32, bitcast=True) - (power.to(tl.float32, bitcast=True) + ZERO)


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
